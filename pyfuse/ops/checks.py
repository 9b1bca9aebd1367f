"""Argument checks. Kernels trust the shapes and options that pass them."""

from math import inf

from torch import Tensor

from pyfuse.errors import InputError


def check_map(name: str, tensor: Tensor, min_side: int = 1) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
    shape = tensor.shape
    if len(shape) != 4 or not tensor.is_floating_point():
        raise InputError(f"{name} must be (N, C, H, W) floats, not {tuple(shape)} of {tensor.dtype}")
    if shape[1] == 0:
        raise InputError(f"{name} has no channels")
    if shape[2] < min_side or shape[3] < min_side:
        check_size(name, tensor, min_side)


def check_size(name: str, tensor: Tensor, min_side: int) -> None:
    if tensor.shape[2] < min_side or tensor.shape[3] < min_side:
        raise InputError(f"{name} is {tensor.shape[3]}x{tensor.shape[2]} pixels; each side must be at least {min_side}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise InputError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")


def check_alike(min_side: int = 1, /, **maps: Tensor) -> None:
    """All are maps of the first one's shape."""
    shape = None
    for name, tensor in maps.items():
        check_map(name, tensor, min_side)
        check_shape(name, tensor, shape := shape or tensor.shape)


def out_channels(weight: Tensor) -> int:
    """Those of a convolution's weight, of which it must have some."""
    shape = weight.shape
    if len(shape) != 4 or shape[0] == 0:
        raise InputError(f"a convolution's weight must be (outputs, inputs, rows, columns), not {tuple(shape)}")
    return shape[0]


def check_conv(name: str, weight: Tensor, bias: Tensor, shape: tuple[int, ...]) -> None:
    if weight.shape == shape and bias.shape == shape[:1]:
        return
    if weight.dim() == 4 and weight.shape[1] != shape[1]:
        raise InputError(f"{name} takes {weight.shape[1]} channels, but its input has {shape[1]}")
    check_shape(f"the weight of {name}", weight, shape)
    check_shape(f"the bias of {name}", bias, shape[:1])


def check_option(name: str, value: float, low: float, high: float = inf) -> None:
    """It is finite, and within the bounds."""
    if not (low <= value <= high and value < inf):
        bounds = f"between {low} and {high}" if high < inf else f"{low} or more"
        raise InputError(f"{name} must be {bounds}, not {value}")


def check_positive(name: str, value: float) -> None:
    if not 0 < value < inf:
        raise InputError(f"{name} must be positive, not {value}")


def as_batch(picture: Tensor, name: str) -> Tensor:
    """A grey or colour picture, or a batch of them, as (N, C, H, W)."""
    batch = picture[(None,) * (4 - picture.ndim)]
    if picture.ndim not in (2, 3, 4) or batch.shape[1] not in (1, 3) or not batch.numel():
        raise InputError(
            f"{name}: expected (H, W), (C, H, W) or (N, C, H, W) with C of 1 or 3, not {(*picture.shape,)}"
        )
    return batch
