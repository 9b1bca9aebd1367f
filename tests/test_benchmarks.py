"""The benchmarks use undocumented functions, which change freely. These tests run them, and judge no time."""

import pytest


def test_the_video_benchmark_writes_the_clip_that_it_fuses(tmp_path):
    av = pytest.importorskip("av")
    from benchmarks.video import night_scene, write_pan

    with av.open(write_pan(tmp_path / "pan.mp4", night_scene().ir[:48, :64], 3)) as clip:
        assert [(frame.width, frame.height) for frame in clip.decode()] == [(64, 48)] * 3
