import numpy as np
import pytest
import torch

from pyfuse.inference import fuse, fuse_stream
from pyfuse.inference.temporal import Change, CutDetector, block_samples
from pyfuse.models import load_model, shipped_models
from tests.inference.video.clips import INFRARED, landscape


def street(seed, raw=True, size=(96, 128)):
    ir = 8000 + 300 * landscape(seed, size) if raw else 20 + 80 * landscape(seed, size)
    return ir.astype(np.uint16 if raw else np.uint8), (landscape(seed + 100, size) * 200).astype(np.uint8)


def with_fire(ir, columns):
    ir = ir.copy()
    flames = 30_000 + np.arange(len(ir) * columns).reshape(-1, columns) % 997  # a flat area would pass for a fill
    ir[:, :columns] = 255 if ir.dtype == np.uint8 else flames
    return ir


def levels(pairs, model):
    return np.array(list(fuse_stream(pairs, model, depth=16))) / 257


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("name", shipped_models())
def test_a_hot_object_moves_distant_pixels_by_under_a_level_a_frame(name, raw):
    ir, vi = street(0, raw, (48, 200))
    shown = levels([(ir, vi)] * 2 + [(with_fire(ir, 50), vi)] * 12 + [(ir, vi)] * 2, name)
    assert abs(np.diff(shown[..., 170:], axis=0)).max() < 1
    assert (shown[2] - shown[1])[:, :50].mean() > 10


@pytest.mark.parametrize("columns", [4, 50, 80])
def test_the_window_creeps_and_the_object_is_white_at_once(columns):
    ir, vi = street(0)
    shown = levels([(ir, vi)] + [(with_fire(ir, columns), vi)] * 40, INFRARED)
    assert (shown[1:, :, :columns] == 255).all()
    assert 0.1 < abs(np.diff(shown[..., columns:], axis=0)).max() < 0.5
    assert abs(fuse(with_fire(ir, columns), vi, INFRARED) - shown[0])[:, columns:].max() > 100


def test_the_statistics_are_held_back_and_then_follow():
    (ir, vi), model = street(0, False, (24, 64)), load_model("bcmfifuse")
    warmer = with_fire(ir, 12)
    gaps = abs(levels([(ir, vi)] + [(warmer, vi)] * 40, model) - levels([(warmer, vi)], model)).mean((1, 2))
    assert 0 < gaps[-1] < 0.9 * gaps[1]


@pytest.mark.parametrize("second", [street(1), street(1, size=(48, 64)), (street(1)[0] + 5000, street(0)[1])])
def test_a_cut_starts_afresh(second):
    *_, last = fuse_stream([street(0), street(0), second], "bcmfifuse")
    assert abs(last.astype(int) - fuse(*second)).max() <= 1


def test_a_sensors_recalibration_is_not_seen():
    ir, vi = street(0)
    shown = levels([(ir, vi), (with_fire(ir, 4), vi), (with_fire(ir, 4) + 40, vi)], INFRARED)
    assert abs(np.diff(shown[..., 4:], axis=0)).max() < 0.5


def test_a_wall_of_pure_noise_is_no_cut():
    noise = np.random.default_rng(0).integers(8000, 8020, (6, 96, 128), np.uint16)
    shown = levels([(ir, ir) for ir in (*noise[:5], with_fire(noise[5], 20))], INFRARED)
    assert abs(np.diff(shown[..., 20:].mean((1, 2)))).max() < 3


def test_a_change_of_exposure_is_no_cut():
    detect, scene = CutDetector(), landscape(0)
    changes = [detect(block_samples(picture)) for picture in (scene, scene * 0.7, landscape(1))]
    assert changes == [Change.CUT, Change.GAIN, Change.CUT]


def test_a_pan_is_no_cut():
    ir, vi = street(0, size=(96, 256))
    shown = levels([(ir[:, x : x + 128], vi[:, x : x + 128]) for x in range(0, 128, 2)], INFRARED)
    assert abs(shown[1:, :, :-2] - shown[:-1, :, 2:]).max() < 0.5


def test_a_blank_first_frame_and_missing_pixels_do_no_harm():
    ir, vi = street(0)
    celsius = ir / np.float32(100) - 60
    celsius[:20, :20] = np.nan
    for blank in (0, 21):
        *_, last = fuse_stream([(np.full_like(celsius, blank), vi), (celsius, vi)], INFRARED)
        assert np.array_equal(last, fuse(celsius, vi, INFRARED))


def test_a_frame_comes_out_before_the_next_goes_in_and_buffers_may_be_reused():
    ir, vi, asked = np.zeros((8, 8), np.uint8), np.zeros((8, 8, 3), np.uint8), []

    def camera():
        for level in (10, 20, 30):
            asked.append(level)
            ir[:] = level
            yield ir, vi

    kept = []
    for frame in fuse_stream(camera(), INFRARED):
        kept.append(frame)
        assert len(asked) == len(kept)
        assert torch.is_grad_enabled()
    assert [frame[0, 0].tolist() for frame in kept] == [[10] * 3, [20] * 3, [30] * 3]


def test_streams_that_share_a_model_keep_apart():
    first, second = ([(ir, vi), (with_fire(ir, 9), vi)] for ir, vi in (street(0), street(1)))
    in_turn = [frame for frame, _ in zip(fuse_stream(first), fuse_stream(second), strict=True)]
    assert np.array_equal(in_turn, list(fuse_stream(first)))


def test_frames_too_large_for_memory_are_smoothed_alike(monkeypatch):
    ir, vi = street(0, size=(16, 800))
    pairs = [(ir, vi), (with_fire(ir, 200), vi)]
    whole = levels(pairs, "bcmfifuse")
    monkeypatch.setenv("PYFUSE_MEMORY_MB", "1")
    assert abs(levels(pairs, "bcmfifuse") - whole).max() < 0.1


def test_a_stream_may_leave_inference_mode():
    pairs = [street(0, size=(24, 32))] * 3
    stream = fuse_stream(pairs)
    with torch.inference_mode():
        first = next(stream)
    np.testing.assert_array_equal([first, *stream], list(fuse_stream(pairs)))


def test_a_night_frame_keeps_its_lamps_under_the_streams_white():
    day = np.rint(landscape(0) * 65535).astype(np.uint16)
    night = day // 16 + 1
    night[10:14, 10:14] = 55000
    frames = fuse_stream([(np.zeros(day.shape, np.uint8), vi) for vi in (day, night)], "max", depth=16)
    np.testing.assert_array_equal(list(frames)[1], night)
