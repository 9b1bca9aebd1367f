"""What is timed, and the speed-up over the fastest rival that each must reach at the default sizes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytorch_msssim
import torch
from torch import Tensor, nn

from pyfuse import losses
from pyfuse.models import BCMFIFuse, TwoBranchGenerator
from pyfuse.nn import CMFC, FFB, FR, HPDCB, Conv3x3

Shape = tuple[int, int, int]
"""Batch, height and width."""


@dataclass
class Workload:
    name: str
    module: nn.Module
    inputs: list[Tensor]
    target: float | None = None
    backward: bool = False
    """Also takes the gradients of the parameters and of the inputs that require one."""
    step: bool = False
    """Also clips the gradients and steps Adam."""
    others: dict[str, Callable[..., Tensor]] = field(default_factory=dict)
    """Other libraries' versions, each timed eager and compiled."""
    autocast: bool = False
    """Runs under bfloat16 autocast."""
    rival_module: nn.Module | None = None
    """What the rivals run, if not `module`."""


def _maps(count: int, channels: int, shape: Shape, with_gradient: int = 0) -> list[Tensor]:
    batch, height, width = shape
    # Multiples of 1/256 keep the Sobel sums exact, so rounding cannot make two versions disagree at a kink.
    maps = [torch.randint(256, (batch, channels, height, width)) / 256 for _ in range(count)]
    return [x.requires_grad_(index < with_gradient) for index, x in enumerate(maps)]


class Call(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class PaperLoss(nn.Module):
    """BCMFIFuse with both FR heads and all five terms of eq. 10."""

    def __init__(self, width: int, depth: int = 3) -> None:
        super().__init__()
        self.model, self.ir_head, self.vi_head = BCMFIFuse(width, depth), FR(width), FR(width)

    def forward(self, ir: Tensor, vi: Tensor) -> Tensor:
        fused, decoded, stages = self.model.trace(ir, vi)
        return (
            50 * losses.intensity_loss(fused, ir, vi)
            + 50 * losses.detail_loss(fused, ir, vi)
            + losses.ssim_loss(fused, ir, vi)
            + losses.triplet_loss(stages)
            + 5 * losses.reconstruction_loss(self.ir_head(decoded), self.vi_head(decoded), ir, vi)
        )


def inference(width: int, shape: Shape = (1, 480, 640)) -> list[Workload]:
    model, generator = BCMFIFuse(width).eval(), TwoBranchGenerator(32 if width == 16 else width)
    return [
        Workload("BCMFIFuse", model, _maps(2, 1, shape), 3),
        Workload("bcmfifuse-lite", BCMFIFuse(width, shrink=4).eval(), _maps(2, 1, shape), 10, rival_module=model),
        Workload("HPDCB", HPDCB(width, width).eval(), _maps(1, width, shape), 2),
        Workload("HPDCB, twice as wide", HPDCB(2 * width, 2 * width).eval(), _maps(1, 2 * width, shape), 2),
        Workload("CMFC", CMFC(width).eval(), _maps(2, width, shape), 2),
        Workload("FFB", FFB(width).eval(), _maps(2, width, shape), 2),
        Workload("Conv3x3", Conv3x3(width, width, 0.2).eval(), _maps(1, width, shape), 1.5),
        Workload("TwoBranchGenerator", generator.eval(), _maps(2, 1, shape), 1.5),
    ]


def training(width: int, shape: Shape = (8, 128, 128)) -> list[Workload]:
    def block(name: str, module: nn.Module, count: int) -> Workload:
        return Workload(name, module, _maps(count, width, shape, count), 2, backward=True)

    return [
        Workload("BCMFIFuse", BCMFIFuse(width), _maps(2, 1, shape), 3, backward=True),
        Workload("training step", PaperLoss(width), _maps(2, 1, shape), 2, backward=True, step=True),
        block("HPDCB", HPDCB(width, width), 1),
        block("CMFC", CMFC(width), 2),
        block("FFB", FFB(width), 2),
        Workload("FR", FR(width), _maps(1, width, shape, 1), 1.5, backward=True),
        block("Conv3x3", Conv3x3(width, width, 0.2), 1),
    ]


def _with_ready_window(rival: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """pytorch-msssim otherwise makes its window on the host in each call, a copy that no CUDA graph can hold."""
    window = pytorch_msssim.SSIM(channel=1).win
    return lambda x, y: rival(x, y, data_range=1.0, win=window)


def loss_terms(width: int, shape: Shape = (16, 352, 352)) -> list[Workload]:
    def loss(name: str, function: Callable[..., Tensor], count: int, with_gradient: int = 1) -> Workload:
        return Workload(name, Call(function), _maps(count, 1, shape, with_gradient), 3, backward=True)

    ssim, ms_ssim = loss("ssim", losses.ssim, 2, 2), loss("ms_ssim", losses.ms_ssim, 2, 2)
    for workload, rival in ((ssim, pytorch_msssim.ssim), (ms_ssim, pytorch_msssim.ms_ssim)):
        x, y = workload.inputs
        y.data.lerp_(x.data, 0.5)  # unrelated images score 0 and have no gradient
        workload.others["pytorch-msssim"] = _with_ready_window(rival)
    selected = loss("ssim_loss", losses.ssim_loss, 3)
    selected.inputs[2] *= torch.where(torch.arange(shape[2]) < shape[2] // 2, 1 / 4, 2)  # no near ties in variance
    # pytorch-msssim halves an odd side differently, so it scores only sides that halve evenly four times.
    multiscale = [ms_ssim] if all(side > 160 and side % 16 == 0 for side in shape[1:]) else []
    given = loss("intensity_loss, saliency given", lambda f, a, b, *s: losses.intensity_loss(f, a, b, s), 5)
    given.target = None  # one elementwise pass, which torch.compile also runs at the speed of memory
    return [
        ssim,
        *multiscale,
        selected,
        loss("detail_loss", losses.detail_loss, 3),
        loss("detail_loss, signed", losses.DetailLoss(signed=True), 3),
        loss("reconstruction_loss", losses.reconstruction_loss, 4, 2),
        loss("content_loss", losses.content_loss, 3),
        loss("intensity_loss", losses.intensity_loss, 3),
        given,
    ]


SUITES: dict[str, Callable[..., list[Workload]]] = {"inference": inference, "training": training, "losses": loss_terms}
