// The luma of one 8-bit pixel, and the change to it. pyfuse/ops/luma.py has the definitions.
#pragma once

#include "common/array.h"

namespace pyfuse {

// In levels, 0-255.
template <int Channels, class Sample>
PYFUSE_SHARED float luma_of(const Sample* pixel) {
  if constexpr (Channels == 1) {
    return pixel[0];
  } else {
    return float(pixel[0]) * 0.299f + float(pixel[1]) * 0.587f + float(pixel[2]) * 0.114f;
  }
}

// How many levels take `luma` to `wanted`, which is clamped to 0-1. T is a float or a vector of floats.
template <class T>
PYFUSE_SHARED T luma_change(T luma, T wanted) {
  const T low = wanted > 0.f ? wanted : T{};
  return (low < 1.f ? low : T{} + 1.f) * 255.f - luma;
}

}  // namespace pyfuse
