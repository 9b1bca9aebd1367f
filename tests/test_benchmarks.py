"""The benchmarks use undocumented functions, which change freely. These tests run them, and judge no time."""

import numpy as np
import pytest


def test_the_video_benchmark_writes_the_clip_that_it_fuses(tmp_path):
    av = pytest.importorskip("av")
    from benchmarks.video import night_scene, write_pan

    with av.open(write_pan(tmp_path / "pan.mp4", night_scene().ir[:48, :64], 3)) as clip:
        assert [(frame.width, frame.height) for frame in clip.decode()] == [(64, 48)] * 3


def test_the_scene_scores_of_the_pixel_mean_are_a_half():
    from benchmarks import scenes

    random = np.random.default_rng(0)
    rich, blank = np.kron(random.uniform(60, 160, (12, 12)), np.ones((8, 8))), np.full((96, 96), 30.0)
    assert scenes.hidden(rich, blank, (rich + blank) / 2) == pytest.approx(0.5)
    assert scenes.texture(blank, rich, (rich + blank) / 2) == pytest.approx(0.5)
    assert scenes.daylight(blank, rich, rich - 7) == pytest.approx(7)
    noise = scenes.noise(lambda ir, vi: (ir + vi) / 2, rich, blank, (rich + blank) / 2)
    assert dict(noise) == pytest.approx({"grain": 0.5, "stripes": 0.5})
