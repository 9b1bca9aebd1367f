"""What the CUDA kernels promise beyond the checklist: tensor cores, every card's tiles, and the first-use check."""

import copy
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.utils.checkpoint

from benchmarks.instructions.cards import CARDS, H100
from pyfuse import losses, use_backend
from pyfuse.errors import BackendError
from pyfuse.models import BCMFIFuse, TwoBranchGenerator
from pyfuse.nn import HPDCB
from pyfuse.ops import backend, conv, cuda, first_use
from pyfuse.ops.dispatch import cuda_failure
from pyfuse.ops.doctor import cuda_kernels
from pyfuse.ops.op import FLOAT_DTYPES
from tests.ops.comparing import assert_near, expected, values_and_gradients
from tests.ops.examples import EXAMPLES
from tests.ops.targets import emulated, is_interpreted, tf32, without_first_use_check

FEATURE_OPS = [name for name, case in EXAMPLES.items() if case.op.cuda_dtypes == FLOAT_DTYPES]
# Each allows a few roundings to its 11 or 8 bits, against the largest value.
FORMATS = {"tf32": (torch.float32, 2e-3), "float16": (torch.float16, 3e-3), "bfloat16": (torch.bfloat16, 2e-2)}


def stored_between_convolutions(dtype):
    """HPDCB rounds its 1x3 results to `dtype`. Unless the reference does too, a few later ReLUs flip."""

    def rounding(x, *arguments, exact=conv.same_conv):
        return exact(x + (x.to(dtype) - x).detach(), *arguments)

    return mock.patch.object(conv, "same_conv", rounding)


def check(name, shape, device, dtype=torch.float32, tolerance=3e-5):
    case = EXAMPLES[name]
    inputs = case.inputs(shape, device, dtype)
    got = values_and_gradients(case, inputs)
    wanted = [x.dtype for x in inputs if x.requires_grad]
    assert [grad.dtype for grad in got[len(got) - len(wanted) :]] == wanted
    with stored_between_convolutions(dtype) if "hpdcb" in name else nullcontext():
        assert_near(got, expected(case, inputs), tolerance)
    return got


@pytest.mark.quick
@pytest.mark.parametrize("name", EXAMPLES)
def test_true_float32(gpu, name):
    width = 19 if is_interpreted() and EXAMPLES[name].op.uses_tensor_cores else 37  # two tiles, or three
    check(name, (2, 16 if name in FEATURE_OPS else 2, 35, width), gpu)


@pytest.mark.parametrize("name", FEATURE_OPS)
@pytest.mark.parametrize("number_format", FORMATS)
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((2, 16, 35, 19), marks=pytest.mark.quick),
        pytest.param((1, 32, 18, 19), marks=pytest.mark.quick),
        (2, 3, 1, 2),
        (1, 40, 5, 17),
    ],
    ids=str,
)
@pytest.mark.thinned(one_in=4)
def test_reduced_precision(gpu, name, number_format, shape):
    dtype, tolerance = FORMATS[number_format]
    with tf32(number_format == "tf32"):
        assert check(name, shape, gpu, dtype, tolerance)[0].dtype == (torch.float32 if name == "triplet" else dtype)


def test_tf32_follows_torchs_setting(gpu):
    block, x = HPDCB(16, 16).to(gpu), torch.randn(1, 16, 8, 8, device=gpu)
    exact = block(x)
    with tf32(True):
        assert 1e-5 < (block(x) - exact).abs().max() < 1e-2


@pytest.mark.parametrize("card", [name for name, card in CARDS.items() if card.shared_bytes < H100.shared_bytes])
@pytest.mark.parametrize("name", ["conv3x3", "hpdcb", "merge"])
@pytest.mark.parametrize(("channels", "dtype", "tolerance"), [(32, torch.float32, 3e-5), (16, *FORMATS["float16"])])
def test_emulated_cards_with_less_shared_memory(card, name, channels, dtype, tolerance):
    with emulated(CARDS[card], single=True) as device, use_backend("native"), tf32(False), without_first_use_check():
        check(name, (1, channels, 19, 18), device, dtype, tolerance)


@pytest.mark.parametrize("model", [lambda: BCMFIFuse(depth=1), lambda: TwoBranchGenerator(8)], ids=["bcmfifuse", "gan"])
@pytest.mark.parametrize("mode", ["float32", "autocast", "bfloat16"])
def test_whole_models_train(gpu, model, mode):
    model, sources = model().to(gpu), torch.rand(2, 2, 1, 20, 24, device=gpu)

    def gradient(model, sources):
        fused = model(*sources)
        loss = losses.ssim_loss(fused, *sources) + losses.intensity_loss(fused, *sources)
        return fused, torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])

    with use_backend("reference"):
        want = gradient(copy.deepcopy(model).double(), sources.double())
    if mode == "bfloat16":
        model, sources = model.bfloat16(), sources.bfloat16()
    with torch.autocast(gpu.type, torch.bfloat16, enabled=mode == "autocast"):
        got = gradient(model, sources)
    assert got[0].dtype == (torch.float32 if mode == "float32" else torch.bfloat16)
    # One ReLU that rounding flips moves these gradients by half a percent.
    for a, b, full, reduced in zip(got, want, (1e-5, 0.02), (0.03, 0.3), strict=True):
        assert (a - b).norm() < (full if mode == "float32" else reduced) * b.norm()


def test_auto_leaves_untuned_widths_to_the_reference(gpu):
    x = torch.rand(1, 64, 4, 4, device=gpu)
    with use_backend("auto"), mock.patch.object(cuda, "launch", wraps=cuda.launch) as launch:
        HPDCB(64, 64).to(gpu)(x)
        assert launch.call_count == 0
        HPDCB(16, 16).to(gpu)(x[:, :16])
        assert [call.args[0] for call in launch.call_args_list] == ["hpdcb_forward"]


def test_emulated_kernels_pass_every_first_use_check():
    for allow_tf32 in (False, True):  # in one test, so that the verdicts which TF32 cannot change are kept
        with emulated() as device, tf32(allow_tf32):
            finding = cuda_kernels(device, "interpreter")
        assert finding.healthy, finding.text


def test_cuda_kernels_pass_every_first_use_check(kernels_device):
    finding = cuda_kernels(kernels_device, "GPU")
    assert finding.healthy, finding.text


@pytest.fixture
def faulty_backward():
    def launch(kernel, tensors, options, real=cuda.launch):
        real(kernel, tensors, options)
        if kernel.endswith("backward"):
            tensors[-1][1].mul_(2)

    with emulated(), mock.patch.object(cuda, "launch", launch):
        yield


def test_a_wrong_kernel_is_announced_once_and_replaced(faulty_backward):
    case = EXAMPLES["gate"]
    inputs = case.inputs((1, 4, 3, 3))
    with use_backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_near(values_and_gradients(case, inputs), expected(case, inputs))
    assert ["gate kernel" in str(warning.message) for warning in caught] == [True]
    with use_backend("native"), pytest.raises(BackendError, match="disagrees with its reference"):
        case(inputs)


def test_the_check_waits_until_a_capture_ends(faulty_backward):
    key = ("gate", torch.device("cpu"), torch.float32, 16)
    with mock.patch.object(cuda, "is_capturing", return_value=True):
        assert not cuda_failure(*key)
    assert cuda_failure(*key)


def test_the_check_leaves_the_callers_state_alone():
    block, x = HPDCB(2, 2), torch.rand(1, 2, 4, 4, requires_grad=True)
    state = torch.get_rng_state()
    with emulated(), use_backend("native"):
        torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False).sum().backward()
        with torch.inference_mode():
            losses.detail_loss(x, x, x)
    assert list(first_use._verdicts.values()) == ["", ""]
    assert torch.equal(state, torch.get_rng_state())


def test_the_check_runs_outside_a_compiled_graph():
    block, x = HPDCB(2, 2), torch.rand(1, 2, 4, 4)
    with emulated(), use_backend("native"):
        got = torch.compile(block, fullgraph=True, backend="aot_eager", dynamic=True)(x)
        assert torch.equal(got, block(x))
    assert list(first_use._verdicts.values()) == [""]


def test_missing_kernels_are_announced_with_the_fix():
    x = torch.rand(1, 1, 12, 12)
    cuda.extension.cache_clear()
    with mock.patch.object(backend, "is_cuda", return_value=True), mock.patch.dict("sys.modules", _pyfuse_cuda=None):
        with use_backend("auto"), pytest.warns(UserWarning, match="reinstall with nvcc"):
            assert losses.ssim(x, x).item() == pytest.approx(1)
        with use_backend("native"), pytest.raises(BackendError, match="reinstall with nvcc"):
            losses.ssim(x, x)


@pytest.mark.parametrize("name", EXAMPLES)
def test_cuda_graphs_replay_on_a_side_stream_without_waiting(name, kernels_device):
    """A capture fails on any launch outside torch's current stream, and on any wait for the GPU."""
    case, device = EXAMPLES[name], kernels_device
    shape = (2, 5, 7, 19) if is_interpreted() else (2, 16, 35, 37)
    with torch.cuda.device(device), use_backend("native"):
        inputs, graph, stream = case.inputs(shape, device), torch.cuda.CUDAGraph(), torch.cuda.Stream()

        def run():
            return values_and_gradients(case, inputs, lambda outputs: [torch.ones_like(y) for y in outputs])

        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        with torch.cuda.graph(graph, stream=stream):
            captured = run()
        inputs[0].data.copy_(inputs[0].data.flip(-1))
        graph.replay()
        assert all(map(torch.equal, captured, run()))


def test_cuda_kernels_follow_their_tensors_device(kernels_device):
    """`kernels_device` is the last card, so this tells most on a machine with several."""
    with use_backend("native"), tf32(False), torch.cuda.device(0):
        check("hpdcb", (1, 16, 9, 9), kernels_device)
        assert torch.cuda.current_device() == 0


def test_a_gradient_penalty_works_after_autocast(gpu):
    model, sources = BCMFIFuse(4, 1).to(gpu), torch.rand(2, 1, 1, 8, 8, device=gpu)
    with torch.autocast(gpu.type, torch.bfloat16):
        loss = model(*sources).float().square().mean()
    (plain,) = torch.autograd.grad(loss, model.ir_stem.weight, retain_graph=True)
    (first,) = torch.autograd.grad(loss, model.ir_stem.weight, create_graph=True)
    assert (first - plain).norm() < 0.3 * plain.norm()
    assert torch.autograd.grad(first.square().sum(), model.head.weight)[0].abs().sum() > 0


def test_running_out_of_memory_condemns_no_kernel():
    key = ("gate", torch.device("cpu"), torch.float32, 16)
    with emulated():
        with (
            mock.patch.object(cuda, "launch", side_effect=torch.OutOfMemoryError),
            pytest.raises(torch.OutOfMemoryError),
        ):
            cuda_failure(*key)
        assert not cuda_failure(*key)
