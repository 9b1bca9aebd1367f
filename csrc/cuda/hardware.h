// The CUDA runtime as the kernels use it: describing a card, and launching on it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/basics.h"

#define PYFUSE_DEVICE __device__ __forceinline__

namespace pyfuse::cuda {

// The block's dynamic shared memory, aligned to 16 bytes.
PYFUSE_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

PYFUSE_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
PYFUSE_DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }
PYFUSE_DEVICE float from_half(uint32_t low_bits) { return __half2float(__ushort_as_half(uint16_t(low_bits))); }

// Two floats in one word, the first in its low half, each rounded to the nearest and on a tie to even.
PYFUSE_DEVICE uint32_t pack(Fp16, float first, float second) {
  const __half2_raw pair = __floats2half2_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16;
}
PYFUSE_DEVICE uint32_t pack(Bf16, float first, float second) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16;
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

template <class Unused>
__global__ void probe() {}

// Throws if the driver is too old, or if none of the compiled architectures suits the card.
inline Card query_card(int device) {
  Card card{};
  cudaFuncAttributes compiled;
  check(cudaSetDevice(device));
  check(cudaFuncGetAttributes(&compiled, probe<void>));
  check(cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaDeviceGetAttribute(&card.resident_blocks, cudaDevAttrMaxBlocksPerMultiprocessor, device));
  card.tensor_cores = compiled.ptxVersion >= 80;
  return card;
}

template <class Kernel>
void prepare(Kernel kernel, int shared_bytes, const Context& context) {
  check(cudaSetDevice(context.device));
  // Always the card's limit, so that two host threads never lower it under each other's launch.
  if (shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, context.card.shared_bytes));
  }
}

// How many blocks of a kernel the whole card runs at once.
template <class Kernel>
int resident_blocks(Kernel kernel, int shared_bytes, const Context& context) {
  int each = 0;
  prepare(kernel, shared_bytes, context);
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, kThreads, shared_bytes));
  return std::clamp(each, 1, context.card.resident_blocks) * context.card.multiprocessors;
}

// Runs blocks of kThreads threads on the context's device and stream, without waiting for them.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, Blocks blocks, int shared_bytes, const Context& context, const Arguments&... arguments) {
  if (blocks.x > INT32_MAX) throw std::runtime_error("CUDA: the input needs more blocks than a grid holds");
  prepare(kernel, shared_bytes, context);
  kernel<<<dim3(unsigned(blocks.x), unsigned(blocks.y)), kThreads, shared_bytes,
           static_cast<cudaStream_t>(context.stream)>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace pyfuse::cuda
