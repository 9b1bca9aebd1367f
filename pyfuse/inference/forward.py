"""One forward pass, whole if memory allows and in tiles if not."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from pyfuse.errors import InputError
from pyfuse.inference.budget import graph_budget, memory_budget
from pyfuse.inference.replay import Replay, replay_of
from pyfuse.inference.tiles import Revise, least_pixels, run_tiled
from pyfuse.models.base import Footprint, FusionModel
from pyfuse.nn.attention import Settle
from pyfuse.ops import cuda, current_backend

_TILES_IN_BUDGET = 8  # larger tiles are no faster, and whoever needs tiles holds large pictures as well
_REFERENCE_EXCESS = 3  # plain PyTorch keeps padded copies and each branch's output
_PICTURE_BYTES = 32  # of a pixel's sources and result, which outweigh a shrunk model's maps


def forward(
    model: nn.Module, ir: Tensor, vi: Tensor, revise: Revise | None = None, replay: Replay | None = None
) -> Tensor:
    """`model(ir, vi)` in eval mode, with the shape, type and device of `vi`. Its values are not yet `checked`.

    `revise` is for single pictures. A graph would hold its state, so it comes with a `replay` of its own.
    """
    like = next(model.parameters(), ir)  # a caller's module stays on its device, in its precision
    footprint = footprint_of(model)
    pixel_bytes = _pixel_bytes(footprint, like) if footprint else 0
    replays = footprint and ir.is_cuda and ir.device == like.device and ir.numel() * pixel_bytes <= graph_budget()
    pixels = ir.numel()
    if footprint and not replays:  # asking a GPU for its free memory is too slow for small passes, which just try
        pixels = max(int(memory_budget(like.device) / pixel_bytes), least_pixels(footprint))
    while True:
        try:
            with evaluating(model):
                if replays and pixels == ir.numel():
                    return (replay or replay_of(model))(model, partial(_run_whole, model, revise=revise), ir, vi)
                return _within(pixels, model, ir, vi, revise)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            pixels = min(pixels, ir.numel()) // 2
            if footprint is None or pixels < least_pixels(footprint):
                advice = "" if like.is_cpu else "; choose the device 'cpu'"
                size = f"{vi.shape[3]}x{vi.shape[2]}"
                raise InputError(f"{size} pixels do not fit in the memory of {like.device}{advice}") from error


def footprint_of(model: nn.Module) -> Footprint | None:
    return model.footprint() if isinstance(model, FusionModel) else None


def precision_for(model: nn.Module, eight_bit: bool) -> AbstractContextManager[object]:
    """float16 for an 8-bit result of a model that is known to bear it, unless the user asks for true float32."""
    if eight_bit and getattr(model, "fits_float16", False) and cuda.allows_tf32() and current_backend() != "reference":
        return torch.autocast(next(model.parameters()).device.type, torch.float16, cache_enabled=False)
    return nullcontext()


def _pixel_bytes(footprint: Footprint, weights: Tensor) -> float:
    plain = current_backend() == "reference" or (weights.dtype != torch.float32 and not weights.is_cuda)
    return footprint.values * weights.element_size() * (_REFERENCE_EXCESS if plain else 1) + _PICTURE_BYTES


def _run_whole(model: nn.Module, ir: Tensor, vi: Tensor, revise: Revise | None) -> Tensor:
    """The bare pass, which never waits for a GPU."""
    footprint = footprint_of(model) if revise else None
    if revise and footprint and footprint.rounds:
        return _run(model, ir, vi, lambda block, measure: revise(block, measure(None)))
    return _run(model, ir, vi, None)


def checked(fused: Tensor) -> Tensor:
    """Refuses a result, or the sum of one, that is not finite. On a GPU this waits."""
    if not fused.sum().isfinite():
        raise InputError("the model returned NaN or infinity; its weights may have diverged")
    return fused


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Flags go back one by one, since a caller may have frozen some layers."""
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _within(pixels: int, model: nn.Module, ir: Tensor, vi: Tensor, revise: Revise | None) -> Tensor:
    if ir.numel() <= pixels:
        return _run_whole(model, ir, vi, revise)
    if len(ir) > 1:
        count = max(pixels // ir[0].numel(), 1)
        parts = zip(ir.split(count), vi.split(count), strict=True)
        return torch.cat([_within(pixels, model, *part, revise) for part in parts])
    footprint = footprint_of(model)
    assert footprint is not None
    return run_tiled(lambda *tile: _run(model, *tile), ir, vi, footprint, pixels // _TILES_IN_BUDGET, revise)


def _run(model: nn.Module, ir: Tensor, vi: Tensor, settle: Settle | None) -> Tensor:
    like = next(model.parameters(), ir)
    sources = ir.to(like).contiguous(), vi.to(like).contiguous()
    fused = model(*sources, settle=settle) if settle else model(*sources)
    if fused.shape != vi.shape:
        raise InputError(f"the model returned a shape of {tuple(fused.shape)}, not {tuple(vi.shape)}")
    return fused.to(vi)


def _is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
