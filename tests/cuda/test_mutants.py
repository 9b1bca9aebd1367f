"""The interpreter catches faults planted in the real kernels' machine code, which passes unaltered."""

import re
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks.instructions.cards import CARDS, H100
from benchmarks.instructions.emulation import runtime
from benchmarks.instructions.interpreter import Fault, execute
from pyfuse import use_backend
from tests.ops.comparing import values_and_gradients
from tests.ops.examples import EXAMPLES
from tests.ops.targets import emulated, without_first_use_check

BARRIER = r"BAR\.SYNC.*"


@pytest.fixture(autouse=True)
def native():
    with use_backend("native"), without_first_use_check():
        yield


def run(name="hpdcb", channels=16):
    """Forward and backward. Channels-last maps reach the op's own kernels without a copy."""
    case = EXAMPLES[name]
    inputs = case.inputs((1, channels, 40, 70), dtype=torch.bfloat16)
    values_and_gradients(case, [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs])


def mutating(mutate, single=False, only=None):
    """Emulates an H100, with `mutate` applied to the listing of each kernel, or of only one."""

    def on_launch(launch):
        mutant = replace(launch.kernel)
        vars(mutant)["code"] = mutate(launch.kernel.code) if only in (None, launch.kernel) else launch.kernel.code
        execute(replace(launch, kernel=mutant))

    return emulated(single=single, on_launch=on_launch)


def displacing(opcodes, by):
    """Moves the last address of each such instruction."""
    pattern = re.compile(rf"( (?:{opcodes})\..*\[[^\[\]\n]*?)(?:\+(-?0x\w+))?\](?=[^\[\n]*$)", re.MULTILINE)
    return partial(pattern.sub, lambda found: f"{found[1]}+{int(found[2] or '0', 16) + by:#x}]")


def is_caught(name, kernel, barrier, single):
    try:
        with mutating(lambda code: code[: barrier.start()] + "NOP" + code[barrier.end() :], single, only=kernel):
            run(name)
    except Fault as fault:
        return "race" in str(fault)
    return False


def barriers_of(name):
    kernels = {}
    with emulated(single=True, on_launch=lambda launch: kernels.setdefault(launch.kernel)):
        run(name)
    return [(kernel, barrier) for kernel in kernels for barrier in re.finditer(BARRIER, kernel.code)]


def test_removed_barriers():
    with mutating(partial(re.sub, BARRIER, "NOP")), pytest.raises(Fault, match="race"):
        run()


def test_only_a_block_that_walks_tiles_shows_the_loss_of_the_barrier_between_them():
    assert any(
        not is_caught(name, *barrier, single=False) and is_caught(name, *barrier, single=True)
        for name in ("conv3x3", "hpdcb", "merge")
        for barrier in barriers_of(name)
    )


@pytest.mark.parametrize("name", ["hpdcb", "gate"])
@pytest.mark.parametrize("by", [-16, 16])
def test_a_read_just_outside_a_tensor(name, by):
    with mutating(displacing("LDG|LDGSTS", by)), pytest.raises(Fault, match="global address out of bounds"):
        run(name)


def test_a_misaligned_fragment():
    with mutating(displacing("LDSM", 8)), pytest.raises(Fault, match=r"misaligned shared address.*LDSM"):
        run()


def test_a_launch_planned_for_a_card_with_more_shared_memory():
    smaller = replace(H100, shared_bytes=16 << 10)
    with emulated(H100), mock.patch.object(runtime(), "card", smaller), pytest.raises(Fault, match="shared memory"):
        run(channels=32)


@pytest.mark.parametrize(("card", "has_products"), [("sm_75", False), ("sm_80", True)])
def test_an_older_card_runs_its_own_path(card, has_products):
    listings = []
    with emulated(CARDS[card], on_launch=lambda launch: listings.append(launch.kernel.code)):
        run("conv3x3")
    assert any("HMMA" in code for code in listings) == has_products
