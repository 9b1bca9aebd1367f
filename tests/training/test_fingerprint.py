"""What counts as another experiment, and what does not."""

import runpy

import pytest
import torch

from pyfuse.training.fingerprint import fingerprint

SOURCE = """
import argparse, torch

args = argparse.Namespace(share=1.0, output="here")
table = {"gain": 2, "workers": 4}
losses = {"l1": lambda x: x.abs(), "l2": lambda x: x.square()}
history, calls = [], 0

class Net(torch.nn.Module):
    slope = 0.1

    def __init__(self, scales):
        super().__init__()
        self.scales, self.kernel = scales, torch.tensor(scales[:1]) * KERNEL
        self.layers = torch.nn.Sequential(*LAYERS)
        self.features, self.count, self.log = None, 0, {}

    @torch.no_grad()
    def encode(self, x):
        return self.layers(x).relu() * self.slope  # a comment

    def forward(self, x):
        self.features = self.encode(x) * self.kernel
        self.count += 1
        self.log["mean"] = x.mean().item()
        return sum(scale * self.features for scale in self.scales)

def weighted(x, settings):
    return settings.share * table["gain"] * chosen(x)

def loss(x):
    global calls
    calls += 1
    history.append(f"{calls:>3}")
    return weighted(x, args)

KERNEL, LAYERS = 3.0, [torch.nn.PReLU()]
chosen = losses["l1"]
model = Net([1, 10])
"""


@pytest.fixture
def load(tmp_path):
    def load(source):
        path = tmp_path / f"code{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        found = runpy.run_path(path, run_name="users_code")
        return {"model": found["model"], "loss": found["loss"]}

    return load


def differences(old, new):
    return [name for name in old if name in new and old[name] != new[name]]


@pytest.mark.parametrize(
    ("before", "after", "difference"),
    [
        (".relu()", ".tanh()", "the code of Net.encode"),
        ("slope = 0.1", "slope = 0.2", "model.slope"),
        ("[1, 10]", "[1, 20]", "model.scales"),
        ("= 3.0", "= 4.0", "model.kernel"),
        ("PReLU()]", "PReLU(), torch.nn.Tanh()]", "the layers of model.layers"),
        ("share=1.0", "share=50.0", "loss.args.share"),
        ('"gain": 2', '"gain": 3', "loss.weighted.table.gain"),
        ('= losses["l1"]', '= losses["l2"]', "the code of <lambda>"),
        ("# a comment", "# another", None),
        ("def loss(x):", 'def loss(\n    x,\n):\n    "A docstring."\n', None),
        ('"here"', '"there"', None),
        ('"workers": 4', '"workers": 8', None),
        ("x.square()", "x.exp()", None),
    ],
)
def test_an_edit_is_named_if_it_changes_the_experiment(before, after, difference, load):
    assert before in SOURCE
    old, new = (fingerprint(load(source)) for source in (SOURCE, SOURCE.replace(before, after)))
    found = differences(old, new)
    assert difference in found if difference else not found


def test_what_the_code_writes_as_it_runs_is_no_difference(load):
    things = load(SOURCE)
    before = fingerprint(things)
    things["loss"](things["model"](torch.ones(1)))
    assert fingerprint(things) == before


def test_a_checksum_is_the_same_under_every_python(load):
    facts = fingerprint(load(SOURCE))
    assert (facts["the code of loss"], facts["the code of Net.forward"]) == ("bed3d455", "7528995b")


def test_code_without_source_is_compared_only_under_the_same_python(monkeypatch):
    old, new = (fingerprint({"loss": eval(f"lambda x: x * {factor}.5")}) for factor in (1, 2))
    assert len(differences(old, new)) == 1
    monkeypatch.setattr("sys.version", "4.0.0")
    assert not differences(old, fingerprint({"loss": eval("lambda x: x * 2.5")}))
