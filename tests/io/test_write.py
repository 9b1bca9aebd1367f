import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from PIL.ExifTags import IFD, Base

from pyfuse.errors import InputError
from pyfuse.io import OutputGuard, load_visible, write, write_image
from pyfuse.io.metadata import Metadata

PIXELS = np.random.default_rng(0).integers(256, size=(8, 9, 3), dtype=np.uint8)


@pytest.mark.parametrize("suffix", ["png", "PNG", "tif", "webp", "bmp"])
def test_lossless_formats(tmp_path, suffix):
    write_image(tmp_path / f"a.{suffix}", PIXELS)
    with Image.open(tmp_path / f"a.{suffix}") as image:
        np.testing.assert_array_equal(image, PIXELS)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("shape", [(8, 9), (8, 9, 3), (301, 200, 3)])
def test_sixteen_bits_survive_and_are_marked(tmp_path, suffix, shape):
    pixels = np.random.default_rng(0).integers(2**16, size=shape, dtype=np.uint16)
    path = tmp_path / f"a.{suffix}"
    write_image(path, pixels)
    np.testing.assert_array_equal(imagecodecs.imread(path), pixels)
    OutputGuard().claim(path)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("alpha", [None, np.eye(8, 9) == 0])
def test_a_dark_result_of_sixteen_bits_stays_dark(tmp_path, suffix, alpha):
    write_image(path := tmp_path / f"a.{suffix}", dark := PIXELS.astype(np.uint16) * 15, alpha=alpha)
    picture = load_visible(path)
    np.testing.assert_array_equal(picture.pixels[0, 1:], dark[0, 1:])
    np.testing.assert_array_equal(picture.valid, alpha)


@pytest.mark.parametrize("shape", [(8, 24), (8, 24, 3)])
def test_jpeg_never_shows_what_alpha_hides(tmp_path, shape):
    alpha = np.tile(np.uint8([0, 51, 255]).repeat(8), (8, 1))
    write_image(path := tmp_path / "a.jpg", np.full(shape, 200, np.uint8), alpha=alpha)
    assert imagecodecs.imread(path)[4, 4::8].reshape(3, -1)[:, 0].tolist() == [0, 40, 200]


@pytest.mark.parametrize(("suffix", "start", "uncounted"), [("bmp", 2, 0), ("webp", 4, 8)])
@pytest.mark.parametrize("alpha", [None, np.eye(8, 9) == 0])
def test_the_length_in_a_header_includes_the_mark(tmp_path, suffix, start, uncounted, alpha):
    write_image(path := tmp_path / f"a.{suffix}", PIXELS, alpha=alpha)
    content = path.read_bytes()
    assert int.from_bytes(content[start : start + 4], "little") == len(content) - uncounted


def test_a_fingerprint_is_stored_although_other_identifiers_are_not(tmp_path):
    write_image(path := tmp_path / "a.png", PIXELS, Metadata(photo={Base.BodySerialNumber: "4711"}), "abc")
    with Image.open(path) as image:
        tags = image.getexif().get_ifd(IFD.Exif)
    assert (tags[Base.ImageUniqueID], tags.get(Base.BodySerialNumber)) == ("abc", None)


@pytest.mark.parametrize("big", [False, True])
@pytest.mark.parametrize(("colours", "dtype"), [(1, np.uint8), (3, np.uint8), (1, np.uint16), (3, np.uint16)])
def test_gdal_reads_a_raster_as_compressed_tiles_with_its_outline(tmp_path, monkeypatch, big, colours, dtype):
    rasterio = pytest.importorskip("rasterio")
    if big:
        monkeypatch.setattr(write, "_LARGEST_TIFF", 1000)
    bands = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(colours, 257, 300), dtype=dtype)
    valid = np.tri(257, 300, dtype=bool)
    keys = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32631)
    place = {33550: (2.0, 2.0, 0.0), 33922: (0.0, 0.0, 0.0, 100.0, 900.0, 0.0), 34735: keys}
    metadata = Metadata(gps={1: "N", 2: (48, 51, 29)}, geotiff=place)
    write_image(path := tmp_path / "a.tif", np.dstack(bands).squeeze(), metadata, alpha=valid, keep_metadata=True)
    with rasterio.open(path) as raster:
        assert (raster.crs.to_epsg(), raster.xy(0, 0)) == (32631, (101, 899))
        assert (raster.block_shapes[0], raster.compression.name) == ((256, 256), "deflate")
        np.testing.assert_array_equal(raster.read()[:-1], bands)
        np.testing.assert_array_equal(raster.dataset_mask(), valid * 255)
    with tifffile.TiffFile(path) as tiff:
        assert (tiff.is_bigtiff, tiff.pages.first.tags["GPSTag"].value["GPSLatitudeRef"]) == (big, "N")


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
