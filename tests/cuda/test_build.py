"""The build finds nvcc or does without, picks its architectures, and refuses kernels that use local memory."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")


def find_tool(name):
    """Prefers the one that the `test` extra installed."""
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    return found or pytest.skip(f"{name} is not installed")


def cmake(*arguments, **environment):
    settings = ("PYFUSE_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDACXX")
    inherited = {name: value for name, value in os.environ.items() if name not in settings}
    command = [find_tool("cmake"), *arguments]
    return subprocess.run(
        command, env=inherited | environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def configure(folder, body="", **environment):
    (folder / "CMakeLists.txt").write_text(f"""
cmake_minimum_required(VERSION 3.20)
project(trial LANGUAGES CXX)
include("{ROOT}/scripts/cmake/cuda.cmake")
include("{ROOT}/scripts/cmake/warnings.cmake")
{body}
""")
    ninja = f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}"
    return cmake("-S", folder, "-B", folder / "build", "-GNinja", ninja, **environment)


def fake_program(path, output, status=0):
    path.write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("listed", "visible", "chosen"),
    [
        ("", None, "75;80;90"),
        ("", "8.6\n8.6\n7.5", "75;86"),
        ("", "12.0", "90"),
        ("", "6.1", "75;80;90"),
        ("6.0 7.0;8.9 9.0a+PTX", "8.6", "70;89;90"),
        ("Turing;Hopper", None, "75;90"),
    ],
)
def test_architectures(tmp_path, listed, visible, chosen):
    nvcc = fake_program(tmp_path / "nvcc", "sm_60 sm_61 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90")
    fake_program(tmp_path / "nvidia-smi", visible or "NVML library version: 580.1", status=0 if visible else 9)
    (tmp_path / "choose.cmake").write_text(f"""
cmake_minimum_required(VERSION 3.20)
include("{ROOT}/scripts/cmake/cuda_architectures.cmake")
choose_cuda_architectures("{nvcc}" chosen)
message("<${{chosen}}>")
""")
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert f"<{chosen}>" in cmake("-P", tmp_path / "choose.cmake", TORCH_CUDA_ARCH_LIST=listed, PATH=path).stdout


@pytest.mark.parametrize(
    ("banner", "obstacle"),
    [(None, "no nvcc was found"), ("release 11.7,", "nvcc 11.7 is older"), ("release 12.4,", "cannot compile")],
)
def test_an_unusable_nvcc_stops_only_a_build_that_insists(tmp_path, banner, obstacle):
    nvcc = fake_program(tmp_path / "nvcc", banner) if banner else str(tmp_path / "absent")
    result = configure(tmp_path, CUDACXX=nvcc)
    assert result.returncode == 0 and obstacle in result.stdout, result.stdout
    result = configure(tmp_path, CUDACXX=nvcc, PYFUSE_CUDA="1")
    assert result.returncode != 0 and "PYFUSE_CUDA is 1, but" in result.stdout


def test_cuda_stays_off_when_cmake_runs_again(tmp_path):
    for environment in ({"PYFUSE_CUDA": "0"}, {}):
        assert "without the CUDA kernels: PYFUSE_CUDA is 0" in configure(tmp_path, **environment).stdout


def table_kernel(size, index, bounds=""):
    return f"""
__global__ void {bounds} kernel(volatile float* x) {{
  float table[{size}];
  _Pragma("unroll") for (int i = 0; i < {size}; ++i) table[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < {size}; ++i) x[i] = table[{index}];
}}"""


@needs_nvcc
def test_a_strict_build_refuses_local_memory_and_warnings(tmp_path):
    sources = {
        "sound": (table_kernel(64, "63 - i"), None),
        "spill": (table_kernel(200, "199 - i", "__launch_bounds__(1024)"), "Registers are spilled"),
        "stack": (table_kernel(64, "int(x[i])"), "Local memory used"),
        "device": ("__global__ void kernel() { int idle; }", "never referenced"),
        "host": ("int host(int idle) { return 0; }", "-Werror=unused-parameter"),
    }
    for name, (source, _) in sources.items():
        (tmp_path / f"{name}.cu").write_text(source)
    body = "\n".join(f"add_library({name} OBJECT {name}.cu)" for name in sources)
    result = configure(tmp_path, body, PYFUSE_CUDA="1", PYFUSE_WARNINGS_AS_ERRORS="1", TORCH_CUDA_ARCH_LIST="8.0")
    assert result.returncode == 0, result.stdout
    for name, (_, complaint) in sources.items():
        result = cmake("--build", tmp_path / "build", "--target", name)
        assert (result.returncode != 0 and complaint in result.stdout) if complaint else not result.returncode, name
