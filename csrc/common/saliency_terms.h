// Saliency and the intensity loss, at one pixel. pyfuse/ops/loss_terms.py has their definitions.
#pragma once

#include "common/ops.h"

namespace pyfuse {

// The nearest of 256 levels, as a whole float. A NaN gives 0, so the result is always a safe index.
template <class T>
PYFUSE_SHARED T grey_level(T v) {
  constexpr float kTop = Saliency::kLevels - 1, kRounder = 12582912.f;  // adding 1.5 * 2^23 drops the fraction
  const T scaled = v * kTop, floored = scaled > T{} ? scaled : T{};
  return ((floored < kTop ? floored : T{} + kTop) + kRounder) - kRounder;
}

// Each level's summed distance to all pixels, rescaled to 0-1 over the levels that occur.
template <class Count>
PYFUSE_SHARED void saliency_table(const Count* counts, float* table) {
  Index total = 0, to_black = 0, low = INT64_MAX, high = 0;
  for (int level = 0; level < Saliency::kLevels; ++level)
    total += counts[level], to_black += level * Index(counts[level]);
  // One level up, the pixels at or below the last are each one further away, and the others one nearer.
  const auto for_each_distance = [&](auto body) {
    Index distance = to_black, below = 0;
    for (int level = 0; level < Saliency::kLevels; ++level) {
      body(level, distance);
      below += counts[level], distance += below - (total - below);
    }
  };
  for_each_distance([&](int level, Index distance) {
    if (counts[level] && distance < low) low = distance;
    if (counts[level] && distance > high) high = distance;
  });
  const float span = high > low ? float(high - low) : 1.f;
  for_each_distance([&](int level, Index distance) { table[level] = float(distance - low) / span; });
}

// `pixel` holds fused, ir, vi and the two saliencies. The loss is the square of the result.
template <class T>
PYFUSE_SHARED T intensity_error(const T* pixel, float floor) {
  const T vi_weight = (pixel[4] + floor) / (pixel[4] + pixel[3] + 2.f * floor);
  return pixel[0] - pixel[1] - vi_weight * (pixel[2] - pixel[1]);
}

}  // namespace pyfuse
