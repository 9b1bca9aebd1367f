// What HPDCB's forward and backward kernels share.
#pragma once

#include "cuda/conv3x3.h"

namespace pyfuse::cuda {

constexpr int kBranches = Hpdcb::kBranches, kHpdcbHalo = kBranches;  // branch i has dilation i + 1

// The least shared memory with which the backward kernels run.
int min_hpdcb_backward_bytes(const Card& card, Type type, int channels);

}  // namespace pyfuse::cuda
