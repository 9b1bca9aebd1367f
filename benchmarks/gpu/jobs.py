"""Runs and times what users run on a GPU: `fuse`, a video and the trainer. Exits with 1 if any of them fails."""

import argparse
import json
import math
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

import pyfuse
from benchmarks.race import summarise
from benchmarks.report import print_head, print_row
from benchmarks.video import write_pan
from pyfuse.demo import night_scene
from pyfuse.inference import fuse_video

PAIRS = 12


@dataclass(frozen=True)
class Trial:
    device: torch.device
    size: tuple[int, int] = (640, 480)
    rounds: int = 100
    """Of calls, frames or steps."""

    def pair(self) -> tuple[np.ndarray, np.ndarray]:
        scene = night_scene()
        ir, vi = (np.array(Image.fromarray(picture).resize(self.size)) for picture in (scene.ir, scene.vi))
        return ir, vi

    def seconds(self, call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize(self.device)
        return time.perf_counter() - start

    def ms_a_round(self, call: Callable[[int], object]) -> float:
        """From the difference between a long and a short run, after one that warms up, so set-up does not count."""
        _, short, long = (self.seconds(lambda n=n: call(n * self.rounds)) for n in (1, 1, 3))
        return round(1e3 * (long - short) / (2 * self.rounds), 3)


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise RuntimeError(complaint)


def fuse(trial: Trial, folder: Path) -> float:
    pair, device = trial.pair(), str(trial.device)
    times = [1e3 * trial.seconds(lambda: pyfuse.fuse(*pair, device=device)) for _ in range(trial.rounds)]
    error = abs(pyfuse.fuse(*pair, device=device).astype(int) - pyfuse.fuse(*pair, device="cpu")).max()
    _require(error <= 1, f"the picture is {error} levels from the CPU's")
    return summarise(times)["ms"]


def video(trial: Trial, folder: Path) -> float:
    def fused(frames: int, device: str = str(trial.device)) -> Path:
        fuse_video(*clips[frames], output := folder / "fused.mp4", device=device, overwrite=True)
        return output

    def decoded(file: Path) -> np.ndarray:
        with av.open(file) as container:
            return np.array([frame.to_ndarray(format="gray") for frame in container.decode(video=0)], int)

    sources, few = dict(zip(("ir", "vi"), trial.pair(), strict=True)), 6
    clips = {
        frames: [write_pan(folder / f"{name}{frames}.mp4", picture, frames) for name, picture in sources.items()]
        for frames in {few, trial.rounds, 3 * trial.rounds}
    }
    # The codec turns a level's difference into others, so this can only catch a wrong, stale or missing frame.
    error = abs(decoded(fused(few)) - decoded(fused(few, "cpu"))).mean((1, 2)).max()
    _require(error < 2, f"a frame is {error:.1f} levels from the CPU's on average")
    return trial.ms_a_round(fused)


def train(trial: Trial, folder: Path) -> float:
    for name, picture in zip(("ir", "vi"), trial.pair(), strict=True):
        (folder / name).mkdir()
        for index in range(PAIRS):
            Image.fromarray(np.roll(picture, 7 * index, 1)).save(folder / name / f"{index}.png", compress_level=1)

    def run(steps: int) -> None:
        output, settings = Path(tempfile.mkdtemp(dir=folder)), {"validation_pairs": 2, "tensorboard": False}
        pyfuse.train(
            folder / "ir", folder / "vi", output=output, report=None, steps=steps, device=str(trial.device), **settings
        )
        weights = pyfuse.load_model(output / "last.safetensors").parameters()
        _require(math.isfinite(sum(float(x.detach().sum()) for x in weights)), "the trained weights are not finite")

    return trial.ms_a_round(run)


JOBS = {"fuse, a picture": fuse, "fuse_video, a frame": video, "train, a default step": train}


@contextmanager
def _on_a_gpu(rehearse: bool) -> Iterator[Trial]:
    if rehearse:
        from benchmarks.instructions.pretend_device import pretend_gpu

        with pretend_gpu() as device:
            yield Trial(device, (192, 176), 2)
    elif torch.cuda.is_available():
        yield Trial(torch.device("cuda", 0))
    else:
        raise SystemExit("torch sees no GPU; --rehearse runs without one")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.jobs", description=__doc__)
    parser.add_argument("--json", type=Path, help="write the times here, after each job")
    parser.add_argument("--rehearse", action="store_true", help="small pictures on a pretend GPU; measures nothing")
    args = parser.parse_args()
    rows: list[dict[str, Any]] = []
    with _on_a_gpu(args.rehearse) as trial:
        print_head("jobs", f"BCMFIFuse at {trial.size[0]}x{trial.size[1]}", "ms")
        for name, job in JOBS.items():
            try:
                with tempfile.TemporaryDirectory() as folder:
                    ms = job(trial, Path(folder))
            except Exception as error:
                traceback.print_exc()
                rows.append({"name": name, "failure": repr(error)})
            else:
                rows.append({"name": name, "ms": "not measured" if args.rehearse else ms})
            print_row(name, rows[-1].get("ms", "FAILED"))
            if args.json:
                args.json.write_text(json.dumps({"measured": not args.rehearse, "rows": rows}, indent=1) + "\n")
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
