"""What a video's file states: its colours, fields, clock, alpha and tags."""

import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from pyfuse.errors import InputError
from pyfuse.inference import fuse_video
from pyfuse.io.metadata import LEFT_OUT
from tests.inference.video.clips import INFRARED, VISIBLE, decoded, flat, levels_of, pictures, write_clip

STEPS = list(range(10, 250, 20))
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
COLOURS = np.array([(200, 40, 30), (20, 180, 60), (128, 128, 128), (0, 0, 0)])
# By ITU-R BT.2087.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip("ir.mp4", flat(STEPS))


def write_frames(path, frames, codec="ffv1", options=None, tags=None, **stated):
    with av.open(path, "w") as container:
        container.metadata.update(tags or {})
        stream = container.add_stream(codec, 30, options)
        first = frames[0]
        for name, value in {"width": first.width, "height": first.height, "pix_fmt": first.format.name}.items():
            setattr(stream.codec_context, name, value)
        for name, value in stated.items():
            for target in (stream.codec_context, *(frame for frame in frames if hasattr(frame, name))):
                setattr(target, name, value)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def yuv_frame(rgb, pix_fmt, matrix, full=False):
    """A frame of one 0-1 colour, by the standards' formulas and not by FFmpeg."""
    frame, (red, blue) = av.VideoFrame(48, 32, pix_fmt), LUMA_WEIGHTS[matrix]
    bits, y = frame.format.components[0].bits, np.dot(rgb, [red, 1 - red - blue, blue])
    signal = np.array([y, (rgb[2] - y) / (2 - 2 * blue), (rgb[0] - y) / (2 - 2 * red)])
    limited = (signal * [219, 224, 224] + [16, 128, 128]) * 2 ** (bits - 8)
    codes = signal * (2**bits - 1) + np.array([0, 1, 1]) * 2 ** (bits - 1) if full else limited
    for plane, code in zip(frame.planes, codes, strict=True):
        np.frombuffer(plane, "u1" if bits == 8 else "<u2")[:] = round(code)
    return frame


def centres(path):
    frames = decoded(path)
    if "16" in frames[0].format.name:
        return np.array([frame.to_ndarray()[16, 24] / 257 for frame in frames])
    return pictures(path)[:, 16, 24]


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le", "yuv422p10le", "yuv420p12le", "yuv444p16le"])
@pytest.mark.parametrize(("matrix", "full"), [(1, False), (6, True), (9, False)])
def test_known_colours_come_out_at_any_depth(pix_fmt, matrix, full):
    frames = [yuv_frame(colour / 255, pix_fmt, matrix, full) for colour in COLOURS]
    write_frames("vi.mkv", frames, colorspace=matrix, color_range=1 + full)
    for options, expected in [
        ({}, COLOURS),
        ({"depth": 16}, COLOURS),
        ({"style": "grey"}, COLOURS @ [[0.299], [0.587], [0.114]]),
    ]:
        fuse_video("ir.mp4", "vi.mkv", "out.mkv", VISIBLE, **options)
        assert abs(centres("out.mkv") - expected).max() <= (1.5 if "depth" in options else 4)


def pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(nits):
    scene = nits / 1000 * max(nits @ [0.2627, 0.678, 0.0593] / 1000, 1e-9) ** (-0.2 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883 * np.log(abs(12 * scene - 0.28467)) + 0.55991)


@pytest.mark.parametrize("options", [{}, {"depth": 16}, {"style": "thermal"}])
@pytest.mark.parametrize(
    ("primaries", "transfer", "encode"),
    [
        (9, 16, lambda light: pq(203 * TO_BT2020 @ light)),
        (9, 18, lambda light: hlg(203 * TO_BT2020 @ light)),
        (9, 14, lambda light: (TO_BT2020 @ light) ** (1 / 2.4)),
        (12, 1, lambda light: (TO_P3 @ light) ** (1 / 2.4)),
        (1, 8, lambda light: light),
    ],
    ids=["PQ", "HLG", "BT.2020", "P3", "linear"],
)
def test_hdr_and_wide_colours_look_like_their_ordinary_copy(primaries, transfer, encode, options):
    frames = [yuv_frame(encode((colour / 255) ** 2.4), "yuv420p12le", 9) for colour in COLOURS]
    write_frames("vi.mkv", frames, colorspace=9, color_range=1, color_primaries=primaries, color_trc=transfer)
    fuse_video("ir.mp4", "vi.mkv", "out.mkv", VISIBLE, **options)
    fuse_video(
        "ir.mp4",
        write_clip("plain.mkv", flat(COLOURS), codec="ffv1", pix_fmt="bgr0", levels=2),
        "like.mkv",
        VISIBLE,
        **options,
    )
    assert abs(centres("out.mkv") - centres("like.mkv")).max() <= 6
    assert (decoded("out.mkv")[0].color_primaries, decoded("out.mkv")[0].color_trc) == (1, 1)


def test_highlights_roll_off_and_do_not_clip():
    frames = [yuv_frame(pq(np.full(3, nits)), "yuv420p10le", 9) for nits in (203, 400, 1000)]
    write_frames("vi.mkv", frames, colorspace=9, color_range=1, color_primaries=9, color_trc=16)
    fuse_video("ir.mp4", "vi.mkv", "out.mkv", VISIBLE, depth=16, style="grey")
    assert centres("out.mkv") == pytest.approx([238, 249, 253], abs=1)


@pytest.mark.parametrize(("order", "first"), [(2, 0), (3, 1)], ids=["top first", "bottom first"])
@pytest.mark.parametrize("side", ["ir", "vi"])
def test_interlaced_frames_show_their_first_field_without_combs(side, order, first):
    fields = np.full((12, 64, 128), 40, np.uint8)
    for moment, field in enumerate(fields):
        field[:, 8 * moment : 8 * moment + 24] = 200
    woven = fields[1::2].copy()
    woven[:, first::2] = fields[::2, first::2]
    frames = [av.VideoFrame.from_ndarray(pixels, "gray") for pixels in woven]
    fields_clip = write_frames("a.mkv", frames, "rawvideo", field_order=order, color_range=2)
    whole = write_clip("b.mp4", list(fields[::2]))
    sources, model = ((fields_clip, whole), INFRARED) if side == "ir" else ((whole, fields_clip), VISIBLE)
    assert fuse_video(*sources, "out.mp4", model) == (6, [], [])
    shown = pictures("out.mp4")[..., 0]
    assert abs(np.diff(shown, axis=1)).mean() < 1
    assert abs(shown - fields[::2]).mean() < 3  # the other field gives 20


@pytest.mark.parametrize("sounds", [(), ("aac",)])
@pytest.mark.parametrize("b_frames", [0, 3])
@pytest.mark.parametrize(
    ("name", "muxer"),
    [
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mov", {"use_editlist": "0"}),
        *((f"a.{suffix}", None) for suffix in ("flv", "nut", "asf", "avi", "ts")),
    ],
)
def test_a_codecs_delay_is_no_later_start(name, muxer, b_frames, sounds):
    reordered = {"x264-params": f"qp=4:bframes={b_frames}:b-adapt=0:scenecut=0"}
    write_clip(name, flat(STEPS), options=reordered, muxer=muxer, sounds=sounds)
    other = write_clip("b.ts" if name == "a.ts" else "b.mp4", flat(STEPS))
    for sources in ((name, other), (other, name)):
        assert fuse_video(*sources, "out.mp4", INFRARED, overwrite=True) == (12, [], [])
        assert levels_of("out.mp4") == pytest.approx(STEPS, abs=2.5)


def test_a_later_start_stays_later_with_b_frames():
    write_clip("late.mp4", flat(STEPS), [(n + 5) / 30 for n in range(12)], options={"x264-params": "qp=4:bframes=3"})
    fuse_video("late.mp4", write_clip("vi.mp4", flat(STEPS)), "out.mp4", INFRARED)
    assert levels_of("out.mp4") == pytest.approx(STEPS[:7], abs=2.5)


@pytest.mark.parametrize("squeezed", ["ir", "vi"])
def test_shapes_are_compared_as_they_are_shown(squeezed):
    narrow = write_clip("a.mp4", flat([200], (32, 24)), options={"x264-params": "qp=0:sar=2/1"})
    sources = narrow, write_clip("b.mp4", flat([200]))
    fuse_video(*sources[:: 1 if squeezed == "ir" else -1], "out.webm", INFRARED)
    with av.open("out.webm") as container:
        assert container.streams.video[0].display_aspect_ratio == Fraction(3, 2)
    assert abs(pictures("out.webm") - 200).max() < 4


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [("a.mkv", "ffv1", "bgra"), ("a.mov", "prores_ks", "yuva444p10le"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_transparent_infrared_shows_the_visible_video_and_transparent_visible_is_black(name, codec, pix_fmt):
    pixels = np.full((32, 48, 4), 255, np.uint8)
    pixels[:8, :, :3] = 0
    pixels[:, :16, 3] = 0
    frame = av.VideoFrame.from_ndarray(pixels, "rgba").reformat(format=pix_fmt)
    write_frames(name, [frame], codec, {"lossless": "1"} if "vp9" in codec else None)
    for sources, expected in (((name, write_clip("b.mp4", flat([50]))), [50, 255]), (("b.mp4", name), [0, 50])):
        fuse_video(*sources, "out.mp4", INFRARED, overwrite=True)
        assert pictures("out.mp4")[0, 16, [4, 40], 1] == pytest.approx(expected, abs=4)


@pytest.mark.parametrize("output", ["out.mp4", "out.mov", "out.mkv"])
def test_place_serial_and_owner_carry_over_only_when_asked(output):
    private = {"location": "+48.8577+002.2950/", "artist": "Ada", "serial_number": "SN-4711"}
    write_frames(
        "vi.mkv", [yuv_frame(np.zeros(3), "yuv420p", 1)], tags=private | {"creation_time": "2024-05-06T07:08:09Z"}
    )

    def tags_after(**options):
        notes = fuse_video("ir.mp4", "vi.mkv", output, VISIBLE, **options).notes
        with av.open(output) as container:
            return notes, {key.lower(): text for key, text in container.metadata.items()}

    notes, tags = tags_after()
    assert notes == [LEFT_OUT] and tags["creation_time"].startswith("2024-05-06T07:08:09")
    assert not any(text.encode() in Path(output).read_bytes() for text in private.values())
    notes, tags = tags_after(keep_metadata=True)
    assert not notes and private.items() <= tags.items()
    notes, tags = tags_after(strip_metadata=True)
    assert not notes and tags.keys().isdisjoint([*private, "creation_time"])


def test_refusals_are_true():
    Path("flight.seq").write_bytes(b"FFF\0ResearchIR".ljust(4096, b"\0"))
    os.mkfifo("pipe.mp4")
    for name, cause in {
        "flight.seq": "FLIR SEQ",
        "pipe.mp4": "is a pipe",
        "rtsp://camera.invalid/a.mp4": "is a URL",
    }.items():
        for sources in ((name, "ir.mp4"), ("ir.mp4", name), (name, None)):
            with pytest.raises(InputError, match=cause):
                fuse_video(*sources, "out.mp4", INFRARED)
    with pytest.raises(InputError, match="give the infrared first"):
        fuse_video(write_clip("vi.mp4", flat(STEPS)), "ir.mp4", "out.mp4", INFRARED)
