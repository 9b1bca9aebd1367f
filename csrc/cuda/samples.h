// What the metrics' kernels share: bytes, floats or doubles read as doubles, and sums of those.
#pragma once

#include "cuda/patches.h"
#include "cuda/reduce.h"

namespace pyfuse::cuda {

constexpr int kMetricSide = 16;  // of a tile, with one thread for each pixel

PYFUSE_DEVICE double read_sample(const Array& array, Index offset) {
  if (array.type == Type::kByte) return static_cast<const uint8_t*>(array.data)[offset];
  return array.type == Type::kFloat32 ? static_cast<const float*>(array.data)[offset]
                                      : static_cast<const double*>(array.data)[offset];
}

// The whole block copies a rectangle of all three images, divided by `divisor`, with zeros outside them.
PYFUSE_DEVICE void copy_samples(const Array& images, Index image, const Rect& rect, double divisor, double* to) {
  for (int i = thread_number(); i < 3 * rect.pixels(); i += kThreads) {
    const int y = rect.top + i / rect.width % rect.height, x = rect.left + i % rect.width;
    const bool inside = y >= 0 && y < images.height() && x >= 0 && x < images.width();
    const double sample = inside ? read_sample(images, images.offset(image, i / rect.pixels(), y, x)) : 0.;
    to[i] = divisor == 1 ? sample : sample / divisor;
  }
}

// Adds up each term over the block's real pixels, into its part of [block][term]. `spare` holds Count * kThreads.
template <int Count>
PYFUSE_DEVICE void write_term_parts(const double (&terms)[Count], bool real, double* spare, double* parts) {
  const int thread = thread_number();
  PYFUSE_UNROLL
  for (int i = 0; i < Count; ++i) spare[i * kThreads + thread] = real ? terms[i] : 0.;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    for (int i = 0; thread < half && i < Count; ++i)
      spare[i * kThreads + thread] += spare[i * kThreads + thread + half];
  }
  for (int i = 0; thread == 0 && i < Count; ++i) parts[Index{blockIdx.x} * Count + i] = spare[i * kThreads];
}

struct DoubleSink {
  Array sums;

  PYFUSE_DEVICE void operator()(Index image, int term, double total) const { *sums.at<double>(image, term) = total; }
};

}  // namespace pyfuse::cuda
