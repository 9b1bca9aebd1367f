// A tensor as kernels see it: a pointer, sizes and strides.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PYFUSE_SHARED __host__ __device__ __forceinline__
#else
#define PYFUSE_SHARED inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define PYFUSE_UNROLL _Pragma("unroll")
#define PYFUSE_KEEP_LOOP _Pragma("unroll 1")
#elif defined(PYFUSE_ISA)
#define PYFUSE_UNROLL _Pragma("GCC unroll 32")
#define PYFUSE_KEEP_LOOP _Pragma("GCC unroll 1")
#else
#define PYFUSE_UNROLL
#define PYFUSE_KEEP_LOOP
#endif

namespace pyfuse {

using Index = int64_t;

enum class Type { kFloat32, kFloat16, kBFloat16, kByte, kFloat64 };

// Up to four dimensions; those that a tensor lacks come last, with size 1. An unused array has no data.
struct Array {
  void* data;
  Index size[4];
  Index stride[4];
  Type type;

  PYFUSE_SHARED explicit operator bool() const { return data != nullptr; }
  PYFUSE_SHARED Index batch() const { return size[0]; }
  PYFUSE_SHARED int channels() const { return static_cast<int>(size[1]); }
  PYFUSE_SHARED Index height() const { return size[2]; }
  PYFUSE_SHARED Index width() const { return size[3]; }
  PYFUSE_SHARED Index pixels() const { return size[2] * size[3]; }

  PYFUSE_SHARED Index offset(Index n, Index c = 0, Index y = 0, Index x = 0) const {
    return n * stride[0] + c * stride[1] + y * stride[2] + x * stride[3];
  }
  template <class T = float>
  PYFUSE_SHARED T* at(Index n, Index c = 0, Index y = 0, Index x = 0) const {
    return static_cast<T*>(data) + offset(n, c, y, x);
  }
};

template <class T>
PYFUSE_SHARED constexpr T ceil_div(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
PYFUSE_SHARED constexpr T round_up(T value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Replicate padding: the nearest coordinate inside [0, size).
PYFUSE_SHARED Index nearest(Index coordinate, Index size) {
  return coordinate < 0 ? 0 : coordinate >= size ? size - 1 : coordinate;
}

template <class T>
PYFUSE_SHARED T minimum(T a, T b) {
  return a < b ? a : b;
}

template <class T>
PYFUSE_SHARED T maximum(T a, T b) {
  return a > b ? a : b;
}

}  // namespace pyfuse
