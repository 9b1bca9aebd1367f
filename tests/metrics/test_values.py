"""Every metric against closed forms, a second implementation in NumPy, and the tool boxes' own values."""

import json
from functools import cache
from math import log, log10, sqrt

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from benchmarks import numpy_metrics
from pyfuse import use_backend
from pyfuse.metrics import CONVENTIONS, evaluate
from tests.ops.fixtures import INSTRUCTION_SETS

GOLDEN_CASES = ["average", "mgff", "gff", "saturated", "dark", "smallest"]
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_real_processors = pytest.mark.parametrize("target", [*INSTRUCTION_SETS, CUDA], indirect=True)


@pytest.fixture(autouse=True)
def no_pretend_gpu(request):
    if request.config.getoption("--pretend-gpu"):
        pytest.skip("too slow on the interpreter, where test_each_cuda_kernel_agrees_with_numpy runs each kernel")


def assert_scores(got, want):
    assert set(got) == set(want)
    assert {name: float(value) for name, value in got.items()} == pytest.approx(want, rel=1e-6, abs=1e-6, nan_ok=True)


def scores_on(device, images, convention, metrics=None):
    return evaluate(*(torch.from_numpy(x).to(device) for x in images), convention, metrics)


def test_stripes_score_as_worked_out_by_hand(backend):
    """Infrared has rows of 0 and 60 in turn, visible has columns of 0 and 80, and the fusion is their sum."""
    ir, vi = (np.mgrid[:4, :4] % 2 * [[[60]], [[80]]]).astype(np.uint8)
    mse, rmse_late = (80**2 / 2 + 60**2 / 2) / 2, (sqrt(8) * 80 + sqrt(8) * 60) / 32
    central = (4 * sqrt(80**2 + 60**2) + 4 * 80 + 4 * 60) / sqrt(2)  # 0 inside, and one-sided at the border
    sobel = (4 * 4 * sqrt(80**2 + 60**2) + 4 * 4 * 80 + 4 * 4 * 60) / 16
    shared = {"EN": 2, "CC": (0.6 + 0.8) / 2, "SCD": 2}
    want = {
        "standard": shared
        | {"SF": sqrt(12 * 100**2 / 16), "SD": 50, "AG": 100 / sqrt(2), "EI": sobel, "CE": 1, "MI": 2}
        | {"MSE": mse, "RMSE": 50, "PSNR": 10 * log10(255**2 / mse)},
        "matlab": shared
        | {"SF": 100 / 255, "SD": sqrt((10**2 + 255) / 4), "AG": central / 9, "MI": 2}
        | {"MSE": mse / 255**2, "PSNR": 10 * log10(255**4 / mse)},
        "cddfuse": shared
        | {"SF": 100, "SD": 50, "AG": central / 16, "MI": 2 * log(2), "MSE": mse, "PSNR": 10 * log10(140**2 / mse)},
        "vifb": {"EN": 2, "SF": sqrt(12 * 100**2 / 16), "SD": 50, "AG": central / 9, "EI": sobel, "CE": 1}
        | {"MI": 2 * log(2), "RMSE": rmse_late, "PSNR": 10 * log10(255**2 / rmse_late)},
    }
    for convention, scores in want.items():
        assert_scores(evaluate(ir, vi, ir + vi, convention, scores), scores)


def test_a_perfect_copy_and_a_change_of_brightness_score_as_the_formulas_say(backend):
    x = np.random.default_rng(0).integers(0, 128, (161, 162), np.uint8)
    kept_edge = 0.9994 / (1 + np.exp(-15 * 0.5)) * 0.9879 / (1 + np.exp(-22 * 0.2))
    want = dict.fromkeys(["SSIM", "MS-SSIM", "FMI_pixel", "FMI_dct", "FMI_wavelet", "Qcb"], 1)
    want |= {"VIF": 2, "Qabf": kept_edge, "Nabf": 0, "Qcv": 0}
    assert_scores(evaluate(x, x, x, metrics=want), want)
    want = {"VIF": 2, "Qcv": (100 * 2.6 * 0.0192) ** 2}
    blocks = x[:48, :64]  # whole ones, since Qcv divides a partial block by 256 too
    assert_scores(evaluate(blocks, blocks, blocks + 100, metrics=want), want)
    grey, luminance = np.full_like(x, 100), (2 * 100 * 200 + 6.5025) / (100**2 + 200**2 + 6.5025)
    want = {"SSIM": luminance, "MS-SSIM": luminance**0.1333}
    assert_scores(evaluate(grey, grey, 2 * grey, metrics=want), want)


@cache
def scene(name):
    """A triple of our own, and its scores from NumPy. Each reaches branches that the others miss."""
    random = np.random.default_rng(0)

    def texture(shape, low, high):
        smooth = gaussian_filter(random.normal(size=shape), 2)
        unit = (smooth - smooth.min()) / np.ptp(smooth)
        return (low + (high - low) * unit + random.normal(0, 2, shape)).clip(0, 255).astype(np.uint8)

    if name == "noise":  # large enough for five scales
        ir, vi = random.integers(0, 256, (2, 165, 171), np.uint8)
        fused = ir // 2 + vi // 3
    elif name == "saturated":  # flat areas, equal edge strengths, and the levels 254 and 255
        ir, vi = texture((47, 70), -300, 400), texture((47, 70), -100, 600)
        fused = np.maximum(ir, vi)
    else:  # dark enough for the matlab VIF's finest scale, with edges stronger than the sources'
        ir, vi = texture((44, 45), 0, 14), texture((44, 45), 0, 20)
        fused = ir + vi
    return (ir, vi, fused), {name: getattr(numpy_metrics, name)(ir, vi, fused) for name in CONVENTIONS}


def check_scenes(device):
    for name in ("noise", "saturated", "dark"):
        images, want = scene(name)
        for convention in CONVENTIONS:
            assert_scores(scores_on(device, images, convention), want[convention])


@on_real_processors
def test_every_metric_and_convention_agrees_with_numpy(target):
    check_scenes(target)


def test_the_scenes_give_every_metric_of_every_convention_a_finite_value():
    """Or NaN could agree with NaN."""
    for convention, names in CONVENTIONS.items():
        values = scene("noise")[1][convention]
        assert np.isfinite([values[name] for name in names]).all()


def test_the_references_agree_with_numpy():
    with use_backend("reference"):
        check_scenes("cpu")


@pytest.mark.parametrize("target", ["emulated"], indirect=True)
@pytest.mark.parametrize(
    ("convention", "metrics"),
    [
        pytest.param("standard", ["SF", "AG", "EI", "Qabf", "Nabf"], id="gradient_sums"),
        pytest.param("standard", ["VIF"], id="vif_sums-shrink"),
        pytest.param("standard", ["SSIM"], id="ssim_means"),
        pytest.param("matlab", ["SSIM"], id="mef_ssim"),
        pytest.param("standard", ["FMI_pixel"], id="fmi"),
    ],
)
def test_each_cuda_kernel_agrees_with_numpy(target, convention, metrics):
    images, want = scene("dark")
    assert_scores(scores_on(target, images, convention, metrics), {name: want[convention][name] for name in metrics})


@pytest.fixture(scope="module")
def golden(data):
    """Triples, each with the values that the three tool boxes' own code gave."""
    folder = data.parent / "metrics"
    if not folder.is_dir():
        pytest.skip("no golden values beside the test data")
    values = json.loads((folder / "golden.json").read_text())
    assert sum(len(scores) for case in GOLDEN_CASES for scores in values[case].values()) == 252
    return [
        ([np.array(Image.open(folder / "triples" / case / f"{name}.png")) for name in ("ir", "vi", "fused")], *entry)
        for case in GOLDEN_CASES
        for entry in values[case].items()
    ]


@on_real_processors
def test_golden_values_on_the_kernels(golden, target):
    for images, convention, want in golden:
        assert_scores(scores_on(target, images, convention), want)


def test_golden_values_on_the_reference_and_in_numpy(golden):
    for images, convention, want in golden:
        assert_scores(getattr(numpy_metrics, convention)(*images), want)
        with use_backend("reference"):
            assert_scores(evaluate(*images, convention), want)


@cache
def frame(data):
    """A real triple in grey, and its scores from NumPy."""
    files = (data / "test" / "roadscene" / side / "FLIR_04319.jpg" for side in ("ir", "vi"))
    ir, vi = (np.array(Image.open(file).convert("L")) for file in files)
    fused = ((ir.astype(int) + vi + 2 * np.maximum(ir, vi)) // 4).astype(np.uint8)
    return (ir, vi, fused), {name: getattr(numpy_metrics, name)(ir, vi, fused) for name in CONVENTIONS}


@on_real_processors
def test_a_full_frame_agrees_with_numpy(data, target):
    images, want = frame(data)
    for convention in CONVENTIONS:
        assert_scores(scores_on(target, images, convention), want[convention])


def test_colour_follows_each_conventions_rule():
    ir, vi, fused = np.random.default_rng(0).integers(0, 256, (3, 50, 700, 3), np.uint8)  # two bands of rows
    ir = ir[..., 0]
    rules = {
        "matlab": lambda x: np.floor(x @ [0.298936021293775, 0.587043074451121, 0.114020904255103] + 0.5),
        "cddfuse": lambda x: np.round(sum(np.float32(w) * x[..., c] for c, w in enumerate((0.299, 0.587, 0.114)))),
    }
    for convention, grey in (*rules.items(), ("standard", rules["matlab"])):
        want = evaluate(ir, grey(vi).astype(np.uint8), grey(fused).astype(np.uint8), convention)
        assert_scores(evaluate(ir, vi, fused, convention), want)
    channels = [evaluate(ir, vi[..., c], fused[..., c], "vifb") for c in range(3)]
    want = {name: np.mean([scores[name] for scores in channels]) for name in channels[0]}
    side_by_side = np.hstack([fused[..., c] for c in range(3)])
    want["SF"] = evaluate(side_by_side, side_by_side, side_by_side, "vifb", ["SF"])["SF"]
    assert_scores(evaluate(ir, vi, fused, "vifb"), want)
