"""Peak memory and time of fusing a huge pair, and how far tiles are from the whole-image result.

python -m benchmarks.large [--model NAME] [--megapixels 50] [--compare-megapixels 4]
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time

import numpy as np
from PIL import Image

from pyfuse.inference import fuse
from pyfuse.inference.forward import BUDGET_VARIABLE

MOST_GIB = 4


def scene(megapixels: float) -> tuple[np.ndarray, np.ndarray]:
    """An 8-bit pair of 4:3 with detail everywhere, and other statistics in each part."""
    height = round((megapixels * 10**6 * 3 / 4) ** 0.5)
    size, random = (height * 4 // 3, height), np.random.default_rng(0)

    def picture(*channels: int) -> np.ndarray:
        shade = Image.fromarray(random.integers(224, size=(6, 8, *channels), dtype=np.uint8))
        pixels = np.array(shade.resize(size, Image.Resampling.BILINEAR))
        pixels += random.integers(32, size=pixels.shape, dtype=np.uint8)
        return pixels

    return picture(), picture(3)


def cost(model: str, megapixels: float) -> tuple[float, float, float]:
    """GiB at the whole process's peak, and seconds by the clock and of CPU time."""
    ir, vi = scene(megapixels)
    start, cpu_start = time.perf_counter(), time.process_time()
    fuse(ir, vi, model)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak / 2**30, time.perf_counter() - start, time.process_time() - cpu_start


def difference(model: str, megapixels: float) -> tuple[int, float]:
    """The largest in grey levels, and the share of samples that differ at all."""
    pair, results = scene(megapixels), []
    for mib in (2**20, max(round(8 * megapixels), 64)):
        os.environ[BUDGET_VARIABLE] = str(mib)
        results.append(fuse(*pair, model))
    gaps = np.maximum(*results) - np.minimum(*results)
    return int(gaps.max()), np.count_nonzero(gaps) / gaps.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="bcmfifuse", help="a shipped model or a checkpoint")
    parser.add_argument("--megapixels", type=float, default=50)
    parser.add_argument("--compare-megapixels", type=float, default=4, help="a size that also fits in memory whole")
    arguments = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        gib, seconds, cpu_seconds = fresh.apply(cost, (arguments.model, arguments.megapixels))
        print(f"{arguments.megapixels:g} megapixels: peak {gib:.2f} GiB, {seconds:.1f} s ({cpu_seconds:.1f} s of CPU)")
        largest, share = fresh.apply(difference, (arguments.model, arguments.compare_megapixels))
    print(f"{arguments.compare_megapixels:g} megapixels, tiles against whole: {share:.4%} differ, by {largest} at most")
    sys.exit(gib >= MOST_GIB or largest > 1)


if __name__ == "__main__":
    main()
