"""Times the commands as whole processes, and `pyfuse.fuse` beside the bare model.

python -m benchmarks.commands
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import pyfuse
from benchmarks.report import print_head, print_row
from pyfuse.demo import night_scene

PAIRS = 20
SIZES = (501, 333), (640, 480), (1280, 1024), (3840, 2160)
COMMANDS = [
    "--help",
    "fuse ir/0.png vi/0.png -o one.png",
    "fuse ir vi -o many",
    "fuse ir vi -o many -m bcmfifuse-lite",
    "eval ir vi -m many",
    "align ir/0.png vi/0.png -o rig.json",
    "train ir vi -o run --steps 100",
]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_commands(ir: Image.Image, vi: Image.Image) -> None:
    print_head("commands", f"On {PAIRS} pairs of 640x480", "Seconds")
    with tempfile.TemporaryDirectory() as folder:
        for name, picture in (("ir", ir), ("vi", vi)):
            Path(folder, name).mkdir()
            for number in range(PAIRS):
                picture.resize((640, 480)).save(Path(folder, name, f"{number}.png"), compress_level=1)
        for command in COMMANDS:
            line = [sys.executable, "-m", "pyfuse", *command.split()]
            took = seconds(lambda line=line: subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL))
            print_row(f"`pyfuse {command}`", f"{took:.2f}")


@torch.no_grad()
def time_calls(name: str, ir: np.ndarray, vi: np.ndarray) -> str:
    model = pyfuse.load_model(name)
    tensors = torch.rand(2, 1, 1, *ir.shape)
    calls = lambda: pyfuse.fuse(ir, vi, model), lambda: model(*tensors)
    rounds = [[seconds(call) for call in calls] for _ in range(6 if ir.size > 2e6 else 22)][1:]
    whole, bare = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
    return f"{whole:.1f} ({bare:.1f})"


def main() -> None:
    scene = night_scene()
    ir, vi = Image.fromarray(scene.ir), Image.fromarray(scene.vi)
    time_commands(ir, vi)
    models = pyfuse.models.shipped_models()
    print_head("calls", "`pyfuse.fuse` in colour (the bare model), ms", *models)
    for size in SIZES:
        arrays = np.array(ir.resize(size)), np.array(vi.resize(size))
        print_row(f"{size[0]}x{size[1]}", *(time_calls(name, *arrays) for name in models))


if __name__ == "__main__":
    main()
