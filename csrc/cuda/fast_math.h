// The special function unit's approximations, without the range checks of CUDA's intrinsics. A denormal number counts
// as zero, and a NaN passes.
#pragma once

#include "cuda/elements.h"

namespace pyfuse::cuda {

PYFUSE_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

PYFUSE_DEVICE float fast_exp(float x) {
  x *= float(M_LOG2E);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

PYFUSE_DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

}  // namespace pyfuse::cuda
