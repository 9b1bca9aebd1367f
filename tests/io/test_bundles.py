import io
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageDraw, ImageFilter

import pyfuse
from pyfuse.errors import InputError
from pyfuse.inference import fuse_stream, fuse_video
from pyfuse.io import find_pairs, load_pair
from tests.inference.video.clips import decoded, pictures

RNG = np.random.default_rng(0)
Y, X = np.mgrid[:48, :64]
COUNTS = (16000 + 9 * X[:12, :16] + 31 * Y[:12, :16]).astype(np.uint16)
PHOTO = np.dstack([3 * X, 4 * Y, 200 - X]).astype(np.uint8)
THERMAL = (40 + X + RNG.normal(0, 1.5, X.shape)).astype(np.uint8)


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def flir_jpeg(
    path, counts="swapped png", photo="jpeg", order="<", orientation=1, drop=None, zoom=None, x=5, shown=None, held=None
):
    """The photo's view is twice as wide as the thermal one, which lies 5 pixels right of its centre and 3 above."""
    bodies = {
        "swapped png": encoded(Image.fromarray(COUNTS.byteswap()), "PNG"),
        "png": encoded(Image.fromarray(COUNTS), "PNG"),
        "bare": COUNTS.astype(f"{order}u2").tobytes(),
        "jpeg": encoded(Image.fromarray(PHOTO), "JPEG", quality=100, subsampling=0),
        "ycbcr": encoded(Image.merge("RGB", Image.fromarray(PHOTO).convert("YCbCr").split()), "PNG"),
    }
    records = {
        1: struct.pack(f"{order}3H26x", 2, 16, 12) + bodies[counts],
        42: struct.pack("<fhh", 2 * (zoom or 1), x, -3),
    }
    if zoom:
        records[32] = struct.pack(f"{order}H874xf", 2, zoom)
    if photo:
        records[14] = struct.pack(f"{order}3H26x", 3, 64, 48) + bodies[photo]
    data, start = struct.pack(">4s16x3I32x", b"FFF", 100, 64, len(records)), 64 + 32 * len(records)
    for kind, record in records.items():
        data += struct.pack(">H10xII12x", kind, start, len(record))
        start += len(record)
    data += b"".join(records.values())
    parts = [data[start : start + 300] for start in range(0, len(data), 300)]
    segments = [
        struct.pack(">2sH6s2B", b"\xff\xe1", len(part) + 10, b"FLIR\0\1", number, len(parts) - 1) + part
        for number, part in enumerate(parts)
        if number != drop
    ]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if held:  # Pillow writes no tags for a thumbnail
        exif = b"Exif\0\0II*\0" + struct.pack(
            "<I" + "HHHIII" * 2, 8, 1, 274, 3, 1, orientation, 26, 1, 274, 3, 1, held, 0
        )
    (shown or Image.new("RGB", (32, 24), "purple")).save(path, "JPEG", exif=exif, extra=b"".join(segments))
    return path


@pytest.mark.parametrize(
    "packing", [{}, {"counts": "png", "photo": "ycbcr"}, {"counts": "bare"}, {"counts": "bare", "order": ">"}], ids=str
)
def test_flir_gives_counts_photo_and_placement(tmp_path, packing):
    _, ir, vi, matrix = load_pair(flir_jpeg(tmp_path / "a.jpg", **packing))
    assert_array_equal(ir.pixels, COUNTS)
    assert_allclose(vi.pixels.astype(int), PHOTO, atol=4)
    assert_allclose(matrix @ (-0.5, -0.5, 1), (20.5, 8.5, 1))
    assert_allclose(matrix @ (15.5, 11.5, 1), (52.5, 32.5, 1))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_flir_file_keeps_each_count_over_its_spot(tmp_path, orientation):
    def colour_under_the_hottest(orientation):
        _, ir, vi, matrix = load_pair(flir_jpeg(tmp_path / "a.jpg", orientation=orientation))
        row, column = np.unravel_index(ir.pixels.argmax(), ir.pixels.shape)
        x, y, _ = (matrix @ (column, row, 1)).astype(int)
        return vi.pixels[y : y + 2, x : x + 2].sum(axis=(0, 1))

    assert_array_equal(colour_under_the_hottest(orientation), colour_under_the_hottest(1))


@pytest.mark.parametrize(("damage", "cause"), [({"photo": None}, "no readable photo"), ({"drop": 1}, "is missing")])
def test_an_incomplete_flir_file_is_named(tmp_path, damage, cause):
    with pytest.raises(InputError, match=rf"a\.jpg: .*{cause}"):
        load_pair(flir_jpeg(tmp_path / "a.jpg", **damage))


def test_a_thermal_fourth_channel():
    _, ir, vi, _ = load_pair(np.dstack([PHOTO, THERMAL]))
    assert_array_equal(ir.pixels, THERMAL)
    assert_array_equal(vi.pixels, PHOTO)


def cut_out():
    mask = Image.new("L", (64, 48))
    ImageDraw.Draw(mask).ellipse((10, 8, 54, 40), 255)
    return np.asarray(mask.filter(ImageFilter.GaussianBlur(2)))


@pytest.mark.parametrize(
    "alpha",
    [0 * X + 255, 0 * X + 128, 20 + 3.3 * X, 250 - 2.1 * np.hypot(X + 9, Y + 9), cut_out(), 100 + 80 * (X // 4 % 2)],
    ids=["opaque", "veil", "fade", "vignette", "cut-out", "stripes"],
)
def test_transparency_is_not_thermal_unless_the_user_says_so(alpha):
    picture = np.dstack([PHOTO, alpha.astype(np.uint8)])
    with pytest.raises(InputError, match=r"transparency.*thermal_alpha=True"):
        load_pair(picture)
    assert_array_equal(load_pair(picture, thermal_alpha=True).ir.pixels, alpha.astype(np.uint8))


def test_folders_hold_bundles_with_or_without_pairs(tmp_path):
    for folder in ("flir", "images", "labels"):
        (tmp_path / folder).mkdir()
    flir_jpeg(tmp_path / "flir/IR_1.jpg")
    Image.fromarray(PHOTO).save(tmp_path / "flir/DC_2.jpg")
    Image.fromarray(np.dstack([PHOTO, THERMAL])).save(tmp_path / "images/1N.png")
    Image.fromarray(THERMAL).save(tmp_path / "labels/1N.png")
    Image.fromarray(np.dstack([PHOTO, cut_out()])).save(tmp_path / "labels/logo.png")
    found = find_pairs(tmp_path)
    assert [(pair.name, pair.ir == pair.vi) for pair in found.pairs] == [("flir/IR_1", True), ("images/1N", True)]
    assert found.problems == [f"{tmp_path / 'flir/DC_2.jpg'}: holds one picture and has no partner"]

    flir_jpeg(tmp_path / "flir/IR_2.jpg")
    (tmp_path / "flir/DC_2.jpg").rename(tmp_path / "flir/VIS_2.jpg")
    found = find_pairs(tmp_path)
    assert [(pair.name, pair.ir == pair.vi) for pair in found.pairs[:2]] == [("flir/2", False), ("flir/IR_1", True)]
    assert found.problems == []
    with pytest.raises(InputError, match="no pairs found"):
        find_pairs(tmp_path / "labels")


def test_single_files_keep_to_their_split(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        flir_jpeg(tmp_path / split / "a.jpg")
    assert [pair.name for pair in find_pairs(tmp_path, split="train").pairs] == ["train/a"]
    with pytest.raises(InputError, match="no pairs found for the split 'val'"):
        find_pairs(tmp_path, split="val")


def test_an_opened_flir_file_is_still_a_pair(tmp_path):
    with Image.open(flir_jpeg(tmp_path / "a.jpg")) as image:
        assert_array_equal(load_pair(image).ir.pixels, COUNTS)


def test_a_video_never_takes_a_flir_files_palette_picture_as_visible(tmp_path):
    flir_jpeg(tmp_path / "a.jpg")
    fuse_video(tmp_path, tmp_path, tmp_path / "out.mkv", "mean", depth=16)
    [frame] = decoded(tmp_path / "out.mkv")
    assert_array_equal(frame.to_ndarray(format="rgb48le"), pyfuse.fuse(tmp_path / "a.jpg", model="mean", depth=16))


def test_a_folder_of_whole_pairs_becomes_a_video_in_natural_order(tmp_path):
    for number in (1, 2, 10):
        Image.fromarray(np.full((16, 16, 4), [0, 0, 0, 20 * number], np.uint8)).save(tmp_path / f"{number}.png")
    Image.new("L", (16, 16)).save(tmp_path / "5.png")
    frames, [problem], _ = fuse_video(tmp_path, None, tmp_path / "out.mp4", "max", thermal_alpha=True, black_hot=True)
    assert (frames, problem.subject) == (3, tmp_path / "5.png")
    assert_allclose([frame.mean() for frame in pictures(tmp_path / "out.mp4")], [235, 215, 55], atol=2)
    with pytest.raises(InputError, match="leave out ir_offset"):
        fuse_video(tmp_path, None, tmp_path / "out.mp4", "max", ir_offset=1)


def test_a_stream_takes_a_pair_in_any_form(tmp_path):
    Image.fromarray(both := np.dstack([PHOTO, THERMAL])).save(path := tmp_path / "a.png")
    forms = [(THERMAL, PHOTO), both, path, load_pair(path), *find_pairs(tmp_path).pairs]
    assert_array_equal(list(fuse_stream(forms, "mean")), [pyfuse.fuse(THERMAL, PHOTO, "mean")] * 5)
    for item, found in (((THERMAL, PHOTO, PHOTO), "tuple of length 3"), (PHOTO, "ndarray of length 48"), (1, "int")):
        with pytest.raises(InputError, match=f"each pair must be .* not {found}"):
            next(fuse_stream([item], "mean"))


def test_wild_flir_file(data):
    _, ir, vi, matrix = load_pair(data / "wild/false_colour/ax8.jpg")
    assert_array_equal(ir.pixels, Image.open(data / "wild/unregistered/pipe_ir.tiff"))
    assert_array_equal(vi.pixels, Image.open(data / "wild/unregistered/pipe_vi.jpg"))
    assert_allclose(matrix @ (39.5, 29.5, 1), (319.5, 239.5, 1))
