import sys
import threading
import time
import tracemalloc

import av
import numpy as np
import pytest
import torch
from PIL import Image

from pyfuse.alignment import Alignment
from pyfuse.errors import InputError, PyfuseError
from pyfuse.inference import fuse_stream, fuse_video
from pyfuse.models import BCMFIFuse, load_model
from tests.inference.video.clips import (
    INFRARED,
    VISIBLE,
    Mix,
    decoded,
    flat,
    landscape,
    levels_of,
    pictures,
    write_clip,
)

STEPS = list(range(10, 250, 20))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clips():
    return write_clip("ir.mp4", flat(STEPS)), write_clip("vi.mp4", flat(STEPS[::-1]))


def near(levels):
    return pytest.approx(levels, abs=2.5)


def save_frames(folder, frames):
    folder.mkdir()
    for name, pixels in frames.items():
        Image.fromarray(pixels).save(folder / name)
    return folder


@pytest.mark.parametrize("suffix", [".mp4", ".MOV", ".mkv", ".webm"])
def test_each_frame_is_fused_with_its_partner(clips, suffix):
    told = []
    summary = fuse_video(*clips, f"out{suffix}", Mix(0.75), progress=lambda *counts: told.append(counts))
    assert summary == (12, [], [])
    assert told == [(done, 12) for done in range(1, 13)]
    assert levels_of(f"out{suffix}") == near([0.75 * a + 0.25 * b for a, b in zip(STEPS, STEPS[::-1], strict=True)])
    with av.open(f"out{suffix}") as container:
        assert container.duration == pytest.approx(400_000, abs=1000)


def test_a_file_looks_like_the_live_stream_of_its_frames():
    ir, vi = ([(landscape(seed)[:, x : x + 96] * 255).astype(np.uint8) for x in range(4)] for seed in (1, 2))
    model = load_model("bcmfifuse")
    fuse_video(write_clip("ir.mp4", ir), write_clip("vi.mp4", vi), "out.mp4", model)
    assert abs(pictures("out.mp4")[..., 1] - list(fuse_stream(zip(ir, vi, strict=True), model))).mean() < 2.5


@pytest.mark.parametrize(
    ("ir_times", "vi_times", "shown", "problems"),
    [
        ([0, 0.1, 0.2], [0, 1 / 30, 2 / 30, 0.1, 4 / 30, 5 / 30, 0.2], [0, 0, 1, 1, 1, 2, 2], 0),
        ([n / 30 for n in range(10)], [0, 0.1, 0.2, 0.3], [0, 3, 6, 9], 0),
        ([n / 10 for n in range(8)], [0, 0.08, 0.13, 0.52, 0.69], [0, 1, 1, 5, 7], 0),
        ([0.2, 0.3, 0.4], [n / 10 for n in range(8)], [0, 1, 2], 2),
        ([n / 10 for n in range(8)], [0.5, 0.6], [5, 6], 0),
    ],
    ids=["slower", "faster", "variable", "shorter", "longer"],
)
def test_frames_are_matched_by_time(ir_times, vi_times, shown, problems):
    ir = write_clip("ir.mkv", flat(STEPS[: len(ir_times)]), ir_times)
    summary = fuse_video(ir, write_clip("vi.mkv", flat([0] * len(vi_times)), vi_times), "out.mp4", INFRARED)
    assert levels_of("out.mp4") == near([STEPS[index] for index in shown])
    assert len(summary.problems) == problems
    kept = [time - vi_times[0] for time in vi_times[: len(shown)]]
    assert [frame.time for frame in decoded("out.mp4")] == pytest.approx(kept, abs=0.002)


@pytest.mark.parametrize(
    ("shared", "before", "after", "little"),
    [(3, 0, 1, True), (3, 0, 2, False), (8, 1, 1, True), (8, 1, 2, False), (40, 0, 4, True), (40, 0, 5, False)],
)
def test_only_a_long_overhang_is_a_problem(shared, before, after, little):
    ir, vi = (
        write_clip(name, flat([0] * n), rate=1) for name, n in (("a.mp4", shared), ("b.mp4", before + shared + after))
    )
    frames, problems, notes = fuse_video(ir, vi, "out.mp4", INFRARED, ir_offset=before)
    assert frames == shared
    assert not (problems if little else notes)
    assert len(problems + notes) == 1 + bool(before)
    assert f"b.mp4: what follows {before + shared}.00 s is left out" in (problems + notes)[-1]


@pytest.mark.parametrize(
    ("lost", "alone", "little"),
    [(range(10, 12), [], True), (range(10, 16), [11, 12, 13, 14], True), (range(1, 20), range(2, 19), False)],
    ids=["dropped frames", "gap", "long gap after the first frame"],
)
@pytest.mark.parametrize(("name", "style"), [("ir.mkv", "colour"), ("ir.mp4", "grey")])
def test_in_a_gap_of_the_infrared_the_visible_video_shows_alone(lost, alone, little, name, style):
    times = [n / 10 for n in range(30) if n not in lost]
    ir, vi = write_clip(name, flat([200] * len(times)), times), write_clip("vi.mp4", flat([50] * 30), rate=10)
    frames, problems, notes = fuse_video(ir, vi, "out.mp4", INFRARED, style=style)
    assert levels_of("out.mp4") == near([50 if n in alone else 200 for n in range(30)])
    said = [f"{name}: has no frames for {len(alone) / 10:.2f} s in all, first at {n / 10:.2f} s" for n in alone[:1]]
    assert [line.partition(", so")[0] for line in (notes if little else problems)] == said
    assert (frames, problems if little else notes) == (30, [])


def test_a_slow_camera_has_no_gaps_whatever_rate_its_file_states():
    ir, vi = write_clip("ir.mkv", flat([200] * 4), [0, 1, 2, 3]), write_clip("vi.mp4", flat([50] * 15), rate=5)
    assert fuse_video(ir, vi, "out.mp4", INFRARED) == (15, [], [])
    assert levels_of("out.mp4") == near([200] * 15)


def test_clips_that_share_no_moment_need_an_offset(clips):
    late = write_clip("late.mkv", flat(STEPS), [5 + n / 30 for n in range(12)])
    with pytest.raises(InputError, match=r"late.mkv starts at 5.00 s .* ir_offset"):
        fuse_video(late, clips[1], "out.mp4", INFRARED)
    fuse_video(late, clips[1], "out.mp4", INFRARED, ir_offset=-5)
    assert levels_of("out.mp4") == near(STEPS)


@pytest.mark.parametrize("name", ["ir.ts", "ir.avi", "ir.h264"])
def test_containers_with_odd_clocks_start_at_their_first_frame(clips, name):
    reordered = {"x264-params": "qp=4:bframes=3:b-adapt=0:scenecut=0"}
    fuse_video(write_clip(name, flat(STEPS), options=reordered), clips[1], "out.mp4", INFRARED)
    assert levels_of("out.mp4") == near(STEPS)


@pytest.mark.parametrize("size", [(32, 48), (33, 47)])
@pytest.mark.parametrize(
    "source",
    [
        {"matrix": 1, "levels": 1},
        {"matrix": 6, "levels": 2},
        {"matrix": 2, "levels": 1},
        {"matrix": 9, "levels": 1, "pix_fmt": "yuv444p10le"},
        {"matrix": 5, "levels": 2, "pix_fmt": "yuvj422p", "codec": "mjpeg"},
        {"matrix": 0, "levels": 2, "pix_fmt": "bgr0", "codec": "ffv1"},
    ],
    ids=["709", "full 601", "untagged", "10 bits", "mjpeg", "rgb"],
)
def test_colours_and_size_survive(source, size):
    colours = [(200, 40, 30), (20, 180, 60), (4, 4, 4), (250, 250, 250)]
    vi = write_clip("vi.mkv", flat(colours, size), **{"pix_fmt": "yuv444p" if size[0] % 2 else "yuv420p"} | source)
    fuse_video(write_clip("ir.mkv", flat([0] * 4, size), pix_fmt="yuv444p"), vi, "out.mp4", VISIBLE)
    assert abs(pictures("out.mp4") - flat(colours, size)).max() <= 5
    frame = decoded("out.mp4")[0]
    tags = (source["matrix"], source["levels"]) if source["matrix"] else (1, 1)
    assert (frame.colorspace, frame.color_range or 1) == tags


@pytest.mark.parametrize(
    "source", [{"levels": 2}, {"codec": "ffv1", "pix_fmt": "gray", "levels": 2}, {"codec": "ffv1", "pix_fmt": "bgr0"}]
)
def test_grey_reads_alike_however_it_is_stored(clips, source):
    grey = write_clip("grey.mkv", flat(STEPS), **{"levels": 2} | source)
    for sources, model in (((grey, clips[1]), INFRARED), ((clips[0], grey), VISIBLE)):
        fuse_video(*sources, "out.mp4", model, overwrite=True)
        assert levels_of("out.mp4") == near(STEPS)


def test_raw_counts_keep_their_precision():
    counts = (20_000 + 200 * landscape(0)).astype(np.uint16)
    ir = write_clip("ir.mkv", [counts] * 2, codec="ffv1", pix_fmt="gray16le", levels=2)
    vi = write_clip("vi.mp4", flat([9, 9], counts.shape))
    fuse_video(ir, vi, "out.mp4", INFRARED)
    assert np.corrcoef(pictures("out.mp4")[1, ..., 0].flat, counts.flat)[0, 1] > 0.995
    options = {"window": (20_000, 20_200), "black_hot": True, "style": "grey", "depth": 16}
    fuse_video(ir, vi, "out.mkv", INFRARED, **options)
    assert abs(decoded("out.mkv")[1].to_ndarray() - (20_200 - counts) / 200 * 65535).max() <= 1


def test_sixteen_bits_of_colour(clips):
    vi = write_clip("vi.mkv", flat([(200, 40, 30)]), codec="ffv1", pix_fmt="bgr0", levels=2)
    fuse_video(clips[0], vi, "out.mkv", VISIBLE, depth=16)
    assert decoded("out.mkv")[0].to_ndarray()[5, 5].tolist() == [200 * 257, 40 * 257, 30 * 257]


@pytest.mark.parametrize(("degrees", "flip"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_frames_are_turned_as_a_player_shows_them(degrees, flip):
    stored = (landscape(0, (32, 48)) * 255).astype(np.uint8)
    shown = np.rot90(stored, degrees // 90)[:, :: -1 if flip else 1]
    turned, upright = write_clip("a.mp4", [stored], display=(degrees, flip)), write_clip("b.mp4", [shown.copy()])
    for sources in ((turned, upright), (upright, turned)):
        fuse_video(*sources, "out.mp4", Mix(0.5))
        assert np.corrcoef(pictures("out.mp4")[0, ..., 0].flat, shown.flat)[0, 1] > 0.99


@pytest.mark.parametrize("style", ["colour", "grey", "thermal"])
def test_styles_and_two_resolutions(style):
    ir, vi = flat([180], (16, 24)), flat([(150, 90, 60)])
    fuse_video(write_clip("ir.mp4", ir), write_clip("vi.mp4", vi), "out.mp4", Mix(0.5), style=style)
    (still,) = fuse_stream(zip(ir, vi, strict=True), Mix(0.5), style=style)
    assert abs(pictures("out.mp4")[0] - np.atleast_3d(still)).max() <= 4


def test_other_shapes_need_an_alignment():
    ir, vi = write_clip("ir.mp4", flat([200], (64, 64))), write_clip("vi.mp4", flat([50], (64, 128)))
    with pytest.raises(InputError, match=r"ir.mp4.*64x64.*128x64"):
        fuse_video(ir, vi, "out.mp4", INFRARED)
    Alignment(np.eye(3), (64, 64), (128, 64)).save("rig.json")
    fuse_video(ir, vi, "out.mp4", INFRARED, alignment="rig.json", style="thermal")
    covered, beyond = pictures("out.mp4")[0, 30, [10, 110]].tolist()
    assert covered[0] > 200 and beyond == near([50] * 3)


def test_false_colour_is_refused(clips):
    ir = write_clip("iron.mp4", flat([(250, 120, 0)] * 2))
    with pytest.raises(InputError, match=r"iron.mp4: .*false_colour=True"):
        fuse_video(ir, clips[1], "out.mp4", INFRARED)
    assert fuse_video(ir, clips[1], "out.mp4", INFRARED, false_colour=True).frames == 2


def test_folders_go_in_natural_order_and_a_lost_frame_shifts_nothing(tmp_path):
    ir = save_frames(tmp_path / "a", {f"ir_{n}.png": frame for n, frame in enumerate(flat(STEPS))})
    vi = save_frames(tmp_path / "b", {f"vi_{n}.jpg": frame for n, frame in enumerate(flat(STEPS)) if n != 3})
    (vi / "._vi_1.jpg").touch()
    (problem,) = fuse_video(ir, vi, "out.mp4", Mix(0.5), fps=10).problems
    assert "ir_3.png" in problem
    assert levels_of("out.mp4") == near(STEPS[:3] + STEPS[4:])
    assert decoded("out.mp4")[-1].time == 1


def test_a_folder_beside_a_video_or_a_folder_of_other_names(clips, tmp_path):
    stamped = save_frames(tmp_path / "a", {f"{9 + n / 4}.png": frame for n, frame in enumerate(flat(STEPS))})
    numbered = save_frames(tmp_path / "b", {f"shot{n}.png": frame for n, frame in enumerate(flat(STEPS[::-1]))})
    for vi in (clips[1], numbered):
        fuse_video(stamped, vi, "out.mp4", Mix(0.5), overwrite=True)
        assert levels_of("out.mp4") == near([120] * 12)
    Image.new("L", (24, 16)).save(numbered / "shot5.png")
    with pytest.raises(InputError, match=r"shot5.png: is 24x16"):
        fuse_video(stamped, numbered, "new.mp4", INFRARED)


@pytest.mark.parametrize(
    ("name", "how"),
    [("cut.mp4", {}), ("cut.mp4", {"muxer": {"movflags": "faststart"}}), ("cut.mkv", {}), ("cut.avi", {})],
)
@pytest.mark.parametrize("between_frames", [False, True])
def test_a_truncated_file_is_named_and_nothing_is_lost(clips, tmp_path, name, how, between_frames):
    cut = write_clip(
        tmp_path / name, list(np.random.default_rng(0).integers(256, size=(12, 32, 48), dtype="u1")), **how
    )
    with av.open(cut) as container:
        seventh = list(container.demux(video=0))[6].pos
    cut.write_bytes(cut.read_bytes()[: seventh + (0 if between_frames else 300)])
    fuse_video(*clips, "out.mp4", INFRARED)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=f"{name}: .*cut short"):
        fuse_video(cut, clips[1], "out.mp4", VISIBLE, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.fixture
def lite():
    threads, model = torch.get_num_threads(), BCMFIFuse(shrink=4).eval()
    model.load_state_dict({k: v for k, v in load_model("bcmfifuse").state_dict().items() if "head" not in k}, False)
    yield model
    torch.set_num_threads(threads)


def test_two_frames_at_once_give_the_result_of_one_at_a_time(lite):
    ir = [(landscape(n // 3) * 200).astype(np.uint8) for n in range(6)]
    for n, frame in enumerate(ir):
        frame[:, : 10 * (n % 3)] = 255
    clip, calls, results = write_clip("clip.mp4", ir), [], []

    def hold_back_every_other_frame(*_):
        calls.append(threading.get_ident())
        time.sleep(0.05 * (len(calls) % 2))

    lite.register_forward_pre_hook(hold_back_every_other_frame)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        fuse_video(clip, clip, "out.mkv", lite, depth=16, style="grey")
        results.append([frame.to_ndarray() for frame in decoded("out.mkv")])
        assert len(set(calls[-6:])) == torch.get_num_threads() == threads
    assert np.array_equal(*results)


def test_a_frame_that_fails_does_not_hold_up_the_next(lite, clips):
    torch.set_num_threads(2)
    failures = [InputError("no good")]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    lite.register_forward_pre_hook(fail_once)
    with pytest.raises(InputError, match=r"ir.mp4 and vi.mp4: no good"):
        fuse_video(*clips, "out.mp4", lite)


def test_an_interrupt_leaves_no_file_and_no_thread(clips, tmp_path):
    def interrupt(done, _):
        if done == 7:
            raise KeyboardInterrupt

    threads = threading.active_count(), torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt):
        fuse_video(*clips, "out.mp4", INFRARED, progress=interrupt)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ir.mp4", "vi.mp4"]
    assert (threading.active_count(), torch.get_num_threads()) == threads


def test_only_results_are_replaced(clips):
    write_clip("holiday.mp4", flat([1]))
    with pytest.raises(InputError, match="overwrite=True"):
        fuse_video(*clips, "holiday.mp4", INFRARED)
    fuse_video(*clips, "holiday.mp4", INFRARED, overwrite=True)
    with pytest.raises(InputError, match="would replace the input"):
        fuse_video("holiday.mp4", clips[1], "holiday.mp4", INFRARED, overwrite=True)


def test_a_result_is_replaced_only_if_it_can_be_made_again(clips, tmp_path):
    day2 = write_clip("day2.mp4", flat([7] * 12))
    for model in (INFRARED, VISIBLE):
        fuse_video(*clips, "out.mp4", model)
    with pytest.raises(InputError, match="other sources"):
        fuse_video(day2, clips[1], "out.mp4", INFRARED)
    assert levels_of("out.mp4") == near(STEPS[::-1])
    with (tmp_path / "out.mp4").open("r+b") as file:
        file.write(b"edit")
    with pytest.raises(InputError, match="overwrite=True"):
        fuse_video(*clips, "out.mp4", INFRARED)


def test_of_two_runs_at_once_the_later_leaves_the_result_alone(clips):
    def other_run(done, _):
        if done == 3:
            fuse_video(write_clip("day2.mp4", flat([7] * 12)), clips[1], "out.mp4", Mix(1.0))

    with pytest.raises(InputError, match="other sources"):
        fuse_video(*clips, "out.mp4", INFRARED, progress=other_run)
    assert levels_of("out.mp4") == near([7] * 12)


def test_names_are_never_addresses_and_playlists_are_not_followed(clips, tmp_path):
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile ir.mp4\n")
    with pytest.raises(InputError, match=r"list.mp4: not a video"):
        fuse_video("list.mp4", clips[1], "out.mp4", INFRARED)
    with pytest.raises(InputError, match="No such file"):
        fuse_video("concat:ir.mp4", clips[1], "out.mp4", INFRARED)
    fuse_video(write_clip("concat:vi.mp4", flat(STEPS)), clips[1], "12:30 写真%d.mp4", INFRARED)
    assert levels_of("12:30 写真%d.mp4") == near(STEPS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": "out.gif"}, "must end in one of .mp4"),
        ({"depth": 16}, "16 bits must end in one of .mkv"),
        ({"max_megapixels": 0.001}, "ir.mp4: larger than the limit"),
        ({"fps": 0}, "fps must be"),
        ({"fps": 25}, "for folders"),
        ({"ir_offset": float("nan")}, "ir_offset must be"),
    ],
)
def test_bad_options(clips, arguments, message):
    with pytest.raises(InputError, match=message):
        fuse_video(*clips, model=INFRARED, **{"output": "out.mp4"} | arguments)


def test_the_extra_is_named(clips, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(PyfuseError, match=r'pip install "\.\[video\]"'):
        fuse_video(*clips, "out.mp4", INFRARED)


def test_memory_does_not_grow_with_length():
    def peak(count):
        clip = write_clip(f"{count}.mp4", flat([99] * count, (96, 128)))
        tracemalloc.start()
        try:
            fuse_video(clip, clip, f"out{count}.mp4", INFRARED)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20) + 40 * 96 * 128 > peak(160)


@pytest.mark.parametrize("output", ["out.mp4", "out.mkv"])
def test_pixels_that_are_not_square_keep_their_shape(clips, output):
    fuse_video(clips[0], write_clip("wide.mp4", flat([9]), options={"x264-params": "sar=4/3"}), output, VISIBLE)
    with av.open(output) as container:
        assert float(container.streams.video[0].display_aspect_ratio) == 2
