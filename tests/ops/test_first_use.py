"""The first-use check is tight enough to see one wrong tap, and safe to reach from anywhere."""

import threading
from itertools import cycle
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.instructions.cards import CARDS
from pyfuse import use_backend
from pyfuse.models import BCMFIFuse
from pyfuse.nn import HPDCB
from pyfuse.ops import cuda, first_use
from pyfuse.ops.dispatch import OPS, cuda_failure
from pyfuse.ops.filters import same_conv
from tests.ops.examples import EXAMPLES
from tests.ops.targets import emulated, tf32, without_first_use_check

FORMATS = {
    "float32": (torch.float32, False),
    "tf32": (torch.float32, True),
    "float16": (torch.float16, False),
    "bfloat16": (torch.bfloat16, False),
}


def with_one_wrong_weight(name, argument, direction):
    """The kernel reads one element of one tap, between one pair of channels, as if it were a quarter larger."""
    place = OPS[name].kernels.names.index(argument)

    def launch(kernel, tensors, options, real=cuda.launch):
        inputs = list(tensors[0])
        if kernel == f"{name}_{direction}":
            inputs[place] = inputs[place].detach().clone()
            inputs[place].view(-1)[-1] += 1 / 4
        real(kernel, [inputs, *tensors[1:]], options)

    return mock.patch.object(cuda, "launch", launch)


WEIGHTS = [
    ("conv3x3", "weight", 32),
    ("hpdcb", "square_weight", 16),
    ("hpdcb", "row3_weight", 16),
    ("hpdcb", "column2_weight", 32),
    ("merge", "spatial_weight", 32),
    ("spatial_attention", "vi_weight", 16),
]


# Each weight meets bfloat16, whose tolerance is the loosest, and one other format.
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("name", "argument", "channels", "number_format"),
    [
        (*weight, kind)
        for weight, other in zip(WEIGHTS, cycle(["tf32", "float32", "float16"]))
        for kind in ("bfloat16", other)
    ],
)
def test_one_wrong_weight_is_caught(name, argument, channels, direction, number_format):
    """tests/ops/test_gpu.py shows that the same checks pass without it."""
    dtype, allow_tf32 = FORMATS[number_format]
    with emulated() as device, tf32(allow_tf32), with_one_wrong_weight(name, argument, direction):
        assert "disagrees with its reference" in cuda_failure(name, device, dtype, channels)


@pytest.mark.parametrize("name", ["hpdcb", "hpdcb-widening"])
@pytest.mark.parametrize("channels", [16, 32])
def test_rounding_hpdcbs_rows_changes_nothing_in_its_examples(name, channels):
    args = EXAMPLES[name].arguments(EXAMPLES[name].inputs((2, channels, *first_use.SIZE)))._asdict()
    for dilation in (1, 2, 3):
        rows = same_conv(args["x"], args[f"row{dilation}_weight"], args[f"row{dilation}_bias"], dilation).relu()
        assert torch.equal(rows.bfloat16().float(), rows)


def test_a_check_within_a_backward_pass_launches_outside_autograd():
    """On a GPU that backward pass holds the device's one autograd thread, so a second would wait for ever."""
    block, x = HPDCB(2, 2), torch.rand(1, 2, 4, 4, requires_grad=True)
    within_autograd = []

    def launch(kernel, tensors, options, real=cuda.launch):
        if tensors[0][0].shape[2:] == first_use.SIZE:
            within_autograd.append((kernel, torch._C._current_graph_task_id() != -1))
        real(kernel, tensors, options)

    with emulated(), use_backend("native"), mock.patch.object(cuda, "launch", launch):
        y = checkpoint(block, x, use_reentrant=True)
        first_use._verdicts.clear()  # as when the first pass ran an op for inference in its place
        within_autograd.clear()
        y.sum().backward()
    assert ("hpdcb_backward", False) in within_autograd
    assert not any(within for _, within in within_autograd)


def test_a_check_within_a_devices_backward_pass_ends(kernels_device):
    verdicts = []
    x = torch.ones(1, device=kernels_device, requires_grad=True)
    y = 2 * x
    y.register_hook(lambda _: verdicts.append(cuda_failure("gate", kernels_device, torch.float32, 16)))
    backward = threading.Thread(target=y.sum().backward, daemon=True)
    backward.start()
    backward.join(60)
    assert verdicts == [""]


def launches(call):
    """The kernels that the call chooses, none of which is run."""
    with without_first_use_check(), mock.patch.object(cuda, "launch") as launch, torch.no_grad():
        call()
    return {each.args[0].removesuffix("_forward") for each in launch.call_args_list}


def test_a_card_without_tensor_cores_leaves_convolutions_to_cudnn_under_auto():
    model, sources = BCMFIFuse(depth=1), torch.rand(2, 1, 1, 8, 8)
    with emulated(CARDS["sm_75"]):
        with use_backend("auto"):
            assert launches(lambda: model(*sources)) == {"pool", "attention_gates", "pooled_gate"}
        with use_backend("native"):
            assert launches(lambda: model(*sources)) == {
                "conv3x3",
                "pooled_hpdcb",
                "attention_gates",
                "pooled_gate",
                "merge",
            }
