"""The commands that make up a run, on a GPU and in a rehearsal."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "build" / "wheels"
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
Command = tuple[str | Path, ...]


@dataclass
class Part:
    name: str
    command: Command
    ends_by: float
    """Seconds from the start of the run, so that what one part saves goes to the next."""
    environment: dict[str, str] = field(default_factory=dict)
    report: Path | None = None
    """JUnit XML or JSON that the command writes."""


def _installing(site: Path) -> Command:
    """An offline machine cannot get a newer Python than the one that its torch came with."""
    offline = "--no-index", "--no-deps", "--ignore-requires-python"
    return (*PIP, "install", *offline, "--no-compile", "--no-cache-dir", "--target", site)


def wheels(site: Path) -> Part:
    return Part("wheels", (*_installing(site), *sorted(WHEELS.glob("*.whl"))), 30)


def build(site: Path, rehearse: bool) -> Part:
    # An empty list means the visible GPUs. Line numbers make the sanitizers' reports readable and cost no speed.
    settings = {"PYFUSE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "9.0" if rehearse else "", "CUDAFLAGS": "-lineinfo"}
    return Part("build", (*_installing(site), "--verbose", "--no-build-isolation", ROOT), 170, settings)


def _gpu_test_files() -> list[Path]:
    """Only these are collected, since the other tests need packages that a GPU machine may lack."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    takes_a_gpu = re.compile("cuda_device|autocast_device").search
    return [file for file in files if file.parent.name == "ops" or takes_a_gpu(file.read_text())]


def checks(scratch: Path, rehearse: bool) -> list[Part]:
    """They run side by side. A rehearsal has a pretend GPU for the tests, and the interpreter for the sanitizers."""

    def tests(name: str, *selection: str, wrapper: Command = (), **environment: str) -> Part:
        report = scratch / f"{name}.xml"
        options = ("-v", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", f"--junitxml={report}")
        command = (*wrapper, sys.executable, "-m", "pytest", *_gpu_test_files(), *selection, *options)
        return Part(name, command, 270, {"OMP_NUM_THREADS": "1" if rehearse else "2", **environment}, report)

    def sanitized(tool: str, **environment: str) -> Part:
        wrapper = ("compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=pyfuse")
        return tests(tool, "-m", "gpu and quick", wrapper=wrapper, **environment)

    if rehearse:
        return [
            tests("checklist", "-m", "gpu", "--pretend-gpu"),
            tests("memcheck", "--every-case", "-m", "quick", "-k", "emulated and not single"),
            tests("racecheck", "--every-case", "-m", "quick", "-k", "emulated_single"),
        ]
    # Inside the pools of torch's allocator, a read past a tensor would go unseen.
    memcheck = sanitized("memcheck", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    return [tests("checklist", "-m", "gpu"), memcheck, sanitized("racecheck")]


def jobs(scratch: Path, rehearse: bool) -> Part:
    report = scratch / "jobs.json"
    command = (sys.executable, "-m", "benchmarks.gpu.jobs", *(["--rehearse"] * rehearse), "--json", report)
    return Part("jobs", command, 360, report=report)


def _benchmarking(rehearse: bool) -> Command:
    return (sys.executable, "-m", "benchmarks.gpu", *(["--rehearse"] * rehearse))


def precompile(rehearse: bool) -> Part:
    """Compiling the rivals takes minutes and needs no kernel of ours, so it runs beside the build and the checks."""
    return Part("precompile", (*_benchmarking(rehearse), "--precompile"), 240, {"TORCHINDUCTOR_COMPILE_THREADS": "4"})


def benchmarks(scratch: Path, rehearse: bool) -> Part:
    report = scratch / "benchmarks.json"
    return Part("benchmarks", (*_benchmarking(rehearse), "--json", report), 555, report=report)
