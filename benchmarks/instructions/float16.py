"""Measures how far the CUDA kernels' float16 and TF32 pictures are from the CPU's, on their machine code."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from pyfuse import load_model, use_backend
from pyfuse.alignment import read_registered
from pyfuse.io import find_pairs
from pyfuse.io.picture import brightness
from pyfuse.models import shipped_models

from .emulation import emulating
from .table import print_table

FORMATS = ("float16", "tf32")


def read_crop(ir: Path, vi: Path, side: int) -> Tensor:
    """The middle of a pair's infrared and visible brightness, (2, 1, 1, H, W)."""
    _, infrared, visible, _ = read_registered(ir, vi)
    top, left = (max(length - side, 0) // 2 for length in infrared.shape)
    planes = torch.stack([torch.from_numpy(infrared), torch.from_numpy(brightness(visible))])
    return planes[:, None, None, top : top + side, left : left + side].contiguous()


@torch.no_grad()
def errors(name: str, number_format: str, pairs: Iterable[Tensor]) -> Tensor:
    """Of every pixel, in grey levels. Pictures less than one apart round to levels at most one apart."""
    model, found = load_model(name), []
    for pair in pairs:
        with emulating(), use_backend("native"), torch.autocast("cpu", torch.float16, number_format == "float16"):
            fused = model(*pair)
        found.append((fused.float() - model(*pair)).abs().flatten() * 255)
    return torch.cat(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data set's root")
    parser.add_argument("--pairs", type=int, default=8, help="how many, spread over the set")
    parser.add_argument("--side", type=int, default=256, help="of the crop from the middle of each")
    parser.add_argument("--model", action="append", help="a name or a checkpoint; by default each shipped model")
    parser.add_argument("--format", action="append", choices=FORMATS, help="by default both")
    options = parser.parse_args()
    found = find_pairs(options.data).pairs
    chosen = found[:: max(len(found) // options.pairs, 1)][: options.pairs]
    pairs = [read_crop(pair.ir, pair.vi, options.side) for pair in chosen]
    rows = [["model", "format", "mean error", "largest error"]]
    for name in options.model or shipped_models():
        for number_format in options.format or FORMATS:
            levels = errors(name, number_format, pairs)
            rows.append([name, number_format, f"{levels.mean():.3f}", f"{levels.max():.2f}"])
    print_table(rows)


if __name__ == "__main__":
    main()
