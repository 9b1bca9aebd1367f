// Lets an op whose channels are independent take any number of them, a Stream's worth at a time.
#pragma once

#include "cuda/stream.h"

namespace pyfuse::cuda {

// A range of channels.
struct Slice {
  int first, count;

  // The channels are axis 1 of a map or of an (N, C) array, and axis 0 of a vector.
  Array of(Array array, int axis = 1) const {
    if (!array) return array;
    array.data = address(array, first * array.stride[axis]), array.size[axis] = count;
    return array;
  }
};

// Calls `body(slice, dense, T{})` for each slice. Where there are several, `dense` copies each one apart and back.
template <class Body>
void for_each_slice(int channels, Type type, const Context& context, Body body) {
  constexpr int kMax = kWarpSize * kChunk;
  for (int first = 0; first < channels; first += kMax) {
    Dense dense(type, context);
    with_type(type, [&](auto format) { body(Slice{first, std::min(kMax, channels - first)}, dense, format); });
    dense.finish();
  }
}

}  // namespace pyfuse::cuda
