"""`pyfuse eval` in two real processes, joined by gloo on the loopback interface."""

import json
import multiprocessing
import os
import re
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pyfuse.cli import main
from pyfuse.metrics.reading import Sources

OPTIONS = ["-m", "ours", "--metrics", "EN,MSE,CC", "--pictures", "3"]


def run_rank(root, variables):
    """Prints to files, and logs the pictures that it scores. The second rank may crash on them."""
    os.environ.update(variables)
    rank = variables["RANK"]

    def read(sources, path, *rest, real=Sources.read_fused):
        with Path(f"read{rank}.log").open("a") as log:
            print(path, file=log)
        if rank == "1" and "CRASH" in variables:
            raise MemoryError
        return real(sources, path, *rest)

    Sources.read_fused = read
    sys.stdout, sys.stderr = (Path(f"{stream}{rank}.log").open("w") for stream in ("out", "err"))  # noqa: SIM115
    main(["eval", root, "-o", "two", *OPTIONS])


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    """More pairs than one round takes. The first, which the report would show, has a broken result."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for folder in ("set/ir", "set/vi", "ours"):
        Path(folder).mkdir(parents=True)
        for index in range(19):
            Image.fromarray(random.integers(256, size=(16, 16), dtype=np.uint8)).save(f"{folder}/{index:02}.png")
    for index in (0, 7):
        Path(f"ours/{index:02}.png").write_bytes(b"broken")


def two_ranks(roots, **variables):
    """Started as torchrun starts them on two machines, where no launcher would stop one that hangs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables |= {
        "TORCHELASTIC_RUN_ID": "test",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pyfuse.evaluation"])  # or every rank of every test would import torch
    ranks = [context.Process(target=run_rank, args=(x, variables | {"RANK": str(n)})) for n, x in enumerate(roots)]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(120)
        return [(*(Path(f"{x}{n}.log").read_text() for x in ("out", "err")), r.exitcode) for n, r in enumerate(ranks)]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_ranks_split_the_pairs_and_write_what_one_does(capsys):
    (printed, errors, status), (other_printed, other_errors, other_status) = two_ranks(["set", "set"])
    with pytest.raises(SystemExit):
        main(["eval", "set", "-o", "one", *OPTIONS])
    alone = capsys.readouterr()

    assert (status, other_status) == (1, 0)
    assert alone.out.replace("Wrote one", "Wrote two") in printed
    assert re.findall("error: .*", errors) == alone.err.splitlines()
    assert "Wrote" not in other_printed
    assert "error: " not in other_errors
    for file in Path("one").iterdir():
        assert Path("two", file.name).read_bytes() == file.read_bytes()
    assert json.loads(Path("two/results.json").read_text())["problems"]
    assert [len(Path(f"read{rank}.log").read_text().split()) for rank in (0, 1)] == [10, 9]


def test_a_rank_that_lacks_the_files_tells_the_other():
    for _, errors, status in two_ranks(["set", "absent"]):
        assert (status, re.findall("error: .*", errors)) == (1, ["error: absent: no such folder"])


def test_a_rank_that_crashes_ends_the_other():
    assert [status for *_, status in two_ranks(["set", "set"], CRASH="1")] == [1, 1]
    assert not any(Path("two").iterdir())
