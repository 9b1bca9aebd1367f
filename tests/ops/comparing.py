import torch

from pyfuse import use_backend
from pyfuse.ops.first_use import upstream


def assert_near(got, want, tolerance=3e-5):
    """Judged against the largest expected value; a NaN fails."""
    assert len(got) == len(want)
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        assert a.shape == b.shape
        b = b.double()
        error, size = (a.cpu().double() - b).abs().max().item(), b.abs().max().item()
        allowed = tolerance * size if size > 1e-12 else 1e-6  # terms near 1 that cancel leave their rounding
        assert error <= allowed, f"tensor {index} is off by {error:.2g} in {size:.2g}"


def values_and_gradients(call, inputs, make_upstream=upstream):
    outputs = list(call(inputs))
    wanted = [x for x in inputs if x.requires_grad]
    if not wanted:
        return outputs
    # A batch norm's mean, for one, does not depend on its weight.
    reached = [pair for pair in zip(outputs, make_upstream(outputs), strict=True) if pair[0].requires_grad]
    return outputs + list(torch.autograd.grad([y for y, _ in reached], wanted, [grad for _, grad in reached]))


def in_float64(inputs):
    return [
        (x.detach().cpu().double() if x.is_floating_point() else x.cpu()).requires_grad_(x.requires_grad)
        for x in inputs
    ]


def expected(case, inputs, make_upstream=upstream):
    with use_backend("reference"):
        return values_and_gradients(case, in_float64(inputs), make_upstream)


def backward_arguments(case, args):
    """What `torch.ops.pyfuse.NAME_backward` takes to give every gradient."""
    kernels = case.op.kernels
    needs_grad = [True] * kernels.tensor_count
    results, saved = kernels.forward(args, needs_grad)
    return *args, *saved, *(None if y is None else upstream([y])[0] for y in results), needs_grad
