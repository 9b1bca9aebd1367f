"""What every op promises: on each instruction set that this machine runs, on a GPU, and on the interpreter."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch.autograd import gradcheck
from torch.utils.flop_counter import FlopCounterMode

from pyfuse import use_backend
from pyfuse.errors import BackendError
from pyfuse.ops import cuda
from pyfuse.ops.dispatch import OPS
from pyfuse.ops.first_use import upstream
from pyfuse.ops.loss_terms import PlaneLoss
from pyfuse.ops.op import FLOAT_DTYPES
from tests.ops.comparing import assert_near, backward_arguments, expected, in_float64, values_and_gradients
from tests.ops.examples import EXAMPLES, cases, every_case, every_op
from tests.ops.targets import is_interpreted

LARGE = (2, 8, 101, 147)
SHAPES = [
    (1, 1, 1, 1),
    (2, 3, 2, 5),
    (1, 16, 24, 48),
    (2, 16, 25, 49),
    (1, 37, 9, 27),
    LARGE,
    (1, 32, 70, 3),
]
SMALL = (2, 5, 7, 19)


@pytest.fixture(autouse=True)
def native():
    with use_backend("native"):
        yield


with_gradients = cases(lambda name, op: op.differentiable != ())
every_loss = cases(lambda name, op: isinstance(op, PlaneLoss))


@every_case
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.thinned(one_in=4)
def test_values_and_gradients_match_the_reference(target, case, shape):
    if is_interpreted() and case.op.uses_tensor_cores:
        shape = (shape[0], shape[1], min(shape[2], 35), min(shape[3], 19))  # which is two tiles each way
    elif is_interpreted() and shape == LARGE:
        shape = (1, 8, 67, 70)
    inputs = case.inputs(shape, target)
    want = expected(case, inputs)
    assert_near(values_and_gradients(case, inputs), want)
    with torch.no_grad():
        got = case(inputs)
        assert_near(got, want[: len(got)])


@cases(lambda name, op: op.differentiable != () and name != "hpdcb-widening")
def test_each_gradient_can_be_asked_for_alone(target, case):
    inputs = case.inputs(SMALL, target)
    want = expected(case, inputs)[-sum(x.requires_grad for x in inputs) :]
    for place, index in enumerate(i for i, x in enumerate(inputs) if x.requires_grad):
        alone = [x.detach().requires_grad_(i == index) for i, x in enumerate(inputs)]
        assert_near(values_and_gradients(case, alone)[-1:], [want[place]])


LAYOUTS = {
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x,
    "reversed": lambda x: x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim()))),
    "sliced": lambda x: torch.stack([torch.full_like(x, torch.nan if x.is_floating_point() else 255), x], -1)[..., 1],
    "unaligned": lambda x: (
        torch.cat([x.new_zeros(1), x.movedim(1 % x.dim(), -1).flatten()])[1:]
        .view(x.movedim(1 % x.dim(), -1).shape)
        .movedim(-1, 1 % x.dim())
    ),
}


@every_case
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("channels", [5, 16])
@pytest.mark.thinned(one_in=5)
def test_any_strides_work(target, case, layout, channels):
    inputs = case.inputs((2, channels, 7, 19), target)
    strided = [layout(x.detach()).requires_grad_(x.requires_grad) for x in inputs]
    got = values_and_gradients(case, strided, lambda outputs: [layout(g) for g in upstream(outputs)])
    assert_near(got, expected(case, inputs))


@every_case
def test_stride_zero_works(target, case):
    def ones(outputs):
        return [y.new_ones(()).expand(y.shape) for y in outputs]

    inputs = case.inputs(SMALL, target)
    inputs[0] = inputs[0].detach()[:1, :1].expand_as(inputs[0]).requires_grad_(inputs[0].requires_grad)
    assert_near(values_and_gradients(case, inputs, ones), expected(case, inputs, ones))


@every_case
def test_offsets_are_64_bit(processor, case, tmp_path):
    inputs = case.inputs(SMALL, processor)
    x, far = inputs[0].detach(), 2**31 + 16
    size = far * (len(x) - 1) + x[0].numel()
    if processor.type == "cpu":
        room = torch.from_file(
            str(tmp_path / "sparse"), shared=True, size=size, dtype=x.dtype
        )  # only touched pages cost memory
        (tmp_path / "sparse").unlink()
    elif torch.cuda.mem_get_info()[1] < 6 * size:
        pytest.skip("the GPU is too small")
    else:
        room = x.new_empty(size)
    spread = room.as_strided(x.shape, (far, *x.stride()[1:])).copy_(x).requires_grad_(inputs[0].requires_grad)
    assert_near(values_and_gradients(case, [spread, *inputs[1:]]), expected(case, inputs))


@cases(lambda name, op: "luma" not in name and name != "hpdcb-widening")
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_nan_in_gives_nan_out(target, case, backend):
    """The luma ops read or write bytes, which have no NaN."""
    clean = [x.detach() for x in case.inputs(SMALL, target)]
    for index in range(len(clean)):
        inputs = [x.clone() for x in clean]
        inputs[index].view(-1)[inputs[index].numel() // 2] = torch.nan
        with use_backend(backend):
            outputs = case(inputs)
        spoiled = [bool(y.isnan().any()) for y in outputs]
        assert all(spoiled) if case.op.name == "pool" else any(spoiled), f"input {index}"
    assert all(y.isfinite().all() for y in case(clean)), "a NaN survived in scratch memory"


@every_op
def test_runs_repeat_bit_for_bit(target, case):
    drawn = case.inputs((2, 5, 3, 35) if is_interpreted() else (3, 16, 60, 70), target)
    inputs = [x + torch.rand_like(x) / 100 if x.is_floating_point() else x for x in drawn]
    first = values_and_gradients(case, inputs)
    for _ in range(2):
        assert all(map(torch.equal, first, values_and_gradients(case, inputs)))


@every_case
@pytest.mark.parametrize("threads", [1, 5])
def test_any_thread_count_works(case, threads):
    inputs, before = case.inputs((2, 4, 75, 140)), torch.get_num_threads()
    want = expected(case, inputs)
    torch.set_num_threads(threads)
    try:
        assert_near(values_and_gradients(case, inputs), want)
    finally:
        torch.set_num_threads(before)


@every_loss
@pytest.mark.parametrize("kind", ["black", "flat", "opposed"])
def test_degenerate_images_give_finite_losses(target, case, kind):
    inputs = case.inputs(SMALL, target)
    first = {"black": 0 * inputs[0], "flat": 0 * inputs[0] + 0.7, "opposed": inputs[0]}[kind].detach()
    others = 1 - first if kind == "opposed" else first
    inputs = [(others if i else first).clone().requires_grad_(x.requires_grad) for i, x in enumerate(inputs)]
    assert all(x.isfinite().all() for x in values_and_gradients(case, inputs))


@with_gradients
def test_the_reference_passes_gradcheck(case):
    inputs = [(x + torch.rand_like(x) / 10) for x in in_float64(case.inputs((2, 2, 4, 5)))]
    with use_backend("reference"):
        assert gradcheck(lambda *xs: tuple(case(xs)), inputs, fast_mode=True)


@with_gradients
@pytest.mark.thinned(one_in=3)
def test_second_derivatives_are_right(processor, case):
    def curvature(inputs):
        wanted = [x for x in inputs if x.requires_grad]
        first = torch.autograd.grad(sum(y.square().sum() for y in case(inputs)), wanted, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), wanted)

    inputs = case.inputs(SMALL, processor)
    with use_backend("reference"):
        want = curvature(in_float64(inputs))
    assert_near(curvature(inputs), want, 2e-4)


@cases(lambda name, op: name in ("conv3x3", "pool", "ssim"))  # one for each kind of backward pass
def test_a_compiled_second_derivative_raises(case):
    torch.compiler.reset()
    inputs = case.inputs(SMALL)
    outputs = torch.compile(lambda xs: case(xs), fullgraph=True, backend="aot_eager")(inputs)
    with pytest.raises(RuntimeError):
        (first,) = torch.autograd.grad(sum(y.square().sum() for y in outputs), inputs[0], create_graph=True)
        first.square().sum().backward()


@every_op
@pytest.mark.thinned(one_in=3)
def test_opcheck(processor, case):
    op, kernels, inputs = case.op, case.op.kernels, case.inputs(SMALL, processor)
    args, plain = case.arguments(inputs), case.arguments([x.detach() for x in inputs])
    checks, extras = ("test_schema", "test_faketensor"), [True] * len(op.extras)
    results = torch.library.opcheck(kernels.op, tuple(args))
    results |= torch.library.opcheck(kernels.forward_op, (*plain, *[extras] * bool(extras)), test_utils=checks)
    if kernels.backward_op:
        results |= torch.library.opcheck(kernels.backward_op, backward_arguments(case, plain), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@every_case
def test_flops_are_those_that_torch_counts_for_the_reference(case):
    def count(backend):
        with use_backend(backend), FlopCounterMode(display=False) as counter:
            outputs = case(case.inputs(SMALL))
            forward = counter.get_total_flops()
            if outputs[0].requires_grad:
                outputs[0].sum().backward()
        return forward, counter.get_total_flops()

    want, _ = count("reference")
    # A backward kernel takes products for the inputs and for the weights. A loss has no weights.
    passes = 3 if case.op.kernels.backward_op else 2 if isinstance(case.op, PlaneLoss) else 1
    assert count("native")[1] == passes * want
    with torch.no_grad():
        assert count("native") == (want, want)


@every_case
def test_what_no_kernel_reads_runs_the_reference_under_auto_and_raises_under_native(case):
    inputs = [x.detach().to("meta") for x in case.inputs(SMALL)]
    with pytest.raises(BackendError, match="does not cover meta tensors"):
        case(inputs)
    with use_backend("auto"), mock.patch.object(case.op, "reference") as reference:
        assert case(inputs) is reference.return_value


@cases(lambda name, op: op.composed and name in OPS)
def test_native_composes_other_kernels_for_the_gradients_and_widths_that_an_op_lacks(processor, case):
    inputs = [x.requires_grad_() for x in case.inputs((2, 33, 5, 6), processor)]
    want = expected(case, inputs)
    with ExitStack() as stack:
        for op in OPS.values():
            stack.enter_context(mock.patch.object(op, "reference", side_effect=AssertionError(op.name)))
        assert_near(values_and_gradients(case, inputs), want)


@cases(lambda name, op: len(op.kernels.result_names) > 1 and op.kernels.backward_op)
def test_results_may_go_unused(processor, case):
    inputs = case.inputs(SMALL, processor)
    for index in (i for i, y in enumerate(case(inputs)) if y.requires_grad):

        def gradients(inputs, index=index):
            result = case(inputs)[index]
            return torch.autograd.grad(result, inputs, upstream([result]), materialize_grads=True)

        with use_backend("reference"):
            want = gradients(in_float64(inputs))
        assert_near(gradients(inputs), want)


@every_op
@pytest.mark.thinned(one_in=3)
def test_compiles_as_one_graph(processor, case):
    torch.compiler.reset()
    inputs = case.inputs(SMALL, processor)
    compiled = torch.compile(lambda xs: case(xs), fullgraph=True, backend="aot_eager")
    assert_near(values_and_gradients(compiled, inputs), expected(case, inputs))


@every_case
def test_the_cpu_keeps_full_precision_under_autocast(case):
    inputs = case.inputs(SMALL, dtype=torch.bfloat16)
    widened = [x.detach().float() if x.is_floating_point() else x for x in inputs]
    with torch.autocast("cpu", torch.bfloat16):
        got = case(inputs)
    assert [y.dtype for y in got] == [y.dtype for y in case(widened)]
    assert_near(got, expected(case, widened))


@every_case
def test_a_gpu_takes_mixed_types_under_autocast(gpu, case):
    """Only products change type, and nothing is cast but their maps and what a kernel cannot read."""
    types = (torch.float32, torch.float16) if case.op.cuda_dtypes == FLOAT_DTYPES else (torch.float32,)
    inputs = [
        x.detach().to(types[index % len(types)] if x.is_floating_point() else x.dtype).requires_grad_(x.requires_grad)
        for index, x in enumerate(case.inputs(SMALL, gpu))
    ]
    with torch.autocast(gpu.type, torch.float16), mock.patch.object(cuda, "launch", wraps=cuda.launch) as launch:
        outputs = case(inputs)
    read = [x for x in launch.call_args.args[1][0] if x.numel()]
    for name, given, x in zip(case.names, inputs, read, strict=True):
        assert x.dtype == (torch.float16 if case.op.uses_tensor_cores and name in case.op.feature_maps else given.dtype)
    assert_near(values_and_gradients(lambda _: outputs, inputs), expected(case, inputs), 4e-3)


@every_loss
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_losses_accumulate_in_float32(processor, case, backend):
    inputs = [x.detach() for x in case.inputs(SMALL, processor, torch.bfloat16)]
    with use_backend(backend):
        got = case(inputs)
    assert got[0].dtype == torch.float32
    assert_near(got, expected(case, inputs))


@with_gradients
@pytest.mark.thinned(one_in=3)
def test_saved_tensors_may_come_back_in_another_layout(processor, case):
    inputs = case.inputs(SMALL, processor)
    with torch.autograd.graph.saved_tensors_hooks(LAYOUTS["reversed"], lambda x: x):
        got = values_and_gradients(case, inputs)
    assert_near(got, expected(case, inputs))


@with_gradients
def test_gradients_can_be_batched(case):
    inputs = case.inputs(SMALL)
    outputs = [y for y in case(inputs) if y.requires_grad]
    twice = [torch.stack([g, 2 * g]) for g in upstream(outputs)]
    (got,) = torch.autograd.grad(outputs, inputs[0], twice, is_grads_batched=True)
    assert_near([got[1] / 2], [expected(case, inputs)[len(case(inputs))]])


@pytest.mark.parametrize("name", ["conv3x3", "gate", "pooled_gate"])
def test_maps_large_enough_to_bypass_the_caches(name):
    case = EXAMPLES[name]
    inputs = case.inputs((1, 32, 363, 365))
    assert_near(values_and_gradients(case, inputs), expected(case, inputs))
