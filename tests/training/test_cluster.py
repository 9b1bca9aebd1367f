from contextlib import contextmanager

import pytest
import torch

from pyfuse.distributed import Cluster, join_cluster
from pyfuse.errors import InputError
from pyfuse.training import trainer


@pytest.mark.parametrize("world_size", [1, 3, 9])
def test_each_item_falls_to_one_rank(monkeypatch, world_size):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    shares = []
    for number in range(world_size):
        monkeypatch.setenv("RANK", str(number))
        shares.append(Cluster.from_environment().share(range(7)))
    assert sorted(item for share in shares for item in share) == list(range(7))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize("number", ["2", "-1", "first"])
def test_a_rank_outside_the_job_is_named(monkeypatch, number):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", number)
    with pytest.raises(InputError, match=f"RANK={number}, WORLD_SIZE=2"):
        Cluster.from_environment()


def test_a_callers_own_group_works_on_the_card_of_its_rank(monkeypatch):
    current = [0]

    @contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    for name, value in {"is_initialized": True, "get_rank": 3, "get_world_size": 4}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current[-1])
    monkeypatch.setattr(trainer, "choose_device", lambda name: torch.device("cuda:0"))
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with join_cluster("cuda:3"):
        assert current[-1] == 3
        assert (trainer._device("auto").index, trainer._device("cuda:0").index) == (3, 0)
    assert current == [0]
