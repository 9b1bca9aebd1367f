import math

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

from pyfuse import metrics, use_backend
from pyfuse.alignment import PairOptions
from pyfuse.errors import InputError
from pyfuse.metrics import CONVENTIONS, evaluate
from tests.io.test_bundles import COUNTS, flir_jpeg

DIFFERENTIABLE = ["SSIM", "MS-SSIM", "VIF", "Qabf", "AG", "SF", "CC", "SCD"]


def triple(*shape):
    ir, vi = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    ir = ir[..., 0] if ir.ndim == 3 else ir
    return ir, vi, vi // 2 + np.atleast_3d(ir).reshape(*ir.shape, *[1] * (vi.ndim - 2)) // 3


def covering(mask):
    """Options with a warp that leaves the infrared where it is, but claims only `mask`."""
    return PairOptions(alignment=lambda ir, shape: (ir, torch.tensor(mask)[None, None].float()))


def same(scores):
    return pytest.approx(dict(scores), rel=1e-12, abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("shape", [(48, 52), (48, 52, 3)], ids=["grey", "colour"])
def test_every_form_of_a_picture_scores_the_same(tmp_path, convention, shape):
    images = triple(*shape)
    want = evaluate(*images, convention)
    assert (want.convention, tuple(want)) == (convention, CONVENTIONS[convention])
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    tensors = [torch.from_numpy(np.atleast_3d(x)).movedim(-1, 0) for x in images]
    forms = [paths, map(Image.fromarray, images), [x / 255 for x in images], tensors, [x / 255 for x in tensors]]
    for form in (*forms, [(x / 255).half() for x in tensors], [images[0], tensors[1], images[2] / 255]):
        assert evaluate(*form, convention) == same(want)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_batch_gives_a_value_for_each_triple(convention):
    batch = torch.randint(256, (3, 2, 3, 45, 50), dtype=torch.uint8)
    scores = evaluate(batch[0, :, :1], batch[1], batch[2], convention)
    for n in range(2):
        alone = evaluate(batch[0, n, :1], batch[1, n], batch[2, n], convention)
        assert {name: values[n].item() for name, values in scores.items()} == same(alone)


def test_single_metrics_equal_their_entries():
    images = triple(48, 52)
    for name, want in evaluate(*images).items():
        got = getattr(metrics, name.lower().replace("-", "_"))(*images)
        assert (got, got.convention) == (pytest.approx(want, nan_ok=True), "standard")
    assert metrics.sd(images[2], convention="matlab") == evaluate(*images, "matlab")["SD"]
    assert "161" in metrics.ms_ssim(*images).reason
    for call in (lambda: metrics.vif(images[2], None, None), lambda: metrics.en(*images[:2])):
        with pytest.raises(TypeError, match="takes ir, vi and fused"):
            call()


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (3, 4), (7, 12), (11, 11), (41, 43)])
def test_small_images_get_every_metric_that_they_can(backend, convention, shape):
    scores = evaluate(*triple(*shape), convention)
    assert math.isfinite(scores["MI"])
    assert math.isnan(scores["SSIM"]) == (min(shape) < (7 if convention == "cddfuse" else 11))
    assert set(scores.reasons) == {name for name, value in scores.items() if math.isnan(value)}
    if "VIF" in scores:
        assert ("needs 41 pixels" in scores.reasons.get("VIF", "")) == (min(shape) < 41)


def test_undefined_values_are_nan_with_their_reason(backend):
    ir, vi, fused = triple(48, 52)
    flat = np.full_like(ir, 255)
    scores = evaluate(flat, vi, fused, metrics=["CC", "SCD", "VIF", "EN"])
    assert list(scores.reasons) == ["CC", "SCD", "VIF"]
    assert all("flat" in reason for reason in scores.reasons.values())
    assert evaluate(flat, vi, fused, "cddfuse")["VIF"] > 1
    assert list(evaluate(ir, vi, ir, metrics=["CC", "SCD"]).reasons) == ["SCD"]
    assert list(evaluate(0 * ir, 0 * ir, fused, metrics=["Qabf"]).reasons) == ["Qabf"]
    assert evaluate(ir, ir, ir)["PSNR"] == math.inf
    assert {"Qcb", "Qcv"} <= set(evaluate(flat, vi, fused, "vifb").reasons)
    want = {"SSIM": 1, "MS-SSIM": 1, "FMI_pixel": 1, "Nabf": 0, "EN": 0, "SF": 0}
    assert evaluate(flat, flat // 2, flat // 3, "matlab", want) == pytest.approx(want, abs=1e-9)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(name):
    ir, vi, noise, direction = torch.rand(4, 1, 1, 162, 165, dtype=torch.float64)
    fused = (0.1 + 0.3 * ir + 0.4 * vi + 0.1 * noise).requires_grad_()
    (gradient,) = torch.autograd.grad(evaluate(ir, vi, fused, metrics=[name])[name].sum(), fused)
    direction, step = direction - 0.5 + gradient / gradient.abs().max(), 1e-9
    with use_backend("native"):
        ahead, behind = (evaluate(ir, vi, fused.detach() + s * direction, metrics=[name])[name] for s in (step, -step))
    assert (ahead - behind).item() / (2 * step) == pytest.approx((gradient * direction).sum().item(), rel=1e-3)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_are_finite_on_flat_and_whole_level_regions(name):
    ir, vi = torch.randint(256, (2, 1, 1, 162, 165)) / 255
    ir[..., :60], vi[..., :40] = 0, 1
    fused = torch.maximum(ir, vi).requires_grad_()
    (gradient,) = torch.autograd.grad(evaluate(ir, vi, fused, metrics=[name])[name].sum(), fused)
    assert gradient.isfinite().all()
    assert gradient.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: evaluate(x, x, x[1:]), "fused is 1 of 8x7"),
        (lambda x: evaluate(x * 1.0, x, x), "ir: .*0-1.*window"),
        (lambda x: evaluate(x, x, x, ["EN"]), "choose one of"),
        (lambda x: evaluate(x, x, x * 1.0), "fused: .*0-1"),
        (lambda x: evaluate(x, x, torch.from_numpy(x).float()), "fused: floats must lie in 0-1"),
        (lambda x: evaluate(x, x, torch.full((8, 8), torch.nan)), "fused: floats must lie in 0-1"),
        (lambda x: evaluate(x, x, torch.from_numpy(x).long()), "uint8 or floats"),
        (lambda x: evaluate(x, x, "absent.png"), "absent.png"),
        (lambda x: evaluate(*torch.zeros(3, 8, 8), options=PairOptions(black_hot=True)), "take no options"),
        (lambda x: evaluate(x[1::2, 1::2], x, x[1:]), "fused: is 8x7 but its sources are 8x8"),
        (lambda x: evaluate(x, x, x, options=covering(np.zeros((8, 8)))), "covers none"),
        (lambda x: evaluate(x, x, x, "octave"), "choose one of"),
        (lambda x: evaluate(x, x, x, "cddfuse", ["Qcv"]), "has no metric 'Qcv'"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(InputError, match=message):
        call(triple(8, 8)[0])


def test_false_colour_infrared_is_refused_in_every_form(tmp_path):
    ir, vi, fused = triple(16, 16, 3)
    palette = Image.fromarray(ir).convert("P")
    palette.putpalette([value for level in range(256) for value in (level, 0, 255 - level)])
    palette.save(tmp_path / "ir.png")
    rgb = np.array(palette.convert("RGB"))
    tensor = torch.from_numpy(rgb).movedim(-1, 0)
    for form in (tmp_path / "ir.png", palette, rgb, rgb / 255, tensor, tensor / 255):
        with pytest.raises(InputError, match=r"false colour is not intensity.*given first; false_colour=True"):
            evaluate(form, vi, fused)
    assert evaluate(np.stack([ir] * 3, -1), vi, fused) == same(evaluate(ir, vi, fused))
    assert metrics.en(fused) == metrics.en(ir, vi, fused)


def test_a_flir_file_scores_by_its_counts_and_not_its_palette(tmp_path):
    _, vi, fused = triple(*COUNTS.shape)
    assert evaluate(flir_jpeg(tmp_path / "flir.jpg"), vi, fused) == same(evaluate(COUNTS, vi, fused))


def test_a_file_that_holds_both_pictures_scores_as_its_two_parts(tmp_path):
    ir, vi, fused = triple(16, 20, 3)
    Image.fromarray(np.dstack([vi, ir])).save(path := tmp_path / "mfnet.png")
    for second in (None, path):
        assert evaluate(path, second, fused, options=PairOptions(thermal_alpha=True)) == same(evaluate(ir, vi, fused))


def test_the_largest_rectangle_of_any_coverage_is_scored():
    ir, vi, fused = triple(7, 9)
    boxes = [np.s_[y:b, x:r] for y in range(7) for b in range(y + 1, 8) for x in range(9) for r in range(x + 1, 10)]
    for mask in np.random.default_rng(0).random((12, 7, 9)) < 0.8:
        scores = evaluate(ir, vi, torch.from_numpy(fused), metrics=["MSE"], options=covering(mask))
        left, top, width, height = scores.region
        box = np.s_[top : top + height, left : left + width]
        assert mask[box].all() and mask[box].size == max(mask[other].size for other in boxes if mask[other].all())
        assert scores == same(evaluate(ir[box], vi[box], fused[box], metrics=["MSE"]))
        assert str(scores.region) in repr(scores)


def test_a_missing_border_is_not_scored_but_dead_pixels_are_filled(tmp_path):
    ir, vi, fused = triple(16, 20)
    degrees = ir.astype(np.float32)
    degrees[5, 5] = degrees[0, 7] = degrees[:, 11] = np.nan
    options = PairOptions(window=(0, 255))
    assert evaluate(degrees, vi, fused, metrics=["MSE"], options=options).region is None
    degrees[:, :3] = degrees[14:] = np.nan
    assert evaluate(degrees, vi, fused, metrics=["MSE"], options=options).region == (3, 0, 17, 14)


def test_a_diverged_fusion_scores_nan_as_a_loss():
    ir, vi = torch.rand(2, 1, 1, 8, 8)
    scores = evaluate(ir, vi, torch.full_like(ir, torch.nan).requires_grad_(), metrics=["EN", "MI", "CE", "SF"])
    assert len(scores.reasons) == 4


@pytest.mark.parametrize("convention", ["standard", "vifb"])
@pytest.mark.parametrize("deep", [{"ir"}, {"vi"}, {"fused"}, {"ir", "vi", "fused"}])
def test_eight_bit_levels_in_sixteen_bits_score_the_same(tmp_path, convention, deep):
    ir, vi = np.random.default_rng(0).integers(20, 200, (2, 24, 24, 3), np.uint8)
    pictures = {"ir": ir[..., 0], "vi": vi, "fused": np.maximum(ir[..., :1], vi)}
    want = evaluate(**pictures, convention=convention)
    pictures |= {role: pictures[role].astype(np.uint16) for role in deep}
    assert dict(evaluate(**pictures, convention=convention)) == same(want)
    for role, pixels in pictures.items():
        (tmp_path / f"{role}.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))
    assert dict(evaluate(*(tmp_path / f"{role}.png" for role in pictures), convention)) == same(want)


@pytest.mark.parametrize("channels", [1, 3])
def test_what_a_fusion_stores_in_its_sources_holes_is_not_scored(channels):
    ir, vi, fused = np.random.default_rng(0).integers(50, 200, (3, 48, 48, 3), np.uint8)
    hole = np.pad(np.ones((4, 4, 3), bool), ((22, 22), (22, 22), (0, 0)))
    black, white = (np.where(hole, level, fused)[..., :channels] for level in (0, 255))
    sources = ir[..., 0], np.ma.array(vi, mask=hole)
    assert dict(evaluate(*sources, black)) == same(evaluate(*sources, white))


def test_a_dark_fusion_is_not_stretched_as_a_satellites_band_is():
    ir, vi = np.random.default_rng(0).integers(0, 60, (2, 24, 24), np.uint8)
    ir[0, 0] = vi[0, 0] = 120
    fused = (0.3 * ir + 0.7 * vi) / 255
    stored = np.rint(fused * 65535).astype(np.uint16)
    assert evaluate(ir, vi, stored)["MSE"] == pytest.approx(evaluate(ir, vi, fused)["MSE"], rel=1e-3)


@pytest.mark.parametrize(("brightest", "white"), [(50, 65535), (10, 65535), (255, 4095), (255, 16383)])
def test_the_sources_tell_a_dark_fusion_from_one_of_fewer_bits(brightest, white):
    ir, vi = np.random.default_rng(0).integers(0, brightest, (2, 24, 24), np.uint8)
    fused = (0.3 * ir + 0.7 * vi) / 255
    stored = np.rint(fused * white).astype(np.uint16)
    assert evaluate(ir, vi, stored)["MSE"] == pytest.approx(evaluate(ir, vi, fused)["MSE"], rel=1e-3)
