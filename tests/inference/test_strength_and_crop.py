from threading import Thread

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import pyfuse
from pyfuse.alignment import Alignment
from pyfuse.cli import main
from pyfuse.errors import InputError
from pyfuse.inference import FuseOptions, Fuser, fuse_file, fuse_stream, fuse_video
from tests.inference.video.clips import landscape, pictures, write_clip

IR = (60 + 100 * landscape(0, (48, 64))).astype(np.uint8)
VI = (60 + 100 * np.dstack([landscape(seed, (48, 64)) for seed in (1, 2, 3)])).astype(np.uint8)
# The infrared's middle, and where it belongs.
BOX = np.s_[7:38, 11:52]
RIG = Alignment([[1, 0, 11], [0, 1, 7], [0, 0, 1]], (41, 31), (64, 48))


def tensors(*arrays):
    return [torch.from_numpy(np.atleast_3d(array).copy()).permute(2, 0, 1) for array in arrays]


@pytest.mark.parametrize("strength", [0, 0.5, 1.5])
@pytest.mark.parametrize("style", ["colour", "grey", "thermal"])
@pytest.mark.parametrize("options", [{}, {"alignment": RIG}, {"depth": 16}])
def test_strength_scales_the_change_to_the_photo(strength, style, options):
    ir = IR[BOX] if "alignment" in options else IR
    photo = pyfuse.io.luma(VI.astype(float)) if style == "grey" else VI
    full = pyfuse.fuse(ir, VI, "mean", style=style, **options | {"depth": 16}) / 257
    shown = pyfuse.fuse(ir, VI, "mean", style=style, strength=strength, **options)
    levels = shown / 257 if "depth" in options else shown
    assert_allclose(levels, (photo + strength * (full - photo)).clip(0, 255), atol=0.51)


def test_one_model_follows_each_calls_strength_on_every_device(cuda_device):
    for strength in (0.5, 0.5, 0.5, 0.5, 0):
        shown = pyfuse.fuse(IR[:16, :16], VI[:16, :16], "mean", str(cuda_device), strength=strength)
        expected = pyfuse.fuse(IR[:16, :16], VI[:16, :16], "mean", "cpu", strength=strength)
        assert_allclose(shown, expected, atol=1)


@pytest.mark.parametrize("strength", [-0.1, 11, float("nan")])
def test_a_strength_out_of_range_is_refused(strength):
    with pytest.raises(InputError, match="strength must be from 0 to 10"):
        pyfuse.fuse(IR, VI, "mean", strength=strength)


@pytest.mark.parametrize("model", ["mean", "bcmfifuse-lite"])
def test_a_crop_is_the_fusion_of_the_overlap_with_no_fade(model):
    expected = pyfuse.fuse(IR[BOX], VI[BOX], model)
    assert_allclose(pyfuse.fuse(IR[BOX], VI, model, alignment=RIG, crop=True), expected, atol=1)
    (tensor,) = tensors(expected)
    assert_allclose(pyfuse.fuse(*tensors(IR[BOX], VI), model, alignment=RIG, crop=True), tensor, atol=1)


def test_a_registered_pair_is_kept_whole():
    assert_array_equal(pyfuse.fuse(IR, VI, "mean", crop=True), pyfuse.fuse(IR, VI, "mean"))


def test_a_crop_keeps_the_infrareds_partial_opacity():
    ir = np.dstack([IR, np.broadcast_to(np.arange(1, 255, 4, np.uint8), IR.shape)])
    assert_array_equal(pyfuse.fuse(ir, VI, "max", crop=True), pyfuse.fuse(ir, VI, "max"))


def test_a_crop_drops_a_missing_border_and_keeps_a_hole():
    ir = np.full(IR.shape, np.nan, np.float32)
    ir[BOX] = IR[BOX] / 255
    ir[20:26, 30:36] = np.nan
    assert_array_equal(pyfuse.fuse(ir, VI, "mean", crop=True), pyfuse.fuse(ir, VI, "mean")[BOX])


def test_a_turned_overlap_leaves_no_corner_without_infrared():
    turned = Alignment([[0.98, -0.17, 14], [0.17, 0.98, 4], [0, 0, 1]], (41, 31), (64, 48))
    shown = pyfuse.fuse(
        np.full((31, 41), 200, np.uint8), np.zeros((48, 64), np.uint8), "max", alignment=turned, crop=True
    )
    assert (shown == 200).all()
    assert shown.size > 0.65 * 41 * 31


def test_the_outline_is_cropped_with_the_picture(tmp_path):
    alpha = np.full(IR.shape, 255, np.uint8)
    alpha[20:24, 30:34] = 0
    Image.fromarray(np.dstack([VI, alpha])).save(tmp_path / "vi.png")
    Image.fromarray(IR[BOX]).save(tmp_path / "ir.png")
    fuse_file(tmp_path / "ir.png", tmp_path / "vi.png", tmp_path / "out.png", "mean", alignment=RIG, crop=True)
    assert_array_equal(np.array(Image.open(tmp_path / "out.png"))[..., 3], alpha[BOX])


def test_a_cropped_raster_keeps_its_place(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    grid = rasterio.Affine(10, 0, 450_000, 0, -10, 3_400_000)
    overlap = grid @ rasterio.Affine.translation(11, 7)
    for name, pixels, transform in (("ir", IR[BOX], overlap), ("vi", VI[..., 0], grid)):
        size = pixels.shape[::-1]
        with rasterio.open(tmp_path / f"{name}.tif", "w", None, *size, 1, "EPSG:32616", transform, "uint8") as raster:
            raster.write(pixels, 1)
    files = [str(tmp_path / f"{name}.tif") for name in ("ir", "vi", "out")]
    with pytest.raises(SystemExit, match="0"):
        main(["fuse", *files[:2], "-o", files[2], "-m", "max", "--crop", "--strength", "0"])
    with rasterio.open(files[2]) as raster:
        assert (raster.transform, raster.crs.to_epsg()) == (overlap, 32616)
        assert_array_equal(raster.read(1), VI[BOX][..., 0])


def test_a_stream_keeps_one_even_crop_also_where_infrared_is_missing():
    empty = np.full(IR[BOX].shape, np.nan)
    fused, plain = fuse_stream([(IR[BOX], VI), (empty, VI)], "mean", alignment=RIG, crop=True)
    assert_allclose(fused, pyfuse.fuse(IR[BOX], VI[BOX], "mean")[:30, :40], atol=1)
    assert_array_equal(plain, VI[BOX][:30, :40])
    with pytest.raises(InputError, match="first frame has no infrared"):
        next(fuse_stream([(empty, VI)], "mean", alignment=RIG, crop=True))


@pytest.mark.parametrize(("options", "shape"), [({}, (48, 64)), ({"crop": True}, (30, 40))])
def test_a_video_takes_both_options(tmp_path, options, shape):
    pytest.importorskip("av")
    write_clip(tmp_path / "ir.mkv", [np.full((31, 41), 200, np.uint8)] * 3, codec="ffv1", pix_fmt="gray")
    write_clip(tmp_path / "vi.mp4", [np.full((48, 64, 3), 100, np.uint8)] * 3)
    clips = [tmp_path / name for name in ("ir.mkv", "vi.mp4", "out.mp4")]
    fuse_video(*clips, "max", alignment=RIG, strength=0.5, **options)
    frames = np.array(pictures(clips[2]))
    assert frames.shape[:3] == (3, *shape)
    assert_allclose(frames[:, 20, 25], 150, atol=3)


def test_a_stream_goes_on_after_a_frame_with_no_overlap():
    coverages, shown = iter([0, 1]), []
    options = FuseOptions(crop=True, alignment=lambda ir, _: (ir, torch.full_like(ir, next(coverages))))
    fuser, pair = Fuser("bcmfifuse-lite", options, temporal=True), pyfuse.io.load_pair(IR, VI)
    with pytest.raises(InputError, match="covers none"):
        fuser(pair)
    (thread := Thread(target=lambda: shown.append(fuser(pair).shape), daemon=True)).start()
    thread.join(60)
    assert shown == [VI.shape]
