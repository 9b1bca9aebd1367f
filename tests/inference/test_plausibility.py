"""A fusion in another range, or without content, is refused; one that overshoots, or is dark, is not."""

import warnings
from functools import partial
from itertools import count, repeat

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import Image
from torch import nn

from pyfuse import fuse
from pyfuse.errors import InputError
from pyfuse.evaluation import compare
from pyfuse.inference import fuse_stream, fuse_video
from pyfuse.io import find_pairs, load_pair
from pyfuse.metrics import evaluate
from pyfuse.models import ModelSpec, shipped_models

IR = np.tile(np.linspace(10, 240, 64).astype(np.uint8), (48, 1))
VI = np.tile(np.linspace(5, 200, 48).astype(np.uint8)[:, None], (1, 64))
BLACK = np.zeros_like(IR)

MISTAKES = [
    (lambda mean: 255 * mean, "runs from 7.5 to 220,"),
    (lambda mean: 2 * mean - 1, "runs from -0.941 to 0.725,"),
    (lambda mean: mean / 255, "divided by 255 twice"),
    (lambda mean: 0 * mean + 0.4, "flat, at 102 of 255"),
    (lambda mean: 0 * mean, "flat, at 0 of 255"),
    (lambda mean: mean + 1, "flat, at 255 of 255"),
]


class Mean(nn.Module):
    """The mean, written over both inputs, and then changed by `rule`."""

    def __init__(self, rule, channels=1):
        super().__init__()
        self.rule, self.fusion_spec = rule, ModelSpec(channels)

    def forward(self, ir, vi):
        mean = vi.add_(ir).div_(2)
        ir.zero_()
        return self.rule(mean)


def batch(*pictures):
    return torch.from_numpy(np.stack(pictures))[:, None]


@pytest.mark.parametrize(
    ("rule", "cause"), [*MISTAKES, (lambda mean: (mean - 0.45) / 0.225, "runs from -1.87 to 1.83,")]
)
@pytest.mark.parametrize(
    "run",
    [
        lambda rule: fuse(IR, VI, Mean(rule)),
        lambda rule: fuse(IR, np.dstack([VI] * 3), Mean(rule, channels=3)),
        lambda rule: fuse(batch(IR, IR), batch(VI, VI), Mean(rule)),
        lambda rule: list(fuse_stream([(IR, VI)], Mean(rule))),
    ],
    ids=["picture", "colour", "tensors", "stream"],
)
@pytest.mark.filterwarnings("ignore:.*frame 1 is kept")
def test_a_mistaken_model_is_refused(run, rule, cause):
    with pytest.raises(InputError, match=cause):
        run(rule)


def faulty_at(frames, mistake):
    numbers = count()
    return Mean(lambda mean: mistake(mean) if next(numbers) in frames else mean)


@pytest.mark.parametrize(("frames", "mistake"), [((0, 1), MISTAKES[3][0]), ((2, 4), MISTAKES[0][0])])
def test_a_stream_keeps_its_odd_frames(frames, mistake):
    with pytest.warns(UserWarning, match=f"frame {frames[0] + 1} is kept") as caught:
        fused = list(fuse_stream([(IR, VI)] * 6, faulty_at(frames, mistake)))
    assert len(caught) == 1
    assert [np.ptp(frame) == 0 for frame in fused] == [number in frames for number in range(6)]


@pytest.mark.filterwarnings("ignore:.*is kept")
@pytest.mark.parametrize(("mistake", "shown"), [(MISTAKES[0][0], 6), (MISTAKES[3][0], 27)])
def test_an_endless_stream_of_mistakes_is_refused_after_a_sound_opening(mistake, shown):
    fused = []
    with pytest.raises(InputError, match="the fusion"):
        fused.extend(fuse_stream(repeat((IR, VI)), faulty_at(range(3, 1000), mistake)))
    assert len(fused) == shown


@pytest.mark.filterwarnings("ignore:.*is kept")
def test_a_video_is_written_unless_most_frames_are_flat(tmp_path):
    for side, pixels in (("ir", IR), ("vi", VI)):
        (tmp_path / side).mkdir()
        for number in range(4):
            Image.fromarray(pixels).save(tmp_path / side / f"{number}.png")
    run = partial(fuse_video, tmp_path / "ir", tmp_path / "vi", tmp_path / "fused.mp4", fps=25)
    with pytest.raises(InputError, match="flat"):
        run(faulty_at((0, 1, 2), torch.zeros_like))
    assert not (tmp_path / "fused.mp4").exists()
    assert run(faulty_at((2,), torch.zeros_like)).frames == 4


def test_a_small_target_on_black_shows_the_range():
    ir = BLACK.copy()
    ir[7, 9] = 200
    with pytest.raises(InputError, match="runs from 0 to 100,"):
        fuse(ir, BLACK, Mean(lambda mean: 255 * mean))


@pytest.mark.parametrize(
    ("ir", "vi", "gain", "offset"),
    [
        (IR, VI, 1.5, -0.2),
        (IR, VI, 2.5, 0),
        (IR // 16, VI // 16, 1, -0.02),
        (IR // 60, VI // 60, 0.4, 0),
        (IR, BLACK, 0, 0),
        (BLACK, BLACK, 1, -0.1),
        (BLACK + 90, BLACK + 30, 1, 0),
        (IR, 255 - IR, 1, 0.001),
    ],
    ids=["contrast", "gain", "night", "dark", "lens cap", "black", "flat", "opposite"],
)
def test_a_sound_result_is_only_clipped(ir, vi, gain, offset):
    fused = fuse(ir, vi, Mean(lambda mean: gain * mean + offset))
    np.testing.assert_allclose(fused, (gain * (ir / 2 + vi / 2) + 255 * offset).clip(0, 255), atol=0.501)


@pytest.mark.parametrize("model", shipped_models())
def test_shipped_models_take_black_flat_and_faint_sources(model):
    for ir, vi in ((BLACK, BLACK), (BLACK + 255, BLACK + 255), (IR, BLACK), (BLACK, VI), (IR // 30, VI // 30)):
        assert fuse(ir, vi, model).shape == vi.shape


def test_real_night_pairs_tell_mistakes_from_overshoot(data):
    for pair in find_pairs(data / "train").pairs[::60]:
        loaded = load_pair(pair.ir, pair.vi)
        sources = loaded.ir.pixels[::4, ::4], loaded.vi.pixels[::4, ::4]
        assert fuse(*sources, Mean(lambda mean: 1.4 * mean - 0.1)).any()
        for rule, _ in MISTAKES:
            with pytest.raises(InputError, match="the fusion"):
                fuse(*sources, Mean(rule))


def test_eval_names_the_pictures_and_models_that_are_no_fusions(tmp_path):
    mean = IR // 2 + VI // 2
    chroma_alone = np.dstack([VI // 8, BLACK, VI // 16])  # what is left when colour is added to a black luma
    for name, fused in {"a": mean, "b": BLACK + 128, "c": np.uint8(mean > 127), "d": chroma_alone}.items():
        for folder, pixels in (("ir", IR), ("vi", VI), ("results", fused)):
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / folder / f"{name}.png")
    pairing = find_pairs(tmp_path / "ir", tmp_path / "vi")
    result = compare(pairing, [tmp_path / "results"], metrics=["MSE"])
    assert [pair.name for pair in result.pairs] == ["a"]
    assert [problem.cause.split(",")[0] for problem in result.problems] == [
        "the fusion is flat",
        "the fusion is nowhere brighter than 1 of 255",
        "the fusion is flat",
    ]
    with pytest.raises(InputError, match="runs from"):
        compare(pairing, {"mine": Mean(lambda mean: 255 * mean)}, metrics=["MSE"])


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, batch])
@pytest.mark.parametrize("convention", ["standard", "matlab"])
def test_metrics_refuse_a_second_division_and_warn_of_one_tone(wrap, convention):
    def score(fused, vi=VI):
        return float(evaluate(wrap(IR), wrap(vi), wrap(fused), convention, ["EN"])["EN"])

    with pytest.raises(InputError, match=r"fused: .* divided by 255 twice"):
        score(VI / 255 / 255)
    with pytest.warns(UserWarning, match="fused: the fusion is flat") as caught:
        assert score(BLACK + 9) == 0
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert score(BLACK, vi=BLACK) == 0
        assert score(VI // 30) > 2


def test_a_collapsed_model_can_still_train_on_a_metric():
    fused = (batch(VI) / 255 / 255).requires_grad_()
    evaluate(batch(IR), batch(VI), fused, metrics=["MSE"])["MSE"].backward()
    assert_array_equal(fused.grad < 0, True)
