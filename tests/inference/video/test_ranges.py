"""White, the window, missing data and placements, over many frames."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from pyfuse.errors import InputError
from pyfuse.inference import Fuser, fuse, fuse_stream, fuse_video
from pyfuse.io import load_pair
from tests.inference.video.clips import INFRARED, VISIBLE, decoded, flat, landscape, levels_of, write_clip

SCENE = landscape(0, (32, 48))
GAINS = (0, 0.2, 1, 0.2)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(folder, frames):
    Path(folder).mkdir()
    for index, frame in enumerate(frames):
        np.save(f"{folder}/{index}.npy", frame)
    return folder


def fading(bits):
    return [np.rint(SCENE * gain * (2**bits - 1)).astype(np.uint16) for gain in GAINS]


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("pix_fmt", ["gray16le", "gbrp16le", "yuv444p16le", None])
def test_one_white_serves_a_whole_file(bits, pix_fmt):
    frames = fading(bits)
    vi = write_clip("vi.mkv", frames, codec="ffv1", pix_fmt=pix_fmt, levels=2) if pix_fmt else save("vi", frames)
    fuse_video(write_clip("ir.mp4", flat([9] * 4)), vi, "out.mp4", VISIBLE)
    assert levels_of("out.mp4") == pytest.approx([255 * SCENE.mean() * gain for gain in GAINS], abs=2)


@pytest.mark.parametrize(
    ("pix_fmt", "white", "gain"), [("gray10le", None, 1), ("gray10le", 255.75, 4), ("gray16le", 2**14, 4)]
)
def test_a_stated_or_given_white_is_not_guessed_again(pix_fmt, white, gain):
    vi = write_clip("vi.mkv", [fading(16)[1]], codec="ffv1", pix_fmt=pix_fmt, levels=2)
    fuse_video(write_clip("ir.mp4", flat([9])), vi, "out.mp4", VISIBLE, visible_white=white)
    assert levels_of("out.mp4") == pytest.approx([255 * SCENE.mean() * 0.2 * gain], abs=2)


def test_a_live_streams_white_never_falls():
    pairs = [(np.zeros(SCENE.shape, np.uint8), vi) for vi in fading(12)[2:]]
    fuser = Fuser(VISIBLE, temporal=True)
    for frames in (fuse_stream(pairs, VISIBLE), (fuser(load_pair(*pair)) for pair in pairs)):
        assert [frame.mean() for frame in frames] == pytest.approx(
            [255 * SCENE.mean() * gain for gain in GAINS[2:]], abs=1
        )


@pytest.mark.parametrize("fill", [9999, 3.4e38, -273.15, np.nan])
def test_fills_show_the_visible_frame_and_an_empty_frame_ends_nothing(fill):
    celsius, vi = 20 + 10 * SCENE, flat([50])[0]
    celsius[:, :16] = fill
    frames = [np.full_like(celsius, np.nan), celsius, np.full_like(celsius, fill), celsius]
    summary = fuse_video(save("ir", frames), save("vi", [vi] * 4), "out.mkv", INFRARED, depth=16)
    assert "0.npy: has no data in a frame, nor in 1 later" in summary.notes[0]
    still = fuse(celsius, vi, INFRARED)
    assert (still[:, :12] == 50).all() and np.ptp(still[:, 20:]) > 200
    for shown in (
        [frame.to_ndarray() / 257 for frame in decoded("out.mkv")],
        list(fuse_stream(((ir, vi) for ir in frames), INFRARED)),
    ):
        assert abs(np.array(shown, float) - [vi, still, vi, still]).max() <= 1
    with pytest.raises(InputError, match="every value is NaN"):
        list(fuse_stream([(frames[0], vi)], INFRARED))


@pytest.mark.parametrize("window", [(40, 60), (-10, 15)])
def test_a_window_must_meet_some_frame_but_not_every_one(window):
    cold, vi = 20 + 10 * SCENE, flat([50])[0]
    sources = save("ir", [cold, cold]), save("vi", [vi] * 2)
    with pytest.raises(InputError, match=r"the window of .* is (above|below)"):
        fuse_video(*sources, "out.mp4", INFRARED, window=window)
    assert not Path("out.mp4").exists()
    with pytest.raises(InputError, match="the window of"):
        list(fuse_stream([(cold, vi)], INFRARED, window=window))
    np.save("ir/1.npy", np.full_like(cold, np.mean(window)))
    fuse_video(*sources, "out.mp4", INFRARED, window=window)
    assert levels_of("out.mp4") == pytest.approx([0 if window[0] > 30 else 255, 127.5], abs=2)


def test_a_black_opening_does_not_decide_the_alignment():
    scene = np.asarray(
        Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 20), dtype="u1")).resize((160, 128), 0)
    )
    ir, vi = scene[4:124, 6:156], scene[:120, :150]
    *_, last = fuse_stream([(0 * ir, vi), (ir, 0 * vi), (ir, vi)], INFRARED, align=True)
    assert np.corrcoef(last[10:, 10:].flat, vi[10:, 10:].flat)[0, 1] > 0.95


def test_each_frame_lies_where_its_file_says():
    pair = load_pair(*flat([200], (8, 8)), *flat([50], (8, 32)))
    frames = [pair._replace(placement=np.array([[1, 0, x], [0, 1, 0], [0, 0, 1.0]])) for x in (0, 16, 16, 0)]
    shown = [frame[4, [4, 20]].tolist() for frame in fuse_stream(frames, INFRARED)]
    assert shown == [[200, 50], [50, 200], [50, 200], [200, 50]]


def test_rasters_of_a_folder_each_lie_at_their_own_coordinates():
    def raster(path, pixels, east):
        Path(path).parent.mkdir(exist_ok=True)
        keys = 1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633
        tags = [(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, 5e5 + east, 5e6, 0)), (34735, "H", 12, keys)]
        tifffile.imwrite(path, pixels, extratags=tags)

    for index, (east, width) in enumerate([(0, 16), (32, 16), (16, 32)]):
        raster(f"ir/{index}.tif", *flat([200], (32, width)), east)
        raster(f"vi/{index}.tif", *flat([50]), 0)
    fuse_video("ir", "vi", "out.mkv", INFRARED, depth=16)
    shown = [(frame.to_ndarray()[16, [8, 24, 40]] // 257).tolist() for frame in decoded("out.mkv")]
    assert shown == [[200, 50, 50], [50, 50, 200], [50, 200, 200]]
