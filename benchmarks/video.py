"""Frames a second from H.264 to H.264 at 640x480, and the flicker that a hot object causes far from it.

python -m benchmarks.video [--model NAME] [--frames 300] [--pair IR VI]
"""

import argparse
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from pyfuse.demo import night_scene
from pyfuse.inference import Fuser, fuse_stream, fuse_video
from pyfuse.io import OutputGuard
from pyfuse.io.video_write import VideoHeader, write_video

SIZE, RATE = (640, 480), Fraction(30)
OBJECT = np.s_[180:300, 20:140]
DISTANT = np.s_[..., 320:]


def write_pan(path: Path, picture: np.ndarray, frames: int) -> Path:
    """With a sensor's noise, which is most of a codec's work."""
    random = np.random.default_rng(0)
    noise = random.integers(-3, 4, (8, *picture.shape), np.int16)
    with write_video(path, OutputGuard(), VideoHeader(RATE, 1 / RATE)) as write:
        for index in range(frames):
            pixels = np.roll(picture, 3 * index, 1) + noise[index % len(noise)]
            write(pixels.clip(0, 255).astype(np.uint8), index / RATE, 1 / RATE)
    return path


def speed(model: str, ir: np.ndarray, vi: np.ndarray, frames: int) -> tuple[float, float]:
    """Frames a second, and milliseconds of CPU time a frame, from opening the files to closing the result."""
    Fuser(model)  # loads a shipped model before the clock starts
    with tempfile.TemporaryDirectory() as folder:
        clips = write_pan(Path(folder, "ir.mp4"), ir, frames), write_pan(Path(folder, "vi.mp4"), vi, frames)
        start, cpu_start = time.perf_counter(), time.process_time()
        fuse_video(*clips, Path(folder, "fused.mp4"), model)
        return frames / (time.perf_counter() - start), 1000 * (time.process_time() - cpu_start) / frames


def flicker(model: str, ir: np.ndarray, vi: np.ndarray, heat: int, frames: int = 20) -> tuple[float, float]:
    """The most that a distant pixel moves in a frame, in levels of 255: in a stream, and with each frame alone."""
    hot = ir.copy()
    hot[OBJECT] = heat

    def levels(*infrared: np.ndarray) -> np.ndarray:
        fused = fuse_stream(((frame, vi) for frame in infrared), model, style="grey", depth=16)
        return np.array([frame[DISTANT] for frame in fused]) / 257

    return abs(np.diff(levels(ir, *[hot] * frames, ir), axis=0)).max(), abs(levels(hot) - levels(ir)).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="bcmfifuse-lite", help="a shipped model or a checkpoint")
    parser.add_argument("--frames", type=int, default=300)
    parser.add_argument("--pair", nargs=2, metavar=("IR", "VI"), help="8-bit pictures; by default, the demo's street")
    arguments = parser.parse_args()
    scene = night_scene()
    pair = map(Image.open, arguments.pair) if arguments.pair else map(Image.fromarray, (scene.ir, scene.vi))
    ir, vi = (np.array(image.convert(mode).resize(SIZE)) for image, mode in zip(pair, ("L", "RGB"), strict=True))

    rate, cpu_ms = speed(arguments.model, ir, vi, arguments.frames)
    print(f"{rate:.1f} frames a second; {cpu_ms:.1f} ms of CPU time a frame")
    worst = 0.0
    for name, infrared, heat in (("8-bit", ir, 255), ("raw", 8000 + 4 * ir.astype(np.uint16), 30_000)):
        steady, alone = flicker(arguments.model, infrared, vi, heat)
        print(f"flicker with {name} infrared: {steady:.2f} levels a frame, against {alone:.2f} with each frame alone")
        worst = max(worst, steady)
    sys.exit(int(worst >= 1))


if __name__ == "__main__":
    main()
