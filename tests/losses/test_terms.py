"""Each loss against values worked out with NumPy, SciPy and scikit-image."""

import numpy as np
import pytest
import pytorch_msssim
import torch
from scipy import ndimage
from skimage.metrics import structural_similarity

from pyfuse import losses
from pyfuse.errors import InputError
from tests.equations import array

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def triple():
    """Fused, infrared and visible images, as tensors and as (H, W) arrays."""
    tensors = (torch.rand(3, 1, 1, 30, 41) ** torch.tensor([1, 3, 0.5]).view(3, 1, 1, 1, 1) * 255).round() / 255
    return tensors, array(tensors)[:, 0, 0]


def near(value):
    return pytest.approx(value, rel=2e-5)


def sobel(image):
    return np.stack([ndimage.sobel(image, axis, mode="nearest") / 8 for axis in (1, 0)])


def strength(image):
    return np.abs(sobel(image)).sum(0)


def saliency(image):
    distances = np.abs(image.reshape(-1, 1) - image.reshape(1, -1)).sum(1).reshape(image.shape)
    return (distances - distances.min()) / np.ptp(distances)


def skimage_ssim(x, y, data_range=1.0, **options):
    return structural_similarity(
        x, y, data_range=data_range, gaussian_weights=True, use_sample_covariance=False, **options
    )


def test_saliency_is_each_pixels_distance_to_all_others(triple):
    (_, ir, _), (_, a, _) = triple
    np.testing.assert_allclose(array(losses.saliency(ir))[0, 0], saliency(a), atol=1e-6)
    assert not losses.saliency(torch.full((1, 1, 4, 4), 0.3)).any()


def test_intensity_follows_eq_11(triple):
    tensors, (f, a, b) = triple
    vi_weight = (saliency(b) + 0.001) / (saliency(a) + saliency(b) + 0.002)
    assert losses.intensity_loss(*tensors).item() == near(np.mean((f - (1 - vi_weight) * a - vi_weight * b) ** 2))


def test_intensity_takes_saliency_from_the_whole_image(triple):
    (fused, ir, vi), (f, a, b) = triple
    even = (torch.zeros_like(ir), torch.zeros_like(vi))
    assert losses.intensity_loss(fused, ir, vi, even).item() == near(np.mean((f - (a + b) / 2) ** 2))


def test_detail_follows_eq_12(triple):
    tensors, (f, a, b) = triple
    assert losses.detail_loss(*tensors).item() == near(
        np.abs(strength(f) - np.maximum(strength(a), strength(b))).mean()
    )


def test_signed_detail_follows_the_stronger_source():
    tensors = torch.rand(3, 1, 1, 30, 41)
    f, a, b = (sobel(image) for image in array(tensors)[:, 0, 0])
    want = np.abs(f - np.where(np.abs(b) > np.abs(a), b, a)).sum(0).mean()
    assert losses.detail_loss(*tensors, signed=True).item() == near(want)


def test_only_the_signed_form_sees_a_negative(triple):
    (_, ir, _), _ = triple
    assert losses.detail_loss(1 - ir, ir, 0 * ir) < 1e-6 < 0.1 < losses.detail_loss(1 - ir, ir, 0 * ir, signed=True)


def test_ssim_loss_follows_eq_13(triple):
    tensors, (f, a, b) = triple

    def variance(x):
        return ndimage.gaussian_filter(x * x, 1.5, radius=5) - ndimage.gaussian_filter(x, 1.5, radius=5) ** 2

    with_ir, with_vi = (skimage_ssim(f, source, full=True)[1] for source in (a, b))
    takes_vi = variance(b) > variance(a)
    assert 0.05 < takes_vi.mean() < 0.95
    assert losses.ssim_loss(*tensors).item() == near(1 - np.where(takes_vi, with_vi, with_ir)[5:-5, 5:-5].mean())


def test_triplet_follows_eq_14():
    stages = [torch.randn(3, 4, 5, 6, 7) * scale for scale in (1, 5)]
    stages[1][0, :2] = stages[1][1:, :2].mean(0)  # two anchors already past the margin
    hinges = []
    for anchor, ir, vi in map(array, stages):
        for n in range(4):
            positive, negative = (np.linalg.norm(anchor[n] - (ir[m] + vi[m]) / 2, axis=0).mean() for m in (n, n - 1))
            hinges.append(max(positive - negative + 1, 0))
    assert hinges.count(0) == 2
    assert losses.triplet_loss([tuple(stage) for stage in stages]).item() == near(np.mean(hinges))


def test_reconstruction_follows_eq_15(triple):
    (fused, ir, vi), (f, a, b) = triple
    want = sum(np.abs(strength(x) - strength(y)).mean() + np.mean((x - y) ** 2) for x, y in ((f, a), (f / 2, b)))
    assert losses.reconstruction_loss(fused, fused / 2, ir, vi).item() == near(want)


def test_gan_image_terms_follow_eqs_2_and_3(triple):
    tensors, (f, a, b) = triple
    detail = ndimage.laplace(f, mode="nearest") - ndimage.laplace(b, mode="nearest")
    assert losses.content_loss(*tensors).item() == near(np.mean((f - a) ** 2 + 5 * detail**2))
    assert losses.traditional_loss(*tensors).item() == near(np.abs(f - a / 2 - b / 2).mean())
    fused, ir, vi = tensors
    in_colour = losses.content_loss(fused.repeat(1, 3, 1, 1), ir, vi.repeat(1, 3, 1, 1))
    assert in_colour.item() == near(losses.content_loss(*tensors).item())


def test_gan_score_terms_follow_eqs_4_to_8():
    scores = torch.tensor([0.0, 1.0])
    assert losses.adversarial_loss(scores, 1.0, 0.5).item() == near((0.5 + 0.25) / 2)
    assert losses.discriminator_loss(scores, 2 * scores, 3 * scores, 1.0, 0.5, 0.0).item() == near(0.5 + 1.25 + 4.5)


@pytest.mark.parametrize("data_range", [1.0, 255.0])
def test_ssim_agrees_with_scikit_image(data_range):
    x = torch.rand(1, 3, 75, 150) * data_range
    y = x.lerp(torch.rand_like(x) * data_range, 0.4)
    want = skimage_ssim(array(x)[0], array(y)[0], data_range, channel_axis=0)
    assert losses.ssim(x, y, data_range).item() == near(want)


def test_ssim_agrees_with_scikit_image_on_a_real_pair(data):
    from pyfuse.io import luma, read_infrared, read_visible

    ir, vi = read_infrared(data / "test/m3fd/ir/00349.png"), read_visible(data / "test/m3fd/vi/00349.png")
    got = losses.ssim(torch.from_numpy(ir)[None, None], torch.from_numpy(luma(vi))[None, None])
    assert got.item() == pytest.approx(skimage_ssim(ir.astype(float), luma(vi).astype(float)), abs=1e-4)


def test_ms_ssim_and_its_gradients_agree_with_pytorch_msssim():
    x = torch.rand(2, 2, 176, 192).requires_grad_()
    y = x.detach().lerp(torch.rand_like(x), 0.4).requires_grad_()
    got, want = losses.ms_ssim(x, y), pytorch_msssim.ms_ssim(x.double(), y.double(), data_range=1.0)
    assert got.item() == near(want.item())
    for a, b in zip(torch.autograd.grad(got, (x, y)), torch.autograd.grad(want, (x, y)), strict=True):
        assert (a - b).abs().max() < 1e-4 * b.abs().max()


def test_ms_ssim_of_opposed_images_is_zero_with_a_finite_gradient():
    x = torch.rand(1, 1, 161, 163, requires_grad=True)
    value = losses.ms_ssim(x, 1 - x)
    assert value == 0
    assert torch.autograd.grad(value, x)[0].isfinite().all()


def test_one_tensor_can_stand_on_both_sides():
    x = torch.rand(1, 1, 16, 16, requires_grad=True)
    for create_graph in (False, True):
        (grad,) = torch.autograd.grad(losses.ssim(x, x), x, create_graph=create_graph)
        assert grad.abs().max() < 1e-6


def test_half_precision_images_are_scored_in_float32(triple):
    halves = triple[0].bfloat16()
    for name in ("ssim", "detail", "intensity", "content", "traditional"):
        loss = getattr(losses, f"{name}_loss")
        with torch.autocast("cpu", torch.bfloat16):
            got = loss(*halves)
        assert got.item() == near(loss(*halves.float()).item())


def test_modules_pass_their_options_on(triple):
    tensors, _ = triple
    assert losses.DetailLoss(signed=True)(*tensors) == losses.detail_loss(*tensors, signed=True)
    with pytest.raises(TypeError, match="sined"):
        losses.DetailLoss(sined=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: losses.ssim(x[..., :10], x[..., :10]), "at least 11"),
        (lambda x: losses.ms_ssim(x, x), "at least 161"),
        (lambda x: losses.ssim(x, x, data_range=0), "must be positive"),
        (lambda x: losses.ssim(x.byte(), x.byte()), "floats"),
        (lambda x: losses.detail_loss(x, x, x[..., 1:]), "vi must have shape"),
        (lambda x: losses.triplet_loss([(x, x, x)]), "at least two"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.rand(1, 1, 20, 20))
