"""What files state beside their samples: missing pixels, colour profiles, pages and ranges."""

import io
import os
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageCms, ImageFilter
from rasterio.enums import ColorInterp

from pyfuse.errors import InputError
from pyfuse.io import Picture, load_infrared, load_pair, load_visible, read_infrared, read_visible, write_image
from pyfuse.io.read import series_window

RGB = np.random.default_rng(0).integers(1, 256, (32, 48, 3), np.uint8)
GREY = RGB[..., 0]
INSIDE = np.pad(np.ones((20, 30), bool), ((4, 8), (12, 6)))
OUTLINE = INSIDE * np.uint8(255)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def png(pixels, **chunks):
    encoded = imagecodecs.png_encode(np.ascontiguousarray(pixels))
    named = [kind.encode() + data for kind, data in chunks.items()]
    added = b"".join(struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in named)
    Path("a.png").write_bytes(encoded[:33] + added + encoded[33:])
    return "a.png"


def tiff(pixels, **options):
    tifffile.imwrite("a.tif", pixels, **options)
    return "a.tif"


def saved(image, suffix, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(f"a.{suffix}", **options)
    return f"a.{suffix}"


def geotiff(pixels, mask=None, internal=True, overviews=(), colormap=None, colours=None, **options):
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    layout = dict(zip(("count", "height", "width"), bands.shape, strict=True), dtype=bands.dtype, **options)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)}
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal), rasterio.open("a.tif", "w", **layout, **place) as raster:
        if colours:
            raster.colorinterp = [ColorInterp[name] for name in colours]
        raster.write(bands)
        if colormap:
            raster.write_colormap(1, colormap)
        if mask is not None:
            raster.write_mask(mask)
        if overviews:
            raster.build_overviews(overviews)
    return "a.tif"


def paletted():
    image = Image.fromarray(GREY * INSIDE)
    image.putpalette([255, 0, 0, *np.arange(1, 256).repeat(3).tolist()])
    return image


def with_aux(name):
    Path(f"{name}.aux.xml").write_text("<PAMDataset><PAMRasterBand><NoDataValue>0.0E+00</NoDataValue></PAMRasterBand>")
    return name


def with_msk(name):
    tifffile.imwrite(f"{name}.msk", OUTLINE)
    return name


OUTLINED = {
    "masked array": lambda: np.ma.array(GREY, mask=~INSIDE),
    "TIFF and .aux.xml": lambda: with_aux(tiff(GREY * INSIDE)),
    "PNG and .aux.xml": lambda: with_aux(png(GREY * INSIDE)),
    "PNG and .msk": lambda: with_msk(png(GREY)),
    "array": lambda: np.dstack([GREY] * 3 + [OUTLINE]),
    "float array": lambda: np.dstack([GREY] * 3 + [OUTLINE]) / 255,
    "colour beneath": lambda: np.dstack([np.where(INSIDE[..., None], GREY[..., None], RGB), OUTLINE]),
    "PIL grey": lambda: Image.fromarray(np.dstack([GREY, OUTLINE])),
    "PIL associated": lambda: Image.fromarray(np.dstack([GREY, OUTLINE])).convert("La"),
    "png": lambda: png(np.dstack([GREY, OUTLINE])),
    "deep png": lambda: png(np.dstack([GREY] * 3 + [OUTLINE]) * np.uint16(257)),
    "grey key": lambda: png(GREY * INSIDE, tRNS=bytes(2)),
    "deep grey key": lambda: png(GREY * INSIDE * np.uint16(257), tRNS=bytes(2)),
    "colour key": lambda: png(np.dstack([GREY * INSIDE] * 3), tRNS=bytes(6)),
    "deep colour key": lambda: png(np.dstack([GREY * INSIDE] * 3) * np.uint16(257), tRNS=bytes(6)),
    "palette": lambda: saved(paletted(), "png", transparency=0),
    "gif": lambda: saved(paletted(), "gif", transparency=0),
    "webp": lambda: saved(np.dstack([GREY] * 3 + [OUTLINE]), "webp", lossless=True),
    "alpha band": lambda: geotiff(np.dstack([GREY, OUTLINE]), alpha="yes"),
    "fifth band": lambda: tiff(np.dstack([GREY] * 4 + [OUTLINE]), photometric="rgb", extrasamples=[0, 2]),
    "third band": lambda: tiff(np.dstack([GREY, GREY[::-1], OUTLINE]), photometric=1, extrasamples=[0, 2]),
    "255 in 16 bits": lambda: geotiff(np.dstack([GREY * np.uint16(257), OUTLINE]), alpha="yes"),
    "no-data": lambda: geotiff(GREY * INSIDE, nodata=0),
    "palette no-data": lambda: geotiff(GREY * INSIDE, nodata=0, colormap={n: (n, n, n) for n in range(256)}),
    "NaN": lambda: tiff(np.where(INSIDE, GREY / 255, np.nan)),
    "fill": lambda: tiff(np.where(INSIDE, GREY / 255, -9999)),
    "mask": lambda: geotiff(GREY, OUTLINE, overviews=[2], tiled=True),
    "mask beside": lambda: geotiff(GREY, OUTLINE, internal=False),
}


@pytest.mark.parametrize("kind", OUTLINED)
def test_an_outline_is_missing_on_both_sides(kind):
    source = OUTLINED[kind]()
    ir, vi = load_infrared(source), load_visible(source)
    for picture in (ir, vi, load_infrared(ir), load_visible(vi)):
        assert_array_equal(picture.valid, INSIDE)
        assert picture.alpha is None
    assert_array_equal(np.isnan(ir.pixels), ~INSIDE)
    assert_allclose(ir.scaled((0, ir.white or 65535))[INSIDE], GREY[INSIDE] / 255, atol=1e-5)
    assert_allclose(np.atleast_3d(read_visible(source))[INSIDE, 0], GREY[INSIDE] / 255, atol=1e-5)
    assert np.isfinite(vi.pixels).all()


def test_a_jpeg_raster_keeps_its_mask():
    assert_array_equal(load_visible(geotiff(RGB, OUTLINE, compress="jpeg", photometric="ycbcr")).valid, INSIDE)


@pytest.mark.parametrize("associated", [False, True])
def test_partial_opacity_leaves_the_colours_straight(associated):
    alpha = np.tile(np.linspace(0, 65535, 48).astype(np.uint16), (32, 1))
    colours = np.rint(RGB * 257.0 * (alpha[..., None] / 65535 if associated else 1)).astype(np.uint16)
    picture = load_visible(tiff(np.dstack([colours, alpha]), photometric="rgb", extrasamples=[2 - associated]))
    assert_array_equal(picture.alpha, alpha)
    assert_array_equal(picture.valid, alpha > 0)
    assert_allclose(picture.pixels[:, 1:] / 257, RGB[:, 1:], atol=0.1)


@pytest.mark.parametrize(
    "write",
    [
        lambda: png(np.dstack([RGB, GREY[::-1] - 1])),
        lambda: np.dstack([RGB, GREY[::-1] - 1]) / 255,
        lambda: geotiff(np.dstack([RGB, GREY * INSIDE])),
        lambda: np.dstack([RGB, 0 * GREY]),
        lambda: png(np.dstack([RGB, 0 * GREY + 255])),
        lambda: geotiff(np.dstack([RGB, OUTLINE]), photometric="rgb", alpha="no"),
        lambda: geotiff(np.dstack([RGB, OUTLINE]), photometric="minisblack"),
    ],
    ids=["thermal", "float band", "band with a border", "padding", "opaque", "stated band", "untagged bands"],
)
def test_a_fourth_channel_that_is_no_transparency_hides_nothing(write):
    picture = load_visible(source := write())
    assert (picture.valid, picture.alpha) == (None, None)
    assert_allclose(read_visible(source), RGB / 255, atol=1e-6)


@pytest.mark.parametrize("radius", [1, 3])
def test_a_feathered_outline_is_opacity(radius):
    alpha = np.asarray(Image.fromarray(np.pad(OUTLINE, 16)).filter(ImageFilter.GaussianBlur(radius)))
    assert_array_equal(load_visible(np.dstack([np.zeros((64, 80, 3), np.uint8), alpha])).alpha, alpha)


def test_a_wholly_missing_picture_is_refused():
    with pytest.raises(InputError, match="every pixel is transparent or marked as missing"):
        load_visible(geotiff(0 * GREY, nodata=0))


def test_real_outlines(data):
    pair = load_pair(data / "cameras/outline_ir.tif", data / "cameras/outline_vi.tif")
    assert (pair.ir.valid.sum(), pair.vi.valid.sum()) == (169868, 169868)
    assert pair.ir.choose_window() == pytest.approx((-48, 18.5), abs=1)


def linear(levels):
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


def encoded(light):
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


# From linear sRGB, by the published matrices.
TO_P3 = np.array([[0.822462, 0.177538, 0], [0.033194, 0.966806, 0], [0.017083, 0.072397, 0.91052]])
TO_ADOBE = np.array([[0.715126, 0.284874, 0], [0, 1, 0], [0, 0.041162, 0.958838]])
SHOWN = 0.3 + 0.6 * RGB / 255
STORED = {
    "displayp3": encoded(linear(SHOWN) @ TO_P3.T),
    "adobergb": (linear(SHOWN) @ TO_ADOBE.T) ** (256 / 563),
    "linearrgb": linear(SHOWN),
}


def quantised(levels, dtype=np.uint8):
    return np.rint(levels * np.iinfo(dtype).max).astype(dtype)


def iccp(profile):
    return b"profile\0\0" + zlib.compress(profile)


def bmp(pixels, profile):
    rows = pixels[::-1, :, ::-1].tobytes()
    header = struct.pack("<IiiHH40x4s52xII4x", 124, 48, 32, 1, 24, b"DEBM", 124 + len(rows), len(profile))
    Path("a.bmp").write_bytes(struct.pack("<2s8xI", b"BM", 138) + header + rows + profile)
    return "a.bmp"


PROFILED = {
    "png": lambda levels, icc: saved(quantised(levels), "png", icc_profile=icc),
    "PIL": lambda levels, icc: Image.open(io.BytesIO(Path(png(quantised(levels), iCCP=iccp(icc))).read_bytes())),
    "jpeg": lambda levels, icc: saved(quantised(levels), "jpg", icc_profile=icc, quality=100, keep_rgb=True),
    "webp": lambda levels, icc: saved(quantised(levels), "webp", icc_profile=icc, lossless=True),
    "bmp": lambda levels, icc: bmp(quantised(levels), icc),
    "tiff": lambda levels, icc: tiff(quantised(levels), iccprofile=icc),
    "deep png": lambda levels, icc: png(quantised(levels, np.uint16), iCCP=iccp(icc)),
    "deep tiff": lambda levels, icc: tiff(quantised(levels, np.uint16), iccprofile=icc, byteorder=">"),
    "deep float": lambda levels, icc: tiff(levels.astype(np.float32), iccprofile=icc, photometric="rgb"),
}


@pytest.mark.parametrize("space", STORED)
@pytest.mark.parametrize("kind", PROFILED)
def test_profiles_are_converted_to_srgb(kind, space):
    shown = read_visible(load_visible(PROFILED[kind](STORED[space], imagecodecs.cms_profile(space))))
    assert_allclose(shown, SHOWN, atol=(0.3 if "deep" in kind else 5 if kind == "jpeg" else 2.5) / 255)


@pytest.mark.parametrize(
    ("space", "chunks"),
    [
        ("linearrgb", {"gAMA": struct.pack(">I", 100000)}),
        ("linearrgb", {"cICP": bytes([1, 8, 0, 1])}),
        ("displayp3", {"cICP": bytes([12, 13, 0, 1]), "gAMA": struct.pack(">I", 100000)}),
        ("displayp3", {"cHRM": struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)}),
    ],
)
def test_a_pngs_own_colour_chunks(space, chunks):
    assert_allclose(read_visible(png(quantised(STORED[space], np.uint16), **chunks)), SHOWN, atol=0.3 / 255)


@pytest.mark.parametrize(("transfer", "signal"), [(16, 0.4106), (18, 0.4362)])  # 36.5 cd/m², which is 18% grey
def test_hdr_keeps_its_middle_grey(transfer, signal):
    shown = read_visible(png(quantised(np.array([[signal, 0.8, 1]]), np.uint16), cICP=bytes([9, transfer, 0, 1])))[0]
    assert shown[0] == pytest.approx(encoded(np.float64(0.18)), abs=0.01)
    assert 0.85 < shown[1] < shown[2]


def test_a_camera_set_to_adobe_rgb():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    path = saved(quantised(STORED["adobergb"]), "jpg", exif=exif, quality=100, keep_rgb=True)
    assert_allclose(read_visible(path), SHOWN, atol=5 / 255)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 3])
def test_grey_is_converted_but_infrared_is_not(dtype, channels):
    stored = quantised(linear(SHOWN[..., 0]), dtype)
    profile = imagecodecs.cms_profile("gray", gamma=1.0) if channels == 1 else imagecodecs.cms_profile("linearrgb")
    pair = load_pair(path := png(np.dstack([stored] * channels), iCCP=iccp(profile)), path)
    assert_allclose(read_visible(pair.vi), SHOWN[..., 0], atol=1.5 / 255)
    assert_array_equal(pair.ir.pixels, stored)


@pytest.mark.parametrize(
    "chunks",
    [
        {"iCCP": iccp(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())},
        {"iCCP": iccp(b"damaged" * 30)},
        {"iCCP": iccp(imagecodecs.cms_profile("gray", gamma=1.0))},
        {
            "gAMA": struct.pack(">I", 45455),
            "cHRM": struct.pack(">8I", 31269, 32899, 64000, 33000, 30000, 60000, 15000, 5999),
        },
        {"gAMA": struct.pack(">I", 100000), "sRGB": b"\0"},
        {"gAMA": bytes(4), "cHRM": bytes(32)},
        {"cICP": bytes([1, 13, 0, 1])},
        {"cICP": b"\1"},
    ],
)
def test_srgb_and_unusable_profiles_change_no_pixel(chunks):
    assert_array_equal(load_visible(png(RGB, **chunks)).pixels, RGB)


def cmyk_profile():
    """A press whose paper is white, and on which any coloured ink gives a neutral grey of L* 50."""
    table = np.tile(np.uint8([127, 128, 128]), (16, 1))
    table[0, 0], table[1::2, 0] = 255, 0
    ramp, identity = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    lut = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + table.tobytes() + ramp * 3
    header = struct.pack(
        ">I4xI12s12x4s28x3I48x", 144 + len(lut), 0x02100000, b"prtrCMYKLab ", b"acsp", 63190, 65536, 54061
    )
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(lut)) + lut


@pytest.mark.parametrize("kind", ["jpg", "tif", "deep"])
def test_cmyk_goes_through_its_profile(kind):
    inks = np.zeros((8, 16, 4), np.uint8)
    inks[:, 8:, 0] = 255
    if kind == "deep":
        path = tiff(inks * np.uint16(257), photometric="separated", iccprofile=cmyk_profile())
    else:
        path = saved(Image.fromarray(inks, "CMYK"), kind, icc_profile=cmyk_profile())
    shown = np.atleast_3d(read_visible(path)) * 255
    assert_allclose(shown[:, :8], 255, atol=2)
    assert_allclose(shown[:, 8:], 119, atol=2)


@pytest.mark.parametrize("layout", ["marked", "unmarked", "after", "below", "palette below"])
def test_a_tiffs_preview_is_not_its_picture(layout):
    preview = {"data": RGB[::4, ::4], "subfiletype": int(layout != "unmarked"), "subifds": int("below" in layout)}
    colours = {"colormap": np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))} if "palette" in layout else {}
    with tifffile.TiffWriter("a.tif") as file:
        for page in [preview, {"data": GREY, **colours}][:: -1 if layout == "after" else 1]:
            file.write(**page, metadata=None)
    assert_array_equal(load_infrared("a.tif").pixels, GREY)


def frames(suffix, second=GREY[::-1]):
    return saved(GREY, suffix, save_all=True, append_images=[Image.fromarray(second)])


def twice(name, write):
    with Path(name).open("wb") as file:
        write(file)
        write(file)
    return name


@pytest.mark.parametrize(
    "write",
    [
        *(lambda suffix=suffix: frames(suffix) for suffix in ("tif", "gif", "webp", "png")),
        lambda: frames("tif", GREY[::2, ::2].astype(np.uint16)),
        lambda: tiff(np.stack([GREY] * 2), imagej=True, truncate=True),
        lambda: twice("a.npy", lambda file: np.save(file, GREY)),
        lambda: twice("a.pgm", lambda file: Image.fromarray(GREY).save(file, "PPM")),
    ],
)
def test_further_pages_are_not_dropped(write):
    with pytest.raises(InputError, match=r"^a\.\w+: holds (2|several) pages or frames"):
        load_visible(write())


@pytest.mark.parametrize("order", [1, -1])
def test_an_unmarked_thumbnail_may_have_any_shape(order):
    for page in [GREY * np.uint16(9), RGB[:16, :16]][::order]:
        tiff(page, append=True)
    assert_array_equal(load_infrared("a.tif").pixels, GREY * np.uint16(9))


def test_a_phones_jpeg_with_a_second_picture_is_ordinary():
    assert load_visible(frames("mpo")).pixels.shape == GREY.shape


@pytest.mark.parametrize("maxval", [100, 255, 1000, 4095, 16383])
@pytest.mark.parametrize("magic", [2, 3, 5, 6])
def test_netpbm_keeps_its_counts_and_states_its_white(magic, maxval):
    counts = np.rint(GREY / 255 * maxval / 5).astype(int)
    samples = counts.repeat(3 if magic in (3, 6) else 1)
    plain = b"# a comment 7\n" + " ".join(map(str, samples)).encode()
    body = plain if magic < 5 else samples.astype(">u2" if maxval > 255 else "u1").tobytes()
    Path("a.pgm").write_bytes(b"P%d\n# by hand\n48 32\n%d\n" % (magic, maxval) + body)
    assert_array_equal(load_infrared("a.pgm").pixels, counts)
    assert_allclose(read_visible("a.pgm"), counts / maxval, atol=0.002)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("write", [np.asarray, png, tiff, geotiff, lambda pixels: pixels.astype(">u2")])
def test_fewer_bits_in_sixteen_fill_the_range(write, bits):
    for pixels in (np.rint(RGB / 255 * (2**bits - 1)).astype(np.uint16), RGB.astype(np.uint16) << bits - 8):
        assert_allclose(read_visible(write(pixels)), RGB / 255, atol=0.004)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_stuck_pixels_do_not_hide_the_bit_depth(bits):
    pixels = np.where(GREY > 2, np.rint(GREY / 255 * (2**bits - 1)), 65535).astype(np.uint16)
    assert_allclose(read_visible(pixels), np.where(GREY > 2, GREY / 255, 1), atol=0.004)


@pytest.mark.parametrize("others", [0, 1, 3])
def test_a_rasters_bands_are_the_colours_that_it_names(others):
    bands = np.dstack([RGB[..., ::-1], *[GREY] * others]) * np.uint16(257)
    assert_allclose(read_visible(geotiff(bands, colours=["blue", "green", "red", *["undefined"] * others])), RGB / 255)


def own_result(pixels, suffix):
    write_image(f"a.{suffix}", pixels)
    return f"a.{suffix}"


DARK = (RGB * np.uint16(3)) | 1


@pytest.mark.parametrize(
    ("write", "pixels", "white"),
    [
        (lambda pixels: geotiff(pixels, nbits=12), DARK, 4095),
        (lambda pixels: tiff(pixels, extratags=[(281, "H", 1, 16383)]), DARK, 16383),
        (lambda pixels: tiff(pixels, extratags=[(281, "H", 1, 765)]), DARK, 1023),
        (lambda pixels: png(pixels, sBIT=bytes([12] * 3)), DARK, 4095),
        (lambda pixels: png(pixels, sBIT=bytes([12] * 3)), DARK // 8 << 4, 65535),
        (lambda pixels: png(pixels, iCCP=iccp(imagecodecs.cms_profile("srgb"))), DARK, 65535),
        (lambda pixels: own_result(pixels, "png"), DARK, 65535),
        (lambda pixels: own_result(pixels, "tif"), DARK, 65535),
        (png, RGB // 8 * np.uint16(257), 65535),
        (png, RGB // 8 * np.uint16(256), 65535),
        (png, DARK << 4, 65535),
        (lambda pixels: Picture(pixels, valid=INSIDE), np.where(INSIDE[..., None], DARK, 65535), 1023),
    ],
)
def test_a_dark_picture_stays_dark_where_that_can_be_told(write, pixels, white):
    assert_allclose(read_visible(write(pixels)), (pixels / white).clip(0, 1), atol=1e-5)


@pytest.mark.parametrize("pixels", [DARK, DARK.astype(np.int32), DARK.astype(np.float32), RGB])
def test_a_given_white_overrules_and_clips(pixels):
    pair = load_pair(GREY, tiff(pixels, photometric="rgb", extratags=[(281, "H", 1, 4095)]), visible_white=200)
    assert_allclose(read_visible(pair.vi), (pixels / 200).clip(0, 1), atol=0.002)


@pytest.mark.parametrize(
    ("dtype", "unit", "fill"), [("u2", 1e4, 0), ("i2", 1e4, -9999), ("f4", 1, np.nan), ("f4", 1, 3.4e38)]
)
@pytest.mark.parametrize("cloud", [0.9, 1.7])
def test_a_satellite_band_is_shown_whatever_its_clouds(dtype, unit, fill, cloud):
    reflectance = 0.02 + GREY / 2000
    reflectance[10:12, 20:22] = cloud
    shown = read_visible(geotiff(np.where(INSIDE, reflectance * unit, fill).astype(dtype)))
    assert_allclose(shown[INSIDE], (reflectance[INSIDE] / 0.217).clip(0, 1), rtol=0.03)


@pytest.mark.parametrize(("brightest", "white"), [(17000, None), (40000, None), (65000, 65535)])
def test_a_band_without_coordinates_is_shown_but_a_night_with_lamps_stays_dark(brightest, white):
    pixels = GREY * np.uint16(5) + 200
    pixels[10:12, 20:22] = brightest
    assert_allclose(read_visible(png(pixels)), (pixels / (white or 2170)).clip(0, 1), rtol=0.03)


DEGREES = (20 + GREY / 16).astype(np.float32)
FILLS = [9999, -9999, 999.9, -99, -273.15, -459.67, 65535, -32768, 1e6, 1e20, 9.96921e36, 3.4e38, -3.4028235e38]


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("valid", [INSIDE, ~INSIDE, GREY > 3, GREY > 128], ids=["border", "hole", "specks", "half"])
def test_a_fill_is_missing(fill, valid):
    filled = np.where(valid, DEGREES, np.float32(fill))
    assert_array_equal(load_infrared(filled).valid, valid)
    assert_array_equal(read_infrared(filled), read_infrared(np.where(valid, DEGREES, np.nan)))


@pytest.mark.parametrize(("scene", "fill"), [(DEGREES + 273, 0), (GREY.astype(np.int16), -32768), (GREY / 255, 9999)])
def test_fills_in_other_units(scene, fill):
    assert_array_equal(load_infrared(np.where(INSIDE, scene, fill)).valid, INSIDE)


@pytest.mark.parametrize("fill", [9999, -9999, -273.15, 3.4e38])
def test_a_picture_of_nothing_but_a_fill_is_refused(fill):
    with pytest.raises(InputError, match="every value is NaN, infinite or a fill"):
        load_infrared(np.full((8, 8), fill, np.float32))


@pytest.mark.parametrize("fill", [9999, -9999, -273.15, 1e20, 3e38])
@pytest.mark.parametrize("method", ["BILINEAR", "BICUBIC", "LANCZOS"])
@pytest.mark.parametrize("times", [1.3, 4])
def test_a_fill_that_was_resampled_is_missing(fill, method, times):
    def enlarged(pixels):
        size = round(96 * times), round(64 * times)
        return np.asarray(Image.fromarray(np.float32(pixels)).resize(size, Image.Resampling[method]))

    scene, inside = np.tile(DEGREES, (2, 2)), INSIDE.repeat(2, 0).repeat(2, 1)
    picture = load_infrared(enlarged(np.where(inside, scene, fill)))
    assert_allclose(picture.pixels[picture.valid], enlarged(scene)[picture.valid], atol=1)
    assert picture.valid.mean() > 0.7 * inside.mean()


@pytest.mark.parametrize(
    ("fill", "options"),
    [
        (np.nan, {"compress": "lerc_zstd"}),
        (-5, {"compress": "lerc", "nodata": -5, "sparse_ok": True}),
        (-3.4028235e38, {"nodata": float(np.finfo(np.float32).min), "sparse_ok": True}),
    ],
)
def test_no_data_that_is_not_stored_as_samples(fill, options):
    valid = INSIDE & (np.arange(48) >= 16)
    raster = geotiff(np.where(valid, DEGREES, np.float32(fill)), tiled=True, blockxsize=16, blockysize=16, **options)
    assert_array_equal(load_infrared(raster).valid, valid)


def test_a_hot_spot_beside_a_fill_is_kept():
    scene = DEGREES.copy()
    scene[10, 12] = 300
    assert_array_equal(load_infrared(np.where(INSIDE, scene, -9999)).valid, INSIDE)


def test_one_fill_beside_another_is_no_blur():
    filled = DEGREES.copy()
    filled[:, :4], filled[:, 4:12] = -3.4e38, -9999
    assert_array_equal(load_infrared(filled).valid, filled > 0)


def test_several_fills_and_their_blurred_edge():
    filled = DEGREES.copy()
    filled[:, :4], filled[:, 4], filled[:, -3:], filled[20:24, 20:30] = -3.4e38, -1e38, 9999, -9999
    assert_array_equal(load_infrared(filled).valid, np.abs(filled) < 100)


@pytest.mark.parametrize(
    "scene",
    [
        np.where(INSIDE, DEGREES, 0),
        np.where(GREY > 250, 900, DEGREES),
        np.where(GREY > 250, 65535, DEGREES * 500),
        GREY + 9744.0,
        GREY - 274.15,
        np.minimum(np.hypot(*np.ogrid[-16:16, -24:24]) * 25, 200 + GREY / 9),
    ],
    ids=["ice", "flame", "saturation", "counts up to 9999", "a scene down to -273.15", "a black-hot target"],
)
def test_readings_are_no_fills(scene):
    assert load_infrared(scene).valid is None


@pytest.mark.parametrize(("window", "side"), [((7000, 9000), "above"), ((37, 60), "above"), ((0, 19), "below")])
def test_a_window_that_erases_the_picture_is_refused(window, side):
    stuck = DEGREES.copy()
    stuck[0, 0], stuck[8, 8] = 12000, -50
    with pytest.raises(InputError, match=f"is {side} the infrared's values, which mostly run from 2"):
        read_infrared(stuck, window=window)


@pytest.mark.parametrize("valid", [INSIDE, GREY > 1], ids=["border", "dead pixels"])
def test_zeros_do_not_excuse_degrees_for_a_file_of_counts(valid):
    with pytest.raises(InputError, match="far below"):
        read_infrared((GREY + np.uint16(29000)) * valid, window=(-20, 120))


def test_a_window_may_miss_some_pictures_of_a_series_but_not_all():
    cold, warm = (DEGREES, GREY), (DEGREES + 20, GREY)
    window = series_window((40, 60), [cold, ("absent.png", GREY), warm])
    assert not read_infrared(DEGREES, window=window).any()
    with pytest.raises(InputError, match="is above"):
        series_window((40, 60), [cold, cold])


def written(content):
    Path("a.png").write_bytes(content)
    return "a.png"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "https://example.invalid/a.png", "is a URL"),
        (lambda: Path("s3://bucket/a.png"), "is a URL"),
        (lambda: written(b""), "is empty"),
        (lambda: "absent.png", "No such file"),
        (lambda: os.mkfifo("a.png") or "a.png", "is a pipe"),
        (lambda: Path("a.png").symlink_to("gone.png") or "a.png", "is a link that leads to no file"),
        (lambda: written(b"FFF\0ResearchIR".ljust(99, b"\0")), "is a FLIR SEQ"),
        (lambda: written(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic".ljust(99, b"\0")), "is a HEIF picture"),
    ],
)
def test_refusals_give_the_true_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        load_pair(make(), GREY)


TWELVE_BITS = np.rint(RGB / 255 * 4095).astype(np.uint16)


@pytest.mark.parametrize(
    "options", [{"iccprofile": imagecodecs.cms_profile("srgb")}, {"extratags": [(281, "H", 1, 65535)]}]
)
def test_a_tag_that_any_writer_adds_does_not_hide_the_bit_depth(options):
    assert_allclose(read_visible(tiff(TWELVE_BITS, photometric="rgb", **options)), RGB / 255, atol=0.002)


@pytest.mark.parametrize("stuck", [4096, 5000, 65520])
def test_a_lone_pixel_does_not_hide_the_bit_depth_but_a_lamp_tells_it(stuck):
    pixels = TWELVE_BITS.copy()
    pixels[9, 9] = stuck
    assert load_visible(pixels).inferred_white == 4095
    pixels[9, 10] = stuck
    assert load_visible(pixels).inferred_white > 4095


def test_stars_and_a_tail_of_noise_are_no_stuck_pixels():
    night = (RGB // 2).astype(np.uint16)
    night[9, 9] = 4000
    assert load_visible(night).inferred_white == 4095
    dim = RGB * np.uint16(64) + 63
    dim[9, 9] = 17224
    assert_array_equal(load_visible(png(dim, iCCP=iccp(imagecodecs.cms_profile("srgb")))).pixels, dim)


def test_a_night_in_colour_is_no_satellite_band():
    pixels = RGB * np.uint16(5) + 200
    pixels[10:12, 20:22] = 40000
    assert_array_equal(load_visible(png(pixels)).pixels, pixels)


def test_a_transparent_tile_has_no_data():
    with pytest.raises(InputError, match="every pixel is transparent"):
        load_visible(png(np.zeros((8, 8, 4), np.uint8)))


COUNTS = 7000 + GREY * np.uint16(8)


@pytest.mark.parametrize(
    ("place", "value"), [(np.s_[9, 9], 30000), (np.s_[0], 30000), (np.s_[:, 5], 30000), (~INSIDE, 65535)]
)
def test_stray_values_do_not_excuse_a_window_above_the_scene(place, value):
    counts = COUNTS.copy()
    counts[place] = value
    with pytest.raises(InputError, match="is above the infrared's values"):
        read_infrared(counts, window=(27315, 31315))


@pytest.mark.parametrize(("heat", "shown"), [(29315, 0.5), (40000, 1)])
@pytest.mark.parametrize("place", [np.s_[8:11, 8:11], np.s_[9, 4:40]], ids=["spot", "wire"])
def test_a_window_may_pick_out_one_hot_object(heat, shown, place):
    counts = COUNTS.copy()
    counts[place] = heat
    assert read_infrared(counts, window=(27315, 31315))[9, 9] == shown


def test_full_scale_in_float_counts_is_a_fill_as_a_border_and_a_fire_within():
    assert_array_equal(load_infrared(np.where(INSIDE, COUNTS, np.float32(65535))).valid, INSIDE)
    assert load_infrared(np.where(INSIDE, np.float32(65535), COUNTS)).valid is None
