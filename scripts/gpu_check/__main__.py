"""Builds the kernels, runs the checklist and both sanitizers, and times jobs and kernels, in under ten minutes."""

import argparse
import os
import platform
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from scripts.gpu_check import parts
from scripts.gpu_check.runner import Runner

# What a machine with torch, pytest and the usual build tools still lacks.
MISSING_PACKAGES = ("pytorch-msssim", "imagecodecs", "av")
MISSING_WITH_DEPENDENCIES = ("pydantic",)
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")
# A rehearsal has the interpreter's speed and few cores.
REHEARSAL_PATIENCE = 6


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    preparing = commands.add_parser("prepare", help="with a network: download the missing wheels to build/wheels")
    preparing.add_argument("--python", default="3.12", help="the version on the machine that will run")
    running = commands.add_parser("run", help="with a GPU: do everything")
    running.add_argument("--out", type=Path, default=parts.ROOT / "out" / "gpu", help="for results.json and the logs")
    running.add_argument("--rehearse", action="store_true", help="with stand-ins for the GPU; measures nothing")
    return parser.parse_args()


def prepare(python: str) -> int:
    shutil.rmtree(parts.WHEELS, ignore_errors=True)  # two versions of a package would stop the install
    target = [f"--python-version={python}", *(f"--platform={name}" for name in PLATFORMS)]
    download = [*parts.PIP, "download", "--only-binary=:all:", "--dest", parts.WHEELS, *target]
    return (
        subprocess.run([*download, "--no-deps", *MISSING_PACKAGES]).returncode
        or subprocess.run([*download, *MISSING_WITH_DEPENDENCIES]).returncode
    )


def _answer(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown ({error})"


def describe_machine(rehearse: bool) -> dict[str, Any]:
    query = ("nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader")
    return {
        "rehearsal": rehearse,
        "card": "none: this is a REHEARSAL, and holds no measurement" if rehearse else _answer(*query),
        "nvcc": _answer("nvcc", "--version").rpartition("\n")[2],
        "python": platform.python_version(),
        "torch": version("torch"),
    }


def run_parts(runner: Runner, scratch: Path, rehearse: bool) -> None:
    with ThreadPoolExecutor(4) as pool:
        try:
            runner.run(parts.wheels(scratch / "wheels"))
            jobs = [pool.submit(runner.run, parts.precompile(rehearse))]
            runner.run(parts.build(scratch / "built", rehearse))
            jobs += [pool.submit(runner.run, part) for part in parts.checks(scratch, rehearse)]
            for job in jobs:
                job.result()
            for timed in (parts.jobs, parts.benchmarks):  # each with the card to itself
                runner.run(timed(scratch, rehearse))
        finally:
            runner.stop()


def print_summary(runner: Runner, card: str) -> None:
    for name, outcome in runner.outcomes.items():
        if outcome["status"] != "passed":
            ending = runner.log(name).read_text(errors="replace")[-1000:]
            print(f"\nThe end of {runner.log(name)}:\n{ending}")
    print(f"\nCard: {card}\n")
    for name in ("jobs", "benchmarks"):
        lines = runner.log(name).read_text(errors="replace").splitlines()
        print(*(line for line in lines if line.startswith("| ")), "", sep="\n")
    print("; ".join(f"{name} {outcome['status']}" for name, outcome in runner.outcomes.items()))


def run(out: Path, rehearse: bool) -> int:
    out.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(rehearse)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        paths = [str(scratch / "built"), str(scratch / "wheels"), os.environ.get("PYTHONPATH")]
        environment = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
        runner = Runner(out, machine, environment, REHEARSAL_PATIENCE if rehearse else 1)
        run_parts(runner, scratch, rehearse)
    print_summary(runner, machine["card"])
    return int(any(outcome["status"] != "passed" for outcome in runner.outcomes.values()))


if __name__ == "__main__":
    args = parse()
    raise SystemExit(prepare(args.python) if args.command == "prepare" else run(args.out, args.rehearse))
