"""What every op promises: on each instruction set that this machine runs, on a GPU, and on the emulator."""

import pytest
import torch
from torch.autograd import gradcheck

from pyfuse import use_backend
from pyfuse.ops import cuda
from pyfuse.ops.cpu_op import CpuOp
from pyfuse.ops.examples import EXAMPLES, upstream
from pyfuse.ops.loss_op import LossOp
from tests.ops.comparing import assert_near, expected, in_float64, values_and_gradients

SHAPES = [
    (1, 1, 1, 1),
    (2, 3, 2, 5),
    (1, 16, 24, 48),
    (2, 16, 25, 49),
    (1, 37, 9, 27),
    (2, 8, 101, 147),
    (1, 32, 70, 3),
]
SMALL = (2, 5, 7, 19)


@pytest.fixture(autouse=True)
def native():
    with use_backend("native"):
        yield


every_case = pytest.mark.parametrize("case", EXAMPLES.values(), ids=EXAMPLES)
with_gradients = pytest.mark.parametrize(
    "case", [pytest.param(case, id=name) for name, case in EXAMPLES.items() if case.op.differentiable != ()]
)


@every_case
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_values_and_gradients_match_the_reference(target, case, shape):
    inputs = case.inputs(shape, target)
    want = expected(case, inputs)
    assert_near(values_and_gradients(case, inputs), want)
    with torch.no_grad():
        got = case(inputs)
        assert_near(got, want[: len(got)])


@with_gradients
def test_each_gradient_can_be_asked_for_alone(target, case):
    inputs = case.inputs(SMALL, target)
    want = expected(case, inputs)[-sum(x.requires_grad for x in inputs) :]
    for place, index in enumerate(i for i, x in enumerate(inputs) if x.requires_grad):
        alone = [x.detach().requires_grad_(i == index) for i, x in enumerate(inputs)]
        assert_near(values_and_gradients(case, alone)[-1:], [want[place]])


LAYOUTS = {
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x,
    "reversed": lambda x: x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim()))),
    "sliced": lambda x: torch.stack([torch.full_like(x, torch.nan), x], -1)[..., 1],
    "unaligned": lambda x: (
        torch.cat([x.new_zeros(1), x.movedim(1 % x.dim(), -1).flatten()])[1:]
        .view(x.movedim(1 % x.dim(), -1).shape)
        .movedim(-1, 1 % x.dim())
    ),
}


@every_case
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("channels", [5, 16])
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
        room = torch.from_file(str(tmp_path / "sparse"), shared=True, size=size)  # only touched pages cost memory
        (tmp_path / "sparse").unlink()
    elif torch.cuda.mem_get_info()[1] < 6 * size:
        pytest.skip("the GPU is too small")
    else:
        room = x.new_empty(size)
    spread = room.as_strided(x.shape, (far, *x.stride()[1:])).copy_(x).requires_grad_(inputs[0].requires_grad)
    assert_near(values_and_gradients(case, [spread, *inputs[1:]]), expected(case, inputs))


@every_case
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_nan_in_gives_nan_out(target, case, backend):
    clean = [x.detach() for x in case.inputs(SMALL, target)]
    for index in range(len(clean)):
        inputs = [x.clone() for x in clean]
        inputs[index].view(-1)[inputs[index].numel() // 2] = torch.nan
        with use_backend(backend):
            outputs = case(inputs)
        spoiled = [bool(y.isnan().any()) for y in outputs]
        assert all(spoiled) if case.op.name == "pool" else any(spoiled), f"input {index}"
    assert all(y.isfinite().all() for y in case(clean)), "a NaN survived in scratch memory"


@with_gradients
def test_runs_repeat_bit_for_bit(target, case):
    inputs = [x + torch.rand_like(x) / 100 for x in case.inputs((3, 16, 60, 70), target)]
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


@pytest.mark.parametrize("case", [pytest.param(c, id=n) for n, c in EXAMPLES.items() if isinstance(c.op, LossOp)])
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
def test_second_derivatives_are_right(processor, case):
    def curvature(inputs):
        wanted = [x for x in inputs if x.requires_grad]
        first = torch.autograd.grad(sum(y.square().sum() for y in case(inputs)), wanted, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), wanted)

    inputs = case.inputs(SMALL, processor)
    with use_backend("reference"):
        want = curvature(in_float64(inputs))
    assert_near(curvature(inputs), want, 2e-4)


@every_case
def test_opcheck(processor, case):
    if isinstance(case.op, CpuOp) and cuda.handles(torch.empty(0, device=processor)):
        pytest.skip("on a GPU it runs other ops")
    inputs, options = case.inputs(SMALL, processor), list(case.options)
    checks = ("test_schema", "test_faketensor")
    needs_grad, plain = [x.requires_grad for x in inputs], [x.detach() for x in inputs]
    results = torch.library.opcheck(case.op.traceable_op, (inputs, options))
    results |= torch.library.opcheck(case.op.forward_op, (plain, options, needs_grad), test_utils=checks)
    if any(needs_grad) and case.op.has_backward_kernel:
        outputs = case.op.forward_op(plain, options, needs_grad)
        arguments = (plain, options, needs_grad, outputs, upstream(outputs[: case.op.results]))
        results |= torch.library.opcheck(case.op.backward_op, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@every_case
def test_compiles_as_one_graph(processor, case):
    torch.compiler.reset()
    inputs = case.inputs(SMALL, processor)
    compiled = torch.compile(lambda xs: case(xs), fullgraph=True, backend="aot_eager")
    assert_near(values_and_gradients(compiled, inputs), expected(case, inputs))


@every_case
def test_the_cpu_keeps_full_precision_under_autocast(case):
    inputs = case.inputs(SMALL)
    half = inputs[0].detach().bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        got = case([half, *inputs[1:]])
    assert all(y.dtype == (torch.float64 if case.op.dtypes else torch.float32) for y in got)
    assert_near(got, expected(case, [x.detach() for x in (half.float(), *inputs[1:])]))


@with_gradients
def test_saved_tensors_may_come_back_in_another_layout(processor, case):
    inputs = case.inputs(SMALL, processor)
    with torch.autograd.graph.saved_tensors_hooks(LAYOUTS["reversed"], lambda x: x):
        got = values_and_gradients(case, inputs)
    assert_near(got, expected(case, inputs))


@with_gradients
def test_gradients_can_be_batched(case):
    inputs = case.inputs(SMALL)
    outputs = case(inputs)
    twice = [torch.stack([g, 2 * g]) for g in upstream(outputs)]
    (got,) = torch.autograd.grad(outputs, inputs[0], twice, is_grads_batched=True)
    assert_near([got[1] / 2], [expected(case, inputs)[case.op.results]])


@pytest.mark.parametrize("name", ["conv3x3", "gate", "pooled_gate"])
def test_maps_large_enough_to_bypass_the_caches(name):
    case = EXAMPLES[name]
    inputs = case.inputs((1, 32, 363, 365))
    assert_near(values_and_gradients(case, inputs), expected(case, inputs))
