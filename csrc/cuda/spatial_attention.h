// The first launch of the spatial attention, and what a second one needs to finish its softmax.
#pragma once

#include "cuda/stream.h"

namespace pyfuse::cuda {

// A value for each group of maps. The second is unused where there is one group.
struct alignas(8) PerGroup {
  float first, second;

  PYFUSE_DEVICE PerGroup operator+(const PerGroup& other) const { return {first + other.first, second + other.second}; }
  PYFUSE_DEVICE float operator[](int group) const { return group ? second : first; }
};

PYFUSE_DEVICE PerGroup from_lane(const PerGroup& own, int mask) {
  return {from_lane(own.first, mask), from_lane(own.second, mask)};
}

// Partial sums over each image's positions. Every block that needs their mean adds them up, which saves a launch.
struct PositionSums {
  const PerGroup* parts;  // [image][part]
  int parts_per_image;
  float one_over_pixels;

  // The whole block must call it.
  PYFUSE_DEVICE PerGroup mean(Index image) const {
    __shared__ PerGroup spare[kWarps];
    const PerGroup own = strided_sum(parts + image * parts_per_image, 1, thread_number(), kThreads, parts_per_image);
    const PerGroup total = sum_over_block(own, spare);
    return {total.first * one_over_pixels, total.second * one_over_pixels};
  }

  PYFUSE_DEVICE PerGroup one_over_mean(Index image) const {
    const PerGroup means = mean(image);
    return {fast_reciprocal(means.first), fast_reciprocal(means.second)};
  }
};

// Writes the softmax's numerators, exp(sum of both gates), to `out.shared`, and the gates unless `out` lacks them.
// Returns the numerators' sums.
PositionSums write_numerators(const SpatialAttention::In& in, const SpatialAttention::Out& out, const Context& context);

}  // namespace pyfuse::cuda
