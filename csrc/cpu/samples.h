// What the metrics' kernels share: vectors of doubles, and rows of bytes, floats or doubles read as those.
#pragma once

#include "common/doubles.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {

constexpr int kDoubles = kLanes / 2;

using Doubles = double __attribute__((vector_size(sizeof(Vec))));
using LaneMask = decltype(Doubles{} < Doubles{});

PYFUSE_INLINE Doubles load(const double* from) {
  Doubles v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

PYFUSE_INLINE void store(double* to, Doubles v) {
  using Unaligned = double __attribute__((vector_size(sizeof v), aligned(8)));
  *reinterpret_cast<Unaligned*>(to) = v;
}

// The columns of the vector that starts at `x`.
PYFUSE_INLINE Doubles columns_from(Index x) {
  Doubles lanes{};
  for (int i = 0; i < kDoubles; ++i) lanes[i] = i;
  return lanes + double(x);
}

inline void read_samples(const Array& array, Index n, Index c, Index y, Index x, Index count, double* __restrict to) {
  const auto copy = [&, step = array.stride[3]](const auto* __restrict from) {
    if (step == 1) {
      for (Index i = 0; i < count; ++i) to[i] = from[i];
    } else {
      for (Index i = 0; i < count; ++i) to[i] = from[i * step];
    }
  };
  if (array.type == Type::kByte && array.stride[3] == 1 && count >= kLanes) {  // compilers widen bytes poorly
    const uint8_t* from = array.at<uint8_t>(n, c, y, x);
    for (Index i = 0; i < count; i += kLanes) {
      using Wide = double __attribute__((vector_size(2 * sizeof(Vec))));
      const Index at = std::min(i, count - kLanes);
      Bytes bytes;
      std::memcpy(&bytes, from + at, sizeof bytes);
      const Wide wide = __builtin_convertvector(widen(bytes), Wide);
      std::memcpy(to + at, &wide, sizeof wide);
    }
    return;
  }
  if (array.type == Type::kByte) return copy(array.at<uint8_t>(n, c, y, x));
  array.type == Type::kFloat32 ? copy(array.at<float>(n, c, y, x)) : copy(array.at<double>(n, c, y, x));
}

// Runs `measure(patch, thread, sums)`, which adds into Count vectors, and writes each image's totals.
template <int Count, class Measure>
void sum_patches(Scratch& scratch, const Grid& grid, int threads, const Array& totals, Measure measure) {
  double* parts = scratch.zeros<double>(Count * grid.count());
  for_each_patch(threads, grid, [&](const Patch& patch, const Patch&, int thread) {
    const Index item = grid.number(patch);
    Doubles sums[Count] = {};
    measure(patch, thread, sums);
    for (int i = 0; i < Count * kDoubles; ++i)
      parts[i / kDoubles * grid.count() + item] += sums[i / kDoubles][i % kDoubles];
  });
  for (Index image = 0; image < grid.images; ++image) {
    for (int i = 0; i < Count; ++i) *totals.at<double>(image, i) = image_total(grid, parts + i * grid.count(), image);
  }
}

}  // namespace pyfuse::PYFUSE_ISA
