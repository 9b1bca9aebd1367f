"""What is timed on a GPU, and the targets, which were set for an H100."""

from dataclasses import replace
from typing import NamedTuple

import torch

from benchmarks import workloads
from benchmarks.instructions import record
from benchmarks.instructions.workloads import WORKLOADS
from benchmarks.workloads import Shape, Workload

WIDTH = 16
SHAPES: tuple[Shape, ...] = ((16, 352, 352), (1, 480, 640))
COPY_SHARE_TARGET = 0.7


class Row(NamedTuple):
    suite: str
    name: str
    target: float
    maps_moved: int | None = None
    """For a block that bandwidth limits: both inputs are read to pool them and again to gate them, then written out.

    Moving these at COPY_SHARE_TARGET of a copy's speed meets the target too.
    """
    rival: str | None = None
    """The one that the target names, if it is not the fastest."""
    least_batch: int = 1
    counted: str | None = None
    """The same work among the workloads of `benchmarks.instructions`."""

    def counted_times(self, shape: Shape) -> dict[str, float] | None:
        """What the recorded counts make of this work on an H100, to set beside a measurement."""
        if not self.counted or WORKLOADS[self.counted].shape != shape:
            return None
        figures = record.read()["workloads"][self.counted]
        return {f"{name}_ms": figures[f"{name}_us"] / 1e3 for name in ("issue_floor", "uncalibrated_model")}

    def workload(self, shape: Shape, device: str) -> Workload:
        torch.manual_seed(0)
        shape = (max(shape[0], self.least_batch), *shape[1:])
        with torch.device(device):
            (found,) = (each for each in workloads.SUITES[self.suite](WIDTH, shape) if each.name == self.name)
        return found if self.suite == "losses" else in_bfloat16(found)


def in_bfloat16(workload: Workload) -> Workload:
    """Inside a network under autocast, feature maps arrive in bfloat16 and images in float32."""
    return replace(workload, inputs=[x.bfloat16() if x.shape[1] > 1 else x for x in workload.inputs], autocast=True)


# Quickest to compile first, so that a run which is cut short has measured the most.
ROWS = {
    "HPDCB forward": Row("inference", "HPDCB", 4, counted="hpdcb16"),
    "HPDCB forward + backward": Row("training", "HPDCB", 2.5, counted="hpdcb16-train"),
    "CMFC": Row("inference", "CMFC", 2, maps_moved=6, counted="cmfc"),
    "FFB": Row("inference", "FFB", 2, maps_moved=5, counted="ffb"),
    "SSIM forward + backward": Row("losses", "ssim", 12, rival="pytorch-msssim", counted="ssim-train"),
    "BCMFIFuse inference": Row("inference", "BCMFIFuse", 3, counted="bcmfifuse"),
    "BCMFIFuse training step": Row("training", "training step", 2, least_batch=2),  # for the triplet loss
}
