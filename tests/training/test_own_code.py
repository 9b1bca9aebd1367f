"""Training a user's own model, loss, optimiser, scheduler and Dataset."""

import io
import shlex
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import pyfuse
from pyfuse.errors import InputError
from pyfuse.losses import detail_loss
from tests.training import own_code
from tests.training.own_code import Net, Noisy
from tests.training.test_resume import Interrupted, interrupt_at

QUIET = {"steps": 6, "batch": 2, "crop": 16, "log_every": 1, "tensorboard": False, "report": None, "device": "cpu"}


@pytest.fixture
def train(tmp_path):
    def train(name="run", data=None, **settings):
        own = {"model": Net(), "loss": own_code.loss}
        return pyfuse.train(Noisy() if data is None else data, output=tmp_path / name, **own | QUIET | settings)

    return train


def l1(fused, ir, vi):
    return (fused - ir).abs().mean()


def seeded_net(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options)


def grouped_sgd(net):
    return optim.SGD([{"params": net.stem.parameters(), "lr": 0.01}, {"params": net.head.parameters()}], 0.1, 0.9)


def test_the_callers_module_is_trained_and_stays_an_ordinary_one(train, pairs, tmp_path, table):
    net = Net().eval()
    before = deepcopy(net.state_dict())
    run = train(data=pairs, model=net, loss=None, crop=0, resize=48)
    same = {name.partition(".")[0] for name, x in net.state_dict().items() if torch.equal(x, before[name])}
    assert same == {"frozen", "unused", "mask"}
    assert set(table(tmp_path / "run/validation.csv")[0]) >= {"tone", "contrast", "identity", "vif", "ssim"}
    assert not any(module.training for module in net.modules())
    assert net.second.weight is net.first.weight
    assert all(x.grad is None and x.untyped_storage().nbytes() == x.nbytes for x in net.parameters())
    torch.save(net, io.BytesIO())
    loaded = pyfuse.load_model(f"{own_code.__file__}:Net", run.last)
    torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_it_takes_the_steps_of_a_plain_loop(train):
    ir, vi = torch.rand(2, 1, 1, 8, 8)
    ours, plain = seeded_net(dropout=0), seeded_net(dropout=0)
    for net in (ours, plain):
        net.stem[1].eval()  # a batch norm that the user has frozen
    cosine = partial(schedulers.CosineAnnealingLR, T_max=6)
    settings = {"crop": 0, "batch": 1, "clip": 0, "weights": {"sparse": 3}}
    train(data=[(ir[0], vi[0])], model=ours, optimiser=grouped_sgd(ours), scheduler=cosine, **settings)
    scheduler = cosine(optimiser := grouped_sgd(plain))
    for _ in range(6):
        optimiser.zero_grad()
        fused, *features = plain(ir, vi)
        terms = own_code.loss(fused, ir, vi, features)
        (terms["brightest"] + 3 * terms["sparse"]).backward()
        optimiser.step()
        scheduler.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert [x.requires_grad for x in ours.parameters()] == [x.requires_grad for x in plain.parameters()]


def warm_up_then_drop(optimiser):
    phases = [schedulers.LambdaLR(optimiser, lambda step: (step + 1) / 2), schedulers.MultiStepLR(optimiser, [2])]
    return schedulers.SequentialLR(optimiser, phases, [2])


OPTIMISERS = {
    "default": lambda net: {},
    "class": lambda net: {"optimiser": optim.AdamW, "scheduler": warm_up_then_drop},
    "instances": lambda net: {"scheduler": schedulers.OneCycleLR(grouped_sgd(net), 0.1, total_steps=6)},
    "closure": lambda net: {"optimiser": partial(optim.LBFGS, lr=0.1, max_iter=2)},
    "channels last": lambda net: {"optimiser": "adam", "model": net.to(memory_format=torch.channels_last)},
    "plateau": lambda net: {"scheduler": partial(schedulers.ReduceLROnPlateau, patience=1, threshold=0.9)},
}


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_a_stopped_run_resumes_bit_for_bit(kind, train, tmp_path, table, tensor_bytes):
    def run(name, seed, **settings):
        net = seeded_net(seed)
        return train(name, validate_every=1, **{"model": net} | OPTIMISERS[kind](net) | settings).last

    with pytest.raises(Interrupted):
        run("stopped", 0, report=interrupt_at(2))
    assert tensor_bytes(run("stopped", 1)) == tensor_bytes(run("whole", 0))
    assert table(tmp_path / "stopped/train.csv") == table(tmp_path / "whole/train.csv")


@pytest.mark.parametrize("scheduled", [False, True])
def test_the_same_objects_may_come_back_to_resume(scheduled, train, tensor_bytes):
    def objects():
        optimiser = grouped_sgd(net := seeded_net())
        rates = {"scheduler": schedulers.StepLR(optimiser, 1)} if scheduled else {"schedule": "one-cycle"}
        return {"model": net, "optimiser": optimiser, "save_every": 2, **rates}

    same = objects()
    with pytest.raises(Interrupted):
        train("stopped", report=interrupt_at(2), **same)
    assert tensor_bytes(train("stopped", **same).last) == tensor_bytes(train("whole", **objects()).last)


def test_lent_objects_start_each_run_at_the_start_of_their_schedule(train, tmp_path, table):
    net, calls = Net(), []
    optimiser = optim.Adam(net.parameters(), 0.01)
    same = {"model": net, "scheduler": schedulers.CosineAnnealingLR(optimiser, 6), "validation_pairs": 0}

    def loss(fused, ir, vi):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return l1(fused, ir, vi)

    with pytest.raises(KeyboardInterrupt):
        train("stopped", loss=loss, **same)
    for name in ("stopped", "second"):
        train(name, loss=loss, **same)
        rates = [row["learning_rate"] for row in table(tmp_path / name / "train.csv")]
        assert rates == pytest.approx(0.005 * (1 + np.cos(np.arange(6) * np.pi / 6)))
    assert (optimiser.param_groups[0]["lr"], optimiser.state) == (0.01, {})


class Centring(Net):
    def forward(self, ir, vi):
        self.output = super().forward(ir.sub_(0.5), vi.sub_(0.5))
        return self.output


class Copying(Centring):
    def forward(self, ir, vi):
        return super().forward(ir.clone(), vi.clone())


@pytest.mark.parametrize(
    "settings", [{"loss": l1}, {"loss": None, "preset": "gan-luma", "crop": 130, "steps": 1}], ids=["own", "gan"]
)
def test_a_model_may_write_over_its_inputs_and_keep_its_output(settings, train, large_pairs, tensor_bytes):
    results = []
    for kind in (Centring, Copying):
        torch.manual_seed(0)
        net = kind()
        for _ in range(2):
            run = train(kind.__name__, large_pairs, model=net, **settings)
        results.append(tensor_bytes(run.last))
    assert results[0] == results[1]


def test_a_loss_may_write_over_its_inputs(train, tensor_bytes):
    losses = (lambda *images: l1(*(x.mul_(255) for x in images)), lambda *images: l1(*(x * 255 for x in images)))
    runs = (train(str(n), model=seeded_net(), loss=loss, weights={"ssim": 9}) for n, loss in enumerate(losses))
    assert tensor_bytes(next(runs).last) == tensor_bytes(next(runs).last)


def test_a_users_loss_runs_in_float32_under_mixed_precision(train, autocast_device):
    seen = set()

    class Nested(Net):
        def forward(self, ir, vi):
            fused, features = super().forward(ir, vi)
            return fused, {"maps": [features], "signs": features > 0}

    def loss(fused, ir, vi, features):
        seen.add((fused.dtype, (ir @ vi).dtype, features[0]["maps"][0].dtype, features[0]["signs"].dtype))
        return fused.mean()

    train(model=Nested(), loss=loss, precision="bfloat16", device=autocast_device, validation_pairs=0, steps=1)
    assert seen == {(torch.float32, torch.float32, torch.float32, torch.bool)}


@pytest.mark.parametrize(
    ("preset", "terms"),
    [
        ("bcmfifuse-paper", {"intensity", "detail", "ssim"}),
        ("gan-paper", {"traditional", "content", "adversarial", "discriminator"}),
    ],
)
def test_a_preset_gives_the_terms_that_any_network_can_take(preset, terms, train, large_pairs, tmp_path, table):
    train(data=large_pairs, loss=None, preset=preset, crop=130, steps=1, validation_pairs=0)
    assert table(tmp_path / "run/train.csv")[0].keys() - {"step", "loss", "gradient_norm", "learning_rate"} == terms


def test_a_torch_optimiser_trains_complex_parameters(train):
    class Rotating(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(0j))

        def forward(self, ir, vi):
            return (self.gain * ir * 1j).real

    for net in (Rotating(), Rotating()):  # the second gets its value from the checkpoint
        train(model=net, loss=l1, optimiser=optim.Adam, learning_rate=0.1, schedule="constant")
        assert net.gain.item() == pytest.approx(-0.6j, abs=0.05)  # six steps of about the rate


def test_the_closing_hint_names_the_file_of_the_class(train):
    lines = []
    train(steps=1, report=lines.append)
    source, _, weights = shlex.split(lines[-1])[-3:]
    assert type(pyfuse.load_model(source, weights)).__name__ == "Net"


def test_worker_processes_give_the_same_batches(train, tensor_bytes):
    alone, helped = (train(str(len(more)), model=seeded_net(), **more).last for more in ({}, {"workers": 1}))
    assert tensor_bytes(alone) == tensor_bytes(helped)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"optimiser": partial(optim.SGD, lr=0.5)}, [0.5] * 4),
        ({"optimiser": partial(optim.SGD, momentum=0.9), "learning_rate": 0.2}, [0.2] * 4),
        ({"optimiser": optim.SGD, "schedule": "constant"}, [3e-3] * 4),
        (OPTIMISERS["plateau"](None) | {"validate_every": 1}, [3e-3, 3e-3, 3e-3, 3e-4]),
    ],
)
def test_who_sets_the_rate(settings, rates, train, tmp_path, table):
    train(steps=4, **settings)
    assert [row["learning_rate"] for row in table(tmp_path / "run/train.csv")] == pytest.approx(rates)


def scaled(factor):
    return lambda fused, ir, vi: factor * l1(fused, ir, vi)


def test_a_run_is_not_continued_with_other_code(train):
    first = {
        "loss": scaled(2),
        "optimiser": partial(optim.SGD, lr=0.1),
        "scheduler": partial(schedulers.StepLR, step_size=2),
    }
    train(steps=1, **first)
    train(steps=1, **first | {"loss": scaled(2)})
    for name, other, difference in [
        ("model", Net(width=5), "model.channels = 4, not 5"),
        ("model", Net(dropout=0.3), r"model.stem.2.p = 0.2, not 0.3"),
        ("loss", scaled(3), "loss.factor = 2, not 3"),
        ("loss", l1, "loss = <lambda>, not l1"),
        ("optimiser", partial(optim.SGD, lr=0.2), "optimiser.lr = 0.1, not 0.2"),
        ("optimiser", partial(optim.Adam, lr=0.1), "optimiser = SGD, not Adam"),
        ("scheduler", partial(schedulers.StepLR, step_size=3), "scheduler.step_size = 2, not 3"),
        ("scheduler", None, "scheduler = StepLR, not None"),
        ("steps", 2, "steps = 1, not 2; .* init can start from this run's weights"),
    ]:
        with pytest.raises(InputError, match=f"holds a run with {difference}"):
            train(**{"steps": 1} | first | {name: other})
    with pytest.raises(InputError, match="holds a run with other data"):
        train(steps=1, data=[Noisy()[0]] * 10, **first)


def test_a_loss_that_failed_before_any_checkpoint_may_be_mended(train, tmp_path, table):
    with pytest.raises(ArithmeticError, match="the custom term is nan"):
        train(loss=scaled(torch.nan), validation_pairs=0)
    train(validation_pairs=0)
    assert "sparse" in table(tmp_path / "run/train.csv")[0]


def test_a_users_loss_sees_the_sources_as_they_are(train):
    ir, vi, seen = torch.rand(16, 16), torch.rand(16, 16), []

    def watch(fused, ir, vi, scale=1):
        seen.extend(torch.cat([ir, vi], 1))
        return scale * fused.mean()

    train(data=[(ir, vi)], loss=watch, batch=8)
    assert len(seen) == 48
    assert all(torch.equal(pair, torch.stack([ir, vi])) for pair in seen)


def test_weights_scale_a_losss_terms_and_add_built_in_ones(train, tmp_path, table):
    train(loss=detail_loss, weights={"custom": 2, "ssim": 3})
    for row in table(tmp_path / "run/train.csv") + table(tmp_path / "run/validation.csv"):
        assert row["loss"] == pytest.approx(2 * row["custom"] + 3 * row["ssim"])


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(1, 2, 3)

    def forward(self, fused, ir, vi):
        return (self.features(fused) - self.features(ir)).square().mean()


@pytest.mark.parametrize("named", [False, True])
def test_a_loss_module_is_trained_only_by_an_optimiser_that_names_it(named, train, autocast_device, request):
    if not autocast_device.startswith(("cpu", "cuda")):  # torch would replace the parameters for a pretend GPU
        request.addfinalizer(partial(torch.__future__.set_swap_module_params_on_conversion, False))
        torch.__future__.set_swap_module_params_on_conversion(True)
    net, loss = Net(), Perceptual()
    before = loss.features.weight.detach().clone()
    optimiser = optim.Adagrad([*net.parameters(), *loss.parameters()]) if named else None
    train(model=net, loss=loss, optimiser=optimiser, device=autocast_device)
    assert torch.equal(loss.features.weight, before) != named
    assert loss.features.weight.requires_grad
    assert net.gain.is_cpu
    assert net.gain != 1


def test_a_dataset_may_give_any_usual_layout(train):
    ir, vi, seen = np.full((16, 18), 51, np.uint8), np.full((16, 18, 3), 102, np.uint8), []
    tensors = torch.tensor(ir)[None], torch.tensor(vi).permute(2, 0, 1)
    items = [(ir, vi), (ir[..., None] / 255, vi.astype(np.uint16) * 257), tensors, (vi // 2, tensors[1][0] / 255)]

    def watch(fused, ir, vi):
        seen.append(torch.cat([ir, vi], 1).mean((2, 3)))
        return fused.mean()

    train(data=items, validation=items[:1], loss=watch, batch=4, steps=1)
    torch.testing.assert_close(torch.cat(seen), torch.tensor([[0.2, 0.4]]).expand(6, 2))


def test_a_datasets_items_are_read_as_fuse_reads_them(train):
    seen = []

    def watch(fused, ir, vi):
        seen.append(ir)
        return fused.mean()

    degrees = torch.full((8, 8), 25.0)
    train(data=[(degrees, torch.rand(3, 16, 16))], loss=watch, window=(20, 40), black_hot=True, steps=1)
    torch.testing.assert_close(seen, [torch.full((2, 1, 16, 16), 0.75)])


class Cropping(Net):
    def forward(self, ir, vi):
        return super().forward(ir, vi)[0][..., 1:, 1:]


class Reentrant(Net):
    def forward(self, ir, vi):
        return checkpoint(self.head, super().forward(ir, vi)[1], use_reentrant=True)


class Versioned(Net):
    def get_extra_state(self):
        return {"version": 1}


def net_with(part):
    net = Net()
    net.part = part
    return net


GREY = torch.zeros(16, 16)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"loss": lambda fused, ir, vi: fused - ir}, r"a tensor of one number.*shape \(1, 1, 20, 24\)"),
        ({"loss": lambda fused, ir, vi: {"loss": fused.mean(), "part": fused.mean()}}, "leave out any total"),
        ({"loss": lambda fused, ir, vi: {"Total_loss": fused.mean(), "part": fused.mean()}}, "leave out any total"),
        ({"loss": lambda fused, ir, vi: {"total": fused.mean(), "part": fused.mean()}}, "leave out any total"),
        ({"loss": lambda ir, vi, fused: 0}, r"must take \(fused, ir, vi\) .* not \(ir, vi, fused\)"),
        ({"loss": lambda image_vis, image_ir, generate_img: 0}, r"not \(image_vis, image_ir, generate_img\)"),
        ({"loss": lambda y, imgVI, imgIR: 0}, r"not \(y, imgVI, imgIR\)"),
        ({"loss": lambda a, b, fusion: 0}, r"not \(a, b, fusion\)"),
        ({"loss": lambda fused, ir, vi, base, detail: 0}, r"not \(fused, ir, vi, base, detail\)"),
        ({"loss": nn.L1Loss()}, r"not \(input, target\)"),
        ({"model": Reentrant(), "loss": l1, "validation_pairs": 0}, "use_reentrant=False"),
        ({"model": Versioned()}, "_extra_state: is a dict"),
        ({"model": net_with(nn.LazyConv2d(1, 1))}, "model.part.weight: belongs to a lazy layer"),
        ({"model": net_with(nn.Parameter(torch.ones(1, dtype=torch.cfloat)))}, "cannot train complex parameters"),
        ({"loss": None, "preset": "bcmfifuse-m2"}, "an ablation of bcmfifuse"),
        ({"optimiser": "adamw"}, "from Python it also takes any torch optimiser"),
        ({"loss": lambda fused, ir, vi: ir.mean()}, "does not depend on any parameter"),
        ({"loss": lambda fused, ir, vi: {f"at {fused.mean()}": fused.mean()}}, "the same terms each time"),
        ({"weights": {"sprase": 2}}, "unknown loss term 'sprase'; choose from brightest, sparse"),
        ({"model": "bcmfifuse"}, "the loss takes features, but the model returns only its picture"),
        ({"model": Cropping(), "loss": l1}, r"returned \(1, 1, 19, 23\)"),
        ({"model": Net}, "model must be an nn.Module"),
        ({"model": "mean"}, "no parameters to train"),
        ({"loss": None, "weights": {"triplet": 1}}, "triplet term needs BCMFIFuse"),
        ({"optimiser": optim.Adam(Net().parameters())}, "neither the model's nor"),
        ({"scheduler": partial(schedulers.CosineAnnealingLR, T_max=2)}, "ends at T_max = 2, but the run has 6 steps"),
        ({"scheduler": partial(schedulers.OneCycleLR, max_lr=1, total_steps=5)}, "ends at total_steps = 5"),
        ({"scheduler": schedulers.StepLR}, "scheduler: cannot be made .*step_size"),
        ({"scheduler": schedulers.ReduceLROnPlateau, "validation_pairs": 0}, "needs validation pairs"),
        ({"scheduler": schedulers.ConstantLR, "schedule": "constant"}, "schedule and scheduler"),
        ({"data": DataLoader(Noisy())}, "a DataLoader has no numbered pairs"),
        ({"data": [(GREY, GREY, 7)]}, r"data\[0\]: must be a pair"),
        ({"data": [(GREY, GREY + 255)]}, r"data\[0\]'s vi: .*0-1"),
        ({"data": [(torch.rand(3, 16, 16), GREY)]}, r"data\[0\]'s ir: .*colour"),
        ({"data": [(GREY, GREY[8:])]}, r"data\[0\]'s ir and data\[0\]'s vi: .*16x8"),
        ({"optimiser": optim.LBFGS, "precision": "float16"}, "needs a closure"),
    ],
)
def test_a_mistake_is_named(settings, cause, train):
    with pytest.raises(InputError, match=cause):
        train(**settings)
