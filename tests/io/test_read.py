import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageOps

from pyfuse.errors import InputError
from pyfuse.io import Picture, load_infrared, load_picture, load_visible, luma, read_infrared, read_visible


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)


def test_io_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, pyfuse.io; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("shape", [(6, 7), (6, 7, 3), (6, 7, 4)])
@pytest.mark.parametrize(
    "write",
    [
        lambda path, pixels: path.write_bytes(imagecodecs.png_encode(pixels)),
        lambda path, pixels: tifffile.imwrite(path, pixels, byteorder=">", compression="lzw"),
    ],
    ids=["png", "tiff"],
)
def test_sixteen_bits_survive_under_any_name(tmp_path, write, shape):
    pixels = noise(*shape, dtype=np.uint16)
    write(tmp_path / "a.jpg", pixels)
    assert_array_equal(np.rint(read_visible(tmp_path / "a.jpg") * 65535), pixels[..., :3] if shape[2:] else pixels)


def test_planar_tiff_and_deep_pgm(tmp_path):
    pixels = noise(6, 7, 3, dtype=np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", pixels.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    Image.fromarray(pixels[..., 0]).save(tmp_path / "a.pgm")
    assert_allclose(read_visible(tmp_path / "a.tif"), pixels / 65535, rtol=1e-6)
    assert_allclose(read_visible(tmp_path / "a.pgm"), pixels[..., 0] / 65535, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i2", ">i2", "i4", "f2", "f4", ">f4", "f8", ">f8"])
def test_raw_files_read_like_their_arrays(tmp_path, dtype):
    raw = noise(20, 30).astype(np.int32) + (1000 if dtype == "f2" else 18000)
    tifffile.imwrite(tmp_path / "a.tif", raw.astype(dtype), byteorder=np.dtype(dtype).byteorder)
    np.save(tmp_path / "a.npy", raw.astype(dtype))
    assert_array_equal(read_infrared(tmp_path / "a.tif"), read_infrared(raw))
    assert_array_equal(read_infrared(tmp_path / "a.npy"), read_infrared(raw))


@pytest.mark.parametrize(("mode", "suffix"), [("P", "png"), ("P", "tif"), ("CMYK", "tif"), ("RGBA", "png")])
def test_other_modes_give_their_colours(tmp_path, mode, suffix):
    pixels = np.array([[[255, 0, 0], [0, 51, 255]]], np.uint8)
    Image.fromarray(pixels).convert(mode).save(tmp_path / f"a.{suffix}")
    assert_allclose(read_visible(tmp_path / f"a.{suffix}"), pixels / 255, atol=1e-6)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P"])
def test_grey_in_any_mode_is_grey(mode):
    pixels = noise(6, 7)
    for read in (read_visible, read_infrared):
        assert_allclose(read(Image.fromarray(pixels).convert(mode)), pixels / 255, atol=1e-6)


def test_one_coloured_pixel_is_colour():
    pixels = np.zeros((40, 40, 3), np.uint8)
    pixels[7, 9, 2] = 1
    assert read_visible(pixels).shape == (40, 40, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("suffix", "dtype"), [("png", np.uint8), ("tif", np.uint8), ("tif", np.uint16)])
def test_exif_orientation_agrees_with_pillow(tmp_path, orientation, suffix, dtype):
    image = Image.fromarray(noise(4, 6, dtype=dtype))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    upright = np.asarray(ImageOps.exif_transpose(image))
    assert_array_equal(read_visible(tmp_path / f"a.{suffix}"), read_visible(upright))


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("png", np.uint8), ("jpg", np.uint8), ("png", np.uint16), ("tif", np.uint16)]
)
@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
def test_truncated_files_are_named(tmp_path, suffix, dtype, kept):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(noise(64, 64, dtype=dtype)).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=rf"cut\.{suffix}: (cannot be decoded|not an image|is empty)"):
        read_infrared(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [14200, 60000])  # where Pillow would only warn, and where it would refuse
def test_huge_pictures_are_refused_from_the_header(tmp_path, side):
    png = bytearray(imagecodecs.png_encode(noise(2, 2)))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    with pytest.raises(InputError, match=r"a\.png: larger than the limit of 200 megapixels"):
        read_visible(tmp_path / "a.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("suffix", ["png", "tif", "npy"])
def test_the_limit_is_adjustable_and_pillows_guard_follows_it(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    path, pixels = tmp_path / f"a.{suffix}", noise(40, 50)
    np.save(path, pixels) if suffix == "npy" else Image.fromarray(pixels).save(path)
    assert_array_equal(load_picture(path, "ir", max_megapixels=0.002).pixels, pixels)
    for limit in (0.0019, 0.0001):
        with pytest.raises(InputError, match=f"limit of {limit} megapixels; max_megapixels"):
            load_picture(path, "ir", max_megapixels=limit)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize(("dtype", "marker"), [(">f4", -9999), ("u2", 0), ("f4", -3.4028235e38)])
def test_a_geotiffs_missing_area_is_not_cold(tmp_path, dtype, marker):
    raw = (noise(30, 40) + 300.0).astype(dtype)
    holed, blank = raw.copy(), raw.astype(np.float32)
    holed[:, :15], blank[:, :15] = marker, np.nan
    tifffile.imwrite(tmp_path / "a.tif", holed, extratags=[(42113, "s", 0, str(marker))])
    assert_array_equal(read_infrared(tmp_path / "a.tif"), read_infrared(blank))
    assert_array_equal(load_infrared(tmp_path / "a.tif").valid, np.isfinite(blank))


def test_a_visible_geotiff_keeps_its_pixels_and_tells_which_are_missing(tmp_path):
    pixels = np.uint16([[[0, 0, 0], [0, 5, 60000]]])
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extratags=[(42113, "s", 0, "0")])
    picture = load_visible(tmp_path / "a.tif")
    assert (picture.pixels.tolist(), picture.valid.tolist()) == (pixels.tolist(), [[False, True]])


def test_chroma_noise_is_not_false_colour():
    grey = np.tile(np.linspace(20, 230, 64), (48, 1))
    noisy = grey[..., None] + np.random.default_rng(0).normal(0, 3, (48, 64, 3))
    Image.fromarray(noisy.round().astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=95)
    assert_allclose(read_infrared(Image.open(file)), grey / 255, atol=0.05)


@pytest.mark.parametrize("convert", [np.asarray, lambda x: x / 255, lambda x: x.astype(np.uint16) * 257])
def test_false_colour_is_refused(convert):
    with pytest.raises(InputError, match="false colour"):
        read_infrared(convert(noise(8, 8, 3)))


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.full((4, 4), 200.0), "values from 200 to 200"),
        (np.full((4, 4), -0.5), "values from -0.5"),
        (np.array([[np.inf, np.nan]]), "NaN"),
        (np.ones((4, 4), np.int64), "int64"),
        (np.ones((4, 4), complex), "complex"),
        (np.ones((3, 8, 8)), r"\(3, 8, 8\)"),
        (np.ones((0, 8)), r"\(0, 8\)"),
        ([[1]], "list"),
    ],
)
def test_unusable_visible_arrays(pixels, cause):
    with pytest.raises(InputError, match=f"vi: .*{cause}"):
        read_visible(pixels)


def test_unit_floats_keep_their_levels_and_are_not_modified():
    pixels = np.array([[0.2, 0.3, 0.4, np.nan]], np.float32)
    assert_allclose(read_infrared(pixels), [[0.2, 0.3, 0.4, 0.3]], rtol=1e-6)
    assert np.isnan(pixels[0, 3])


def test_luma_agrees_with_pillow():
    pixels = noise(16, 16, 3)
    assert_allclose(luma(pixels.astype(float)), Image.fromarray(pixels).convert("L"), atol=0.51)


@pytest.mark.parametrize(("stem", "shape"), [("bmp/bench", (280, 280)), ("wrong_extension/street", (331, 371, 3))])
def test_wild_pairs(data, stem, shape):
    ir, vi = read_infrared(data / f"wild/{stem}_ir.bmp"), read_visible(data / f"wild/{stem}_vi.bmp")
    assert (ir.shape, vi.shape, ir.dtype, vi.dtype) == (shape[:2], shape, np.float32, np.float32)


@pytest.mark.parametrize("name", ["16bit/bird.png", "unregistered/mug_ir.png", "unregistered/pipe_ir.tiff"])
def test_wild_raw_counts_fill_the_range(data, name):
    ir = read_infrared(data / "wild" / name)
    assert np.ptp(np.percentile(ir, [1, 99])) > 0.5
    assert np.isin(ir, [0, 1]).mean() < 0.01


def test_wild_colour_is_not_infrared(data):
    palette_picture = np.asarray(Image.open(data / "wild/false_colour/ax8.jpg"))
    for source in (palette_picture, data / "wild/four_channel/01234N.png"):
        with pytest.raises(InputError, match="false colour"):
            read_infrared(source)


def test_wild_radiometric_jpeg_gives_its_counts(data):
    counts = read_infrared(data / "wild/unregistered/pipe_ir.tiff")
    assert_array_equal(read_infrared(data / "wild/false_colour/ax8.jpg"), counts)


def test_false_colour_gives_its_brightness_in_the_files_own_units():
    coloured = noise(6, 7, 3)
    with pytest.raises(InputError, match="given first; false_colour=True"):
        read_infrared(coloured)
    assert_allclose(read_infrared(coloured, false_colour=True), luma(coloured / 255), atol=1e-6)
    shown = read_infrared(coloured, false_colour=True, window=(0, 510))
    assert_allclose(shown, luma(coloured / 510), atol=1e-6)


@pytest.mark.parametrize(
    ("source", "unit", "white"),
    [
        (np.uint8([[3, 9]]), "levels", 255),
        (np.float32([[0.1, 0.9]]), "levels", 1),
        (np.uint16([[3, 9]]), "counts", None),
        (np.float32([[19, 36.6]]), "counts", None),  # nothing says that these are degrees
        (Picture(np.float32([[0.1, 0.9]]), "degrees"), "degrees", None),
        (Picture(np.uint16([[3, 9]]), white=4095), "levels", 4095),
    ],
)
def test_the_unit_is_the_stated_one_or_follows_from_the_samples(source, unit, white):
    picture = load_infrared(source)
    assert (picture.unit, picture.white, picture.valid) == (unit, white, None)
    assert picture.choose_window() == ((0, white) if white else tuple(picture.pixels[0]))


def test_a_stated_white_scales_a_visible_picture():
    assert_allclose(read_visible(Picture(np.uint16([[0, 819, 4095]]), white=4095)), [[0, 0.2, 1]])


@pytest.mark.parametrize(
    "layout",
    [
        {"photometric": "minisblack", "planarconfig": "contig"},
        {"photometric": "rgb", "compression": "webp", "compressionargs": {"lossless": True}, "tile": (16, 16)},
    ],
    ids=["untagged bands", "webp"],
)
def test_eight_bit_tiffs_as_mapping_tools_write_them(tmp_path, layout):
    tifffile.imwrite(tmp_path / "a.tif", pixels := noise(20, 30, 3), **layout)
    assert_array_equal(load_picture(tmp_path / "a.tif", "vi").pixels, pixels)


def test_signed_bytes_do_not_wrap_around(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", raw := noise(20, 30).view(np.int8))
    assert_array_equal(read_infrared(tmp_path / "a.tif"), read_infrared(raw))


def test_a_tiff_of_jpeg_strips_that_is_cut_short(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, noise(64, 64), compression="jpeg")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"a\.tif: .*cut short"):
        read_infrared(path)
