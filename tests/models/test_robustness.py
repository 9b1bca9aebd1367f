"""What a quick training gets wrong, in grey levels, on drawn scenes and on real ones."""

import pytest
import torch
import torch.nn.functional as F

import pyfuse
from pyfuse.demo import night_scene
from pyfuse.io import find_pairs, luma, read_infrared, read_visible

ROWS, COLUMNS = torch.meshgrid(torch.arange(240.0) - 120, torch.arange(320.0) - 160, indexing="ij")
FROM_BODY = torch.hypot(ROWS / 36, COLUMNS / 12)
BODY, AROUND_BODY = FROM_BODY < 1, (FROM_BODY > 1.3) & (FROM_BODY < 2)


@pytest.fixture(scope="module", params=["bcmfifuse", "bcmfifuse-lite"])
def fuse(request):
    model = pyfuse.load_model(request.param)
    return torch.no_grad()(lambda ir, vi: 255 * model(ir[None, None] / 255, vi[None, None] / 255)[0, 0])


@pytest.fixture(scope="module", params=["drawn", "llvip", "m3fd", "msrs", "roadscene", "tno"])
def original(request):
    if request.param == "drawn":
        scene = night_scene()
        ir, vi = read_infrared(scene.ir), read_visible(scene.vi)
    else:
        pair = find_pairs(request.getfixturevalue("data") / "test" / request.param).pairs[0]
        ir, vi = read_infrared(pair.ir), read_visible(pair.vi)
    return [255 * torch.from_numpy(x if x.ndim == 2 else luma(x)) for x in (ir, vi)]


@pytest.fixture
def pair(original):
    return [resized(x, 240, 320) for x in original]


def resized(image, *size):
    return F.interpolate(image[None, None], size, mode="bilinear", antialias=True)[0, 0]


def local_contrast(image):
    return image.unfold(0, 8, 8).unfold(1, 8, 8).std((2, 3)).mean()


@pytest.mark.parametrize(
    "hide",
    [lambda vi: 0.05 * vi + 180, lambda vi: (vi + 500 / (1 + (ROWS**2 + COLUMNS**2) / 80**2)).clamp(max=255)],
    ids=["smoke", "glare"],
)
def test_a_hidden_warm_target_keeps_half_its_contrast(fuse, pair, hide):
    ir = pair[0] / 2
    fused = fuse(ir.masked_fill(BODY, ir[AROUND_BODY].mean() + 90), hide(pair[1]))
    assert fused[BODY].mean() - fused[AROUND_BODY].mean() > 45


@pytest.mark.parametrize("ir", [0, 77, 255])
@pytest.mark.parametrize("vi", [0, 128, 255])
def test_flat_inputs_give_a_uniform_picture(fuse, ir, vi):
    fused = fuse(torch.full((61, 83), float(ir)), torch.full((61, 83), float(vi)))
    assert fused.max() - fused.min() <= 1


def test_equal_inputs_come_back(fuse, pair):
    for image in pair:
        assert (fuse(image, image) - image).abs().mean() <= 3


@pytest.mark.parametrize("source", [0, 1])
def test_a_stuck_pixel_leaves_distant_ones_alone(fuse, pair, source):
    dim = [image / 3 for image in pair]
    before = fuse(*dim)
    dim[source][8, 8] = 255
    assert (fuse(*dim) - before)[:, 160:].abs().max() <= 3


def test_brightness_does_not_follow_size(fuse, original, request):
    sizes = [(60, 80), (480, 640)]
    if request.node.callspec.params["original"] == "drawn":  # which takes seconds, so one scene must do
        sizes.append((2160, 3840))
    means = [fuse(*(resized(image, *size) for image in original)).mean() for size in sizes]
    assert max(means) - min(means) < 5


def test_a_picture_and_its_negative_do_not_cancel(fuse, pair):
    for image in pair:
        assert local_contrast(fuse(image, 255 - image)) >= local_contrast(image) / 2
        assert local_contrast(fuse(255 - image, image)) >= local_contrast(image) / 2
