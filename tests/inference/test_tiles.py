from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from pyfuse import devices
from pyfuse.errors import InputError
from pyfuse.inference import forward, fuse
from pyfuse.inference.tiles import plan_tiles
from pyfuse.models import BCMFIFuse, ModelSpec, TwoBranchGenerator, spec_of

CPU = torch.device("cpu")
MODELS = {
    "bcmfifuse": (lambda: BCMFIFuse(4, 2), (101, 123)),
    "three stages": (lambda: BCMFIFuse(4), (70, 260)),
    "shrunk": (lambda: BCMFIFuse(4, 1, shrink=3), (211, 182)),
    "no cmfc": (lambda: BCMFIFuse(4, 2, cmfc=False), (101, 90)),
    "no ffb": (lambda: BCMFIFuse(4, 2, ffb=False, hpdcb=False), (101, 90)),
    "no attention": (lambda: BCMFIFuse(4, 1, cmfc=False, ffb=False), (70, 90)),
    "wide": (lambda: BCMFIFuse(4, 1, shrink=2), (3, 9001)),
    "tall": (lambda: BCMFIFuse(4, 1), (3001, 1)),
    "gan": (lambda: TwoBranchGenerator(4), (50, 61)),
    "colour gan": (lambda: TwoBranchGenerator(4, channels=3, two_branches=False), (50, 61)),
}


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setattr("pyfuse.inference.forward.memory_budget", lambda device: 0)


def lively(model):
    """Initial weights pass almost nothing on from a distance, which would hide too small an overlap."""
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model.eval()


def scene(size, channels=1, batch=1):
    """Each part has statistics of its own."""
    shade = F.interpolate(torch.rand(batch, 1 + channels, 3, 3), size, mode="bilinear")
    return (shade * torch.rand_like(shade)).split([1, channels], 1)


def run_model(model, ir, vi):
    return fuse(ir, vi, model)


def sizes_given_to(module):
    sizes = []
    module.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_tiles_give_the_whole_pictures_result(name, short_of_memory):
    build, size = MODELS[name]
    model = lively(build())
    ir, vi = scene(size, spec_of(model).channels)
    whole, sizes = model(ir, vi), sizes_given_to(model)
    torch.testing.assert_close(run_model(model, ir, vi), whole, rtol=0, atol=1e-5)
    assert whole.std() > 0.001
    assert max(sizes) < ir.numel()


def test_a_model_may_write_over_its_tiles(short_of_memory):
    model, (ir, vi) = torch.nn.Module(), scene((400, 4))
    model.forward, model.fusion_spec = lambda ir, vi: ir.mul_(0.5).add_(vi.mul_(0.5)), ModelSpec(halo=2)
    torch.testing.assert_close(run_model(model, ir, vi), (ir + vi) / 2)


@pytest.mark.parametrize("size", [(1, 100_000), (100_000, 2), (997, 1203)])
def test_tiles_cover_the_picture_once_and_start_on_blocks(size):
    visits = torch.zeros(size)
    for read, kept in plan_tiles(*size, ModelSpec(halo=15, stride=5), 20_000):
        assert visits[read].numel() <= 20_000
        assert not any(span.start % 5 for span in (*read, *kept))
        visits[read][kept] += 1
    assert (visits == 1).all()


def test_a_pass_stops_at_the_statistics_that_it_gathers(short_of_memory):
    model = lively(BCMFIFuse(2))
    counts = [sizes_given_to(layer) for layer in (*model.ir_stream, model.head)]
    run_model(model, *scene((8, 2000)))
    assert [len(count) / len(counts[-1]) for count in counts] == [5, 4, 3, 1]


@torch.no_grad()
def test_threads_share_a_model_with_hooks_and_a_batch_is_split(short_of_memory):
    model = lively(BCMFIFuse(4, 1))
    model.corrections[0].register_forward_hook(lambda _, inputs, outputs: (outputs[0] * 2, outputs[1]))
    scenes = [scene((60, 70), batch=2) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for sources, tiled in zip(scenes, pool.map(lambda pair: run_model(model, *pair), scenes), strict=True):
            torch.testing.assert_close(tiled, model(*sources), rtol=0, atol=1e-5)


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
@torch.no_grad()
def test_running_out_of_memory_leads_to_tiles_and_at_last_to_a_message(error):
    model, sources, room = lively(BCMFIFuse(4, 1)), scene((120, 130)), 6000
    whole = model(*sources)

    def allocate(_, inputs):
        if inputs[0].numel() > room:
            raise error

    model.ir_stem.register_forward_pre_hook(allocate)
    torch.testing.assert_close(run_model(model, *sources), whole, rtol=0, atol=1e-5)
    room = 10
    with pytest.raises(InputError, match="130x120 pixels do not fit"):
        run_model(model, *sources)


def test_the_variable_sets_the_budget(monkeypatch):
    model = lively(BCMFIFuse(4, 1))
    sizes = sizes_given_to(model)
    run_model(model, *scene((100, 100)))
    assert sizes == [10_000]
    monkeypatch.setenv(forward.BUDGET_VARIABLE, "1")
    run_model(model, *scene((100, 100)))
    assert sizes[-1] < 10_000
    monkeypatch.setenv(forward.BUDGET_VARIABLE, "2G")
    with pytest.raises(InputError, match="PYFUSE_MEMORY_MB must be a whole number"):
        forward.memory_budget(CPU)


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/docker/1f", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("1000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text(f"{line}\n")
    monkeypatch.setattr(devices, "_container_limit", devices._container_limit.__wrapped__)
    assert forward.memory_budget(CPU) > 0
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "_MEMBERSHIP", tmp_path / "cgroup")
    assert forward.memory_budget(CPU) == 0
