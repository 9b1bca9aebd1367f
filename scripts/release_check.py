"""Installs the committed sources as a stranger would, and runs the CPU kernels under sanitizers.

python -m scripts.release_check WORK_FOLDER [installs] [sanitizers]
"""

import argparse
import fnmatch
import os
import platform
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
(OLDEST_TORCH,) = (line.removeprefix("torch>=") for line in PROJECT["dependencies"] if line.startswith("torch>="))
CI_TORCH = "2.16.0"
KERNEL_TESTS = "match_the_reference or strides or stride_zero or nan_in or thread_count or luma"


def run(*command: object, cwd: Path, **environment: str) -> None:
    print("+", *command, flush=True)
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(list(map(str, command)), cwd=cwd, env=inherited | environment, check=True)


def python_with(requirement: str, environment: Path) -> Path:
    python = environment / "bin" / "python"
    if not python.exists():
        run(sys.executable, "-m", "venv", environment, cwd=environment.parent)
    run(python, "-m", "pip", "install", "-q", requirement, cwd=environment.parent)
    return python


def python_with_torch(version: str, work: Path) -> Path:
    return python_with(f"torch=={version}", work / f"torch-{version}")


def wheel_of(source: object, folder: Path, **environment: str) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    pip = sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-cache-dir"
    run(*pip, "-w", folder, source, cwd=folder.parent, **environment)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(python: Path, wheel: Path) -> None:
    run(python, "-m", "pip", "uninstall", "-qy", "pyfuse", cwd=wheel.parent)
    run(python, "-m", "pip", "install", "-q", wheel, cwd=wheel.parent)


def built_wheels(work: Path) -> Iterator[tuple[Path, bool]]:
    """From an sdist and from a git URL, each without nvcc and with it, and whether it was there."""
    clone = work / "clone"  # a working tree's leftovers could hide what the manifest lacks
    shutil.rmtree(clone, ignore_errors=True)
    run("git", "clone", "-q", ROOT, clone, cwd=work)
    run(python_with("build", work / "builder"), "-m", "build", "-q", "--sdist", clone, cwd=work)
    (sdist,) = (clone / "dist").iterdir()
    for name, source in (("sdist", sdist), ("git", f"git+{clone.as_uri()}")):
        # With PYFUSE_CUDA empty, the build looks for nvcc as it does for a user.
        yield wheel_of(source, work / f"{name}-cpu", PYFUSE_CUDA="", CUDACXX=str(work / "no-nvcc")), False
        yield wheel_of(source, work / f"{name}-cuda", PYFUSE_CUDA="", TORCH_CUDA_ARCH_LIST="9.0"), True


def check_contents(wheel: Path, with_cuda: bool) -> None:
    with ZipFile(wheel) as archive:
        names = archive.namelist()
    expected = {"pyfuse/py.typed": True, "*/LICENSE": True, "_pyfuse_native.*": True, "_pyfuse_cuda.*": with_cuda}
    for pattern, wanted in expected.items():
        if bool(fnmatch.filter(names, pattern)) != wanted:
            raise SystemExit(f"{wheel} {'lacks' if wanted else 'holds'} {pattern}")


def installs(work: Path) -> None:
    """On the oldest Python, every wheel serves both the oldest torch and CI's."""
    if not platform.python_version().startswith(f"{OLDEST_PYTHON}."):
        raise SystemExit(f"run this with Python {OLDEST_PYTHON}, the oldest that pyproject.toml allows")
    pythons = [python_with_torch(torch, work) for torch in (OLDEST_TORCH, CI_TORCH)]
    for wheel, with_cuda in built_wheels(work):
        check_contents(wheel, with_cuda)
        for python in pythons:
            install(python, wheel)
            for command in ("doctor", "demo"):
                run(python.with_name("pyfuse"), command, cwd=work, PYFUSE_BACKEND="native")
            if with_cuda:
                run(python, "-c", "import _pyfuse_cuda", cwd=work)
    # The tests' packages come last, or they could stand in for a dependency that is not declared.
    run(pythons[0], "-m", "pip", "install", "-q", "pytest", "scipy", "scikit-image", "pytorch-msssim", cwd=work)
    quick = "tests/nn", "tests/losses", "tests/metrics/test_values.py", "tests/training/test_objectives.py"
    run(pythons[0], "-m", "pytest", "-q", "-k", "not emulated", *quick, "tests/training/test_resume.py", cwd=ROOT)


def sanitizers(work: Path) -> None:
    """Kernels' scratch memory comes in large pieces, so AddressSanitizer guards tensors and stacks but not that."""
    python = python_with_torch(CI_TORCH, work)
    run(python, "-m", "pip", "install", "-q", "pytest", cwd=work)
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    install(python, wheel_of(ROOT, work / "sanitized", PYFUSE_CUDA="0", CXXFLAGS=flags, CMAKE_BUILD_TYPE="MinSizeRel"))
    libraries = (
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    files = (f"tests/ops/test_{name}.py" for name in ("checklist", "luma"))
    tests = *files, "--every-case", "-k", f"({KERNEL_TESTS}) and not emulated"
    sanitized = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    run(python, "-m", "pytest", "-qxs", "-r", "f", *tests, cwd=ROOT, **sanitized)


def main() -> None:
    parts = {"installs": installs, "sanitizers": sanitizers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new folder, or one from an earlier check")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts:
        parts[name](arguments.work.resolve())


if __name__ == "__main__":
    main()
