import pytest

from pyfuse.distributed import Cluster
from pyfuse.errors import InputError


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
