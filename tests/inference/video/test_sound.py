import av
import numpy as np
import pytest

from pyfuse.cli import main
from pyfuse.inference import fuse_video
from tests.inference.video.clips import BEEP, INFRARED, decoded, flat, write_clip


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def clip(name, frames=20, sounds=()):
    return write_clip(name, flat([50] * frames), rate=10, sounds=sounds)


def packets(path):
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


def heard(path, track=0):
    """The track's codec, and the seconds after the first picture at which its tone begins and ends."""
    with av.open(path) as container:
        stream = container.streams.audio[track]
        loud = []
        for frame in container.decode(stream):
            samples = frame.to_ndarray()[0]
            full_scale = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
            loud += list(frame.time + np.flatnonzero(samples > full_scale / 4) / frame.sample_rate)
        start = decoded(path)[0].time
        return stream.codec_context.codec.canonical_name, loud[0] - start, loud[-1] - start


@pytest.mark.parametrize("output", ["out.mp4", "out.m4v", "out.MOV", "out.mkv"])
def test_sound_is_copied_bit_for_bit(output):
    fuse_video(clip("ir.mp4"), clip("vi.mp4", sounds=["aac"]), output, INFRARED)
    assert packets(output) == packets("vi.mp4")
    assert heard(output)[1] == pytest.approx(BEEP, abs=0.005)


@pytest.mark.parametrize(
    ("source", "sound", "output", "codec"),
    [
        ("vi.mp4", "aac", "out.mp4", "aac"),
        ("vi.ts", "aac", "out.mkv", "aac"),
        ("vi.mkv", "libopus", "out.webm", "opus"),
        ("vi.mov", "pcm_s16le", "out.mov", "pcm_s16le"),
        ("vi.mp4", "aac", "out.webm", "opus"),
        ("vi.avi", "pcm_s16le", "out.mp4", "aac"),
        ("vi.mkv", "flac", "out.mov", "aac"),
    ],
)
def test_sound_stays_in_step_with_a_video_that_is_cut_at_both_ends(source, sound, output, codec):
    fuse_video(clip("ir.mp4", 10), clip(source, sounds=[sound]), output, INFRARED, ir_offset=0.5)
    found, begins, ends = heard(output)
    assert found == codec
    assert begins == pytest.approx(BEEP - 0.5, abs=0.01)
    assert ends == pytest.approx(1, abs=0.1)


def test_every_track_is_kept():
    fuse_video(clip("ir.mp4"), clip("vi.mkv", sounds=["ac3", "flac"]), "out.mp4", INFRARED)
    assert [heard("out.mp4", track)[0] for track in (0, 1)] == ["ac3", "aac"]


@pytest.mark.parametrize(("sounds", "flags"), [(["aac"], ["--mute"]), ([], [])])
def test_no_sound_comes_from_a_muted_video_or_from_the_infrared(sounds, flags):
    with pytest.raises(SystemExit, match="0"):
        main(["fuse", clip("ir.mp4", 2, ["aac"]), clip("vi.mp4", 2, sounds), "-o", "out.mp4", *flags])
    with av.open("out.mp4") as container:
        assert not container.streams.audio
