// Plain types that the CUDA kernels, their launches and their bindings share.
#pragma once

#include <cstddef>
#include <functional>

#include "common/ops.h"

namespace pyfuse::cuda {

constexpr int kThreads = 256, kWarpSize = 32, kWarps = kThreads / kWarpSize;
constexpr int kDefaultSharedBytes = 48 << 10;
constexpr unsigned kAllLanes = 0xffffffff;

// The types of maps, and how products of them are computed. Sums are float32 in all four.
struct Fp32 {
  static constexpr Type kType = Type::kFloat32;
  static constexpr int kBytes = 4;
};
struct Tf32 {
  static constexpr Type kType = Type::kFloat32;
  static constexpr int kBytes = 4;
};
struct Fp16 {
  static constexpr Type kType = Type::kFloat16;
  static constexpr int kBytes = 2;
};
struct Bf16 {
  static constexpr Type kType = Type::kBFloat16;
  static constexpr int kBytes = 2;
};

struct Card {
  int multiprocessors;
  int shared_bytes;     // the most that one block may ask for
  bool tensor_cores;    // those of sm_80 and later
  int resident_blocks;  // the most that a multiprocessor holds at once
};

struct Blocks {
  Index x, y = 1;
};

struct Context {
  int device;
  void* stream;
  Card card;
  bool allow_tf32;
  std::function<void*(size_t)> allocate;  // from torch's allocator, for launches on this stream

  template <class T = float>
  T* workspace(Index count) const {
    return static_cast<T*>(allocate(size_t(count) * sizeof(T)));
  }
};

Card describe_card(int device);

// Whether the card's shared memory holds HPDCB's fused kernels, forward and backward, at this width.
bool hpdcb_fits(const Card& card, Type type, int channels);

}  // namespace pyfuse::cuda
