import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pyfuse
from tests.training import own_code

SHARED = {"batch": 2, "log_every": 1, "tensorboard": False, "device": "cpu"}
TINY = {"preset": "plain", "steps": 4, "crop": 16, "options": {"width": 4, "depth": 1}}
OWN = {"model": f"{own_code.__file__}:Net", "loss": f"{own_code.__file__}:loss", "steps": 4, "crop": 16}
RECIPES = {
    "plain": TINY | {"accumulate": 2},
    "default": {"steps": 3, "crop": 42, "options": TINY["options"]},
    "bcmfifuse": TINY | {"weights": {"triplet": 1, "reconstruction": 5}},
    "gan": {"steps": 2, "preset": "gan-luma", "options": {"width": 2}},
    "own": OWN,
}

# One launch serves every recipe, since starting the processes takes longer than these runs.
TRAINS = """
import ast, sys
from pyfuse import train
from pyfuse.distributed import join_cluster

with join_cluster():
    for name, settings in ast.literal_eval(sys.argv[3]).items():
        train(sys.argv[1], output=f"{sys.argv[2]}/{name}", **settings)
"""

# Copies a run's folder half way through, and then resumes the copy. Forking spares each process its imports.
RESUMES_A_COPY = """
import ast, shutil, sys
import torch
from pyfuse import train

def work(rank):
    def copy_half_way(line):
        if line.startswith("step 2/"):
            shutil.copytree(whole, whole + "-copy")

    torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=rank, world_size=3)
    for name, settings in ast.literal_eval(sys.argv[3]).items():
        whole = f"{sys.argv[2]}/{name}"
        train(sys.argv[1], output=whole, save_every=2, report=copy_half_way, **settings)
        train(sys.argv[1], output=whole + "-copy", **settings)
    torch.distributed.destroy_process_group()

torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports much of torch
torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")
"""


@pytest.fixture
def one_thread():
    """As under torchrun: the thread count decides the order of some sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def torchrun(processes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    addresses = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *addresses]


def output_of(script, data, folder, names, launcher=()):
    Path(folder, "script.py").write_text(script)
    arguments = [folder / "script.py", data, folder, repr({name: SHARED | RECIPES[name] for name in names})]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, *arguments]
    result = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_two_processes_match_one_that_accumulates_their_batches(tmp_path, large_pairs, table, one_thread):
    assert output_of(TRAINS, large_pairs, tmp_path, RECIPES, torchrun(2)).count("Finished") == len(RECIPES)
    for name, recipe in RECIPES.items():
        accumulate, folders = recipe.get("accumulate", 1), (tmp_path / name, tmp_path / f"{name}-alone")
        pyfuse.train(large_pairs, output=folders[1], **SHARED | recipe | {"accumulate": 2 * accumulate})
        for two, one in zip(*(table(folder / "train.csv") for folder in folders), strict=True):
            assert two == pytest.approx(one, rel=1e-4), name
        # Parameters only: batch norm's running statistics come from the first process's batches.
        code = [recipe["model"]] if "model" in recipe else []
        two, one = (
            dict(pyfuse.load_model(*code, folder / "last.safetensors").named_parameters()) for folder in folders
        )
        # Two gradients add alike in any order, but four do not.
        torch.testing.assert_close(two, one, rtol=0, atol=0 if accumulate == 1 else 2e-5)


def test_three_processes_resume_bit_for_bit(tmp_path, pairs, tensor_bytes):
    names = ["bcmfifuse", "own"]
    assert output_of(RESUMES_A_COPY, pairs, tmp_path, names).count("Resuming at step 2 of 4") == 2
    for name in names:
        assert tensor_bytes(tmp_path / f"{name}-copy/last.safetensors") == tensor_bytes(
            tmp_path / name / "last.safetensors"
        )
