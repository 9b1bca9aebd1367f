// The backward pass of one convolution, which HPDCB shares for its 3x3 branch.
#pragma once

#include "cuda/padding.h"

namespace pyfuse::cuda {

// A convolution's input: `map` plus any `skip`, or else a `picture` of under kChunk channels.
struct Features {
  Map map, skip = {};
  Array picture = {};
};

// The gradient of a convolution's result, and what says how much of it passed the activation.
struct Upstream {
  Map map;
  Array picture = {};  // in place of `map`, without an activation
  Map activated = {};  // the result of a leaky ReLU
  float slope = 1;
  Map active = {};  // bytes whose bit 0 is set where a ReLU let the gradient through
};

// The maps are of `type`. It writes whichever of `grad_x` and `grad_conv` are wanted, and leaves the fold of `grad_x`
// to the caller.
void convolution_backward(Type type, const Features& x, const Array& weight, int dilation, const Upstream& grad,
                          const PaddedGradient& grad_x, const Conv& grad_conv, const Context& context);

}  // namespace pyfuse::cuda
