import imagecodecs
import numpy as np
import pytest
from PIL import Image

from pyfuse.errors import InputError
from pyfuse.io import OutputGuard, write_image


PIXELS = np.random.default_rng(0).integers(256, size=(8, 9, 3), dtype=np.uint8)


@pytest.mark.parametrize("suffix", ["png", "PNG", "tif", "webp", "bmp"])
def test_lossless_formats(tmp_path, suffix):
    write_image(tmp_path / f"a.{suffix}", PIXELS)
    with Image.open(tmp_path / f"a.{suffix}") as image:
        np.testing.assert_array_equal(image, PIXELS)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_only_earlier_results_are_replaced_unasked(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    write_image(path, PIXELS)
    OutputGuard().claim(path)
    Image.fromarray(PIXELS).save(path)
    with pytest.raises(InputError, match="overwrite=True"):
        OutputGuard().claim(path)
    OutputGuard(overwrite=True).claim(path)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_input_is_never_replaced_under_another_name(tmp_path, link):
    write_image(tmp_path / "a.png", PIXELS)
    getattr(tmp_path / "b.png", link)(tmp_path / "a.png")
    for source, output in (("a.png", "b.png"), ("b.png", "a.png"), ("a.png", "new/../a.png")):
        with pytest.raises(InputError, match="would replace the input"):
            OutputGuard([tmp_path / source], overwrite=True).claim(tmp_path / output)


def test_a_path_is_claimed_once(tmp_path):
    guard = OutputGuard()
    guard.claim(tmp_path / "a.png")
    with pytest.raises(InputError, match="another pair"):
        guard.claim(tmp_path / "A.png")


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("shape", [(8, 9), (8, 9, 3), (301, 200, 3)])
def test_sixteen_bits_survive_and_are_marked(tmp_path, suffix, shape):
    pixels = np.random.default_rng(0).integers(2**16, size=shape, dtype=np.uint16)
    path = tmp_path / f"a.{suffix}"
    write_image(path, pixels)
    np.testing.assert_array_equal(imagecodecs.imread(path), pixels)
    OutputGuard().claim(path)


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [("a.jpg", PIXELS.astype(np.uint16), "only PNG and TIFF"), ("a.webp", np.zeros((1, 16384), np.uint8), "16384x1")],
)
def test_what_a_format_cannot_hold(tmp_path, name, pixels, cause):
    with pytest.raises(InputError, match=cause):
        write_image(tmp_path / name, pixels)


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("png", "u1"), ("png", "u2"), ("jpg", "u1"), ("tif", "u1"), ("bmp", "u1")]
)
def test_a_full_disk_leaves_the_earlier_result(tmp_path, suffix, dtype):
    resource = pytest.importorskip("resource")
    path = tmp_path / f"a.{suffix}"
    write_image(path, PIXELS)
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3)).astype(dtype)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))  # a write then fails part-way, as on a full disk
    try:
        with pytest.raises(OSError, match=rf"a\.{suffix}"):
            write_image(path, pixels)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier]
