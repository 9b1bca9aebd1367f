// A shrunk model's mix at one pixel. pyfuse/ops/blocks.py has the definition. T is a float or a vector of floats.
#pragma once

#include "common/pointwise.h"

namespace pyfuse {

constexpr int kChanges = 3;  // of the infrared gain, of the visible gain, and of the offset

// Along one axis, the two blocks whose centres a pixel lies between, and the second one's share.
struct Between {
  int first, second;
  float share;

  PYFUSE_SHARED Between(int pixel, int side, int blocks) {
    const int halves = 2 * pixel + 1 > side ? 2 * pixel + 1 - side : 0;
    first = halves / (2 * side), second = first + 1 < blocks ? first + 1 : first;
    share = float(halves % (2 * side)) / float(2 * side);
  }

  template <class T>
  PYFUSE_SHARED T interpolate(T at_first, T at_second) const {
    return at_first + share * (at_second - at_first);
  }
};

template <class T>
struct Mix {
  T ir, vi, change[kChanges];

  PYFUSE_SHARED T unclamped() const {
    return (change[2] + 0.5f) + (change[0] + 0.5f) * (ir - 0.5f) + (change[1] + 0.5f) * (vi - 0.5f);
  }

  PYFUSE_SHARED T value() const { return unclamped() > 1.f ? T{} + 1.f : relu(unclamped()); }

  // The gradient in each member. The clamp passes it at exactly 0 and 1.
  PYFUSE_SHARED Mix gradients(T grad) const {
    const T passed = unclamped() > 1.f ? T{} : unclamped() < 0.f ? T{} : grad;
    return {
        passed * (change[0] + 0.5f), passed * (change[1] + 0.5f), {passed * (ir - 0.5f), passed * (vi - 0.5f), passed}};
  }
};

}  // namespace pyfuse
