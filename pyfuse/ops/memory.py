"""Describes and allocates what kernels write."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from pyfuse.ops import cuda
from pyfuse.ops.extension import extension

_RECYCLED_FROM_BYTES = 1 << 18


class Output(NamedTuple):
    shape: tuple[int, ...]
    channels_last: bool = False
    dtype: torch.dtype | None = None
    """By default, that of the op's first input."""

    def strides(self) -> list[int]:
        if self.channels_last:
            _, channels, height, width = self.shape
            return [height * width * channels, 1, width * channels, channels]
        strides = [1]
        for size in self.shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return strides


def feature_map(like: Tensor, channels: int, dtype: torch.dtype | None = None) -> Output:
    return Output((like.shape[0], channels, like.shape[2], like.shape[3]), True, dtype)


@lru_cache(1024)
def _layout(output: Output) -> tuple[int, list[int]]:
    return prod(output.shape), output.strides()


def allocate(output: Output, like: Tensor) -> Tensor:
    dtype = output.dtype or like.dtype
    count, strides = _layout(output)
    if count * dtype.itemsize < _RECYCLED_FROM_BYTES or cuda.handles(like):
        return like.new_empty_strided(output.shape, strides, dtype=dtype)
    # Page faults on a fresh feature map cost more than most kernels that fill it.
    return torch.frombuffer(extension().Buffer(count * dtype.itemsize), dtype=dtype).as_strided_(output.shape, strides)


def laid_out(tensor: Tensor, output: Output) -> Tensor:
    """As the kernel wrote it, which a hook that offloads saved tensors need not keep."""
    if list(tensor.stride()) == _layout(output)[1] and tensor.storage_offset() == 0:
        return tensor
    return allocate(output, tensor).copy_(tensor)


def allocate_fake(output: Output, like: Tensor) -> Tensor:
    """For tracing, where sizes may be symbols."""
    return like.new_empty_strided(output.shape, output.strides(), dtype=output.dtype)
