"""Compiles small kernels with nvcc, and runs them on the interpreter."""

from pathlib import Path

import torch

from benchmarks.instructions.interpreter import Launch, execute
from benchmarks.instructions.listing import kernels_in
from benchmarks.instructions.toolchain import cache_for, made_once, run
from tests.ops.targets import skipping_if_unavailable

PRELUDE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

// `in` and `out` are rows of 32 words, one for each lane.
#define PROBE(name) extern "C" __global__ void name(const uint32_t* __restrict__ in, uint32_t* out)
#define IN(row) in[(row) * 32 + threadIdx.x]
#define OUT(row) out[(row) * 32 + threadIdx.x]

template <class To, class From>
__device__ To as(From from) {
  return reinterpret_cast<To&>(from);
}
"""


class Probe:
    """Runs a kernel of the source on `given`, and returns the rows that it wrote."""

    def __init__(self, source):
        def build(path: Path):
            path.with_suffix(".cu").write_text(PRELUDE + source)
            run("nvcc", "-c", "-arch=sm_90", path.with_suffix(".cu"), "-o", path)

        with skipping_if_unavailable():
            binary = cache_for((run("nvcc", "--version") + PRELUDE + source).encode()) / "probes.o"
            self.kernels = kernels_in(made_once(binary, build))

    def __call__(self, name, given, rows=1, dtype=torch.int32, threads=32, more_parameters=b""):
        kernel, tensors = self.kernels[name], (given.contiguous(), torch.zeros(rows, 32, dtype=torch.int32))
        parameters = b"".join(x.data_ptr().to_bytes(8, "little") for x in tensors) + more_parameters
        # Ops also pass empty tensors, whose null pointers must not open any memory.
        allocations = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in (torch.empty(0), *tensors)]
        self.counts = execute(Launch(kernel, (1, 1), threads, kernel.static_shared_bytes, parameters, allocations))
        return tensors[1].view(dtype)


def words(rows):
    return torch.randint(-(2**31), 2**31, (rows, 32), dtype=torch.int32)
