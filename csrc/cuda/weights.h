// Convolutions' weights in shared memory, as the right operands of products: a 16x16 square for each tap, each group
// of summed channels and each group of results.
#pragma once

#include "cuda/tile.h"

namespace pyfuse::cuda {

// A square is laid out like a tile with a "pixel" for each result. The extra slot puts the next tap in other banks.
template <class Math>
constexpr int kSquareBytes = (kGroup * kSlots<Math> + 1) * kSlotBytes;

// One convolution's squares, for G groups of channels, as [summed group][result group][tap].
template <class Math, int G>
struct Squares {
  int start, taps;

  PYFUSE_SHARED static constexpr int bytes(int taps) { return G * G * taps * kSquareBytes<Math>; }

  PYFUSE_DEVICE int offset(int tap, int summed, int result) const {
    return start + ((summed * G + result) * taps + tap) * kSquareBytes<Math>;
  }

  PYFUSE_DEVICE Fragment<Math> operand(int tap, int summed, int result) const {
    const int lane = lane_number(), own = (lane / 8 % 2 * kGroup + lane / 16 * 8 + lane % 8) * kSlotBytes;
    Fragment<Math> b;
    PYFUSE_UNROLL
    for (int step = 0; step < b.kSteps; ++step)
      load_matrices(b.word[step], shared_memory() + own, offset(tap, summed, result) + 2 * step * kGroup * kSlotBytes);
    return b;
  }
};

// What to stage. Channels that the weight lacks become zeros.
struct Filter {
  Array weight;
  int start;             // of its Squares
  bool chained = false;  // it multiplies a `rectified_operand`
};

// Where a channel's sums lie in a product, so that each lane holds neighbouring channels.
PYFUSE_DEVICE constexpr int column_of(int channel) { return channel % 4 / 2 * 8 + channel / 4 * 2 + channel % 2; }

// Where a channel's sums come to lie in a `rectified_operand`.
template <class Math>
PYFUSE_DEVICE int chained_place_of(int channel) {
  return Math::kBytes == 2 ? column_of(channel) : channel % 4 * 4 + channel / 4;
}

// Stages G groups of channels, from `first_out` and `first_in` on, each weight times `scale(input channel)`.
// Transposed, the results are the input channels, as for the input's gradient.
//
// Neighbouring threads take neighbouring weights of 16 output channels. `turn` counts the threads that earlier calls
// kept busy, so that the warps share the work of several small filters.
template <class Math, int G, bool Transposed, class Scale>
PYFUSE_DEVICE void stage(const Filter& filter, int first_out, int first_in, unsigned& turn, Scale scale) {
  const Array& weight = filter.weight;
  const unsigned taps = unsigned(weight.pixels()), columns = unsigned(weight.width()), tasks = G * G * kGroup * taps;
  const Squares<Math, G> squares{filter.start, int(taps)};
  PYFUSE_KEEP_LOOP
  for (unsigned task = (thread_number() - turn) % kThreads; task < tasks; task += kThreads) {
    const unsigned pair = task / taps, tap = task - pair * taps, row = (tap >= columns) + (tap >= 2 * columns);
    const int own = pair % kGroup, in_group = pair / kGroup % G, out_group = pair / (kGroup * G);
    const int in = first_in + in_group * kGroup + own, out = first_out + out_group * kGroup;
    const int count = in < weight.channels() ? int(weight.batch()) - out : 0;
    const Index first = weight.offset(out, in, row, tap - row * columns);
    float values[kGroup] = {};
    branch_on_type(weight.type, [&](auto stored) {
      using Stored = decltype(stored);
      const char* from = static_cast<const char*>(weight.data) + first * Stored::kBytes;
      PYFUSE_UNROLL
      for (int i = 0; i < kGroup; ++i, from += weight.stride[0] * Stored::kBytes) {
        if (i < count) values[i] = load_element<Stored>(from);
      }
    });
    const float factor = count > 0 ? scale(in) : 0.f;
    const auto within = [](int summed, int column) {
      return (summed / kPerSlot<Math> * kGroup + column) * kSlotBytes + summed % kPerSlot<Math> * Math::kBytes;
    };
    const int summed = filter.chained ? chained_place_of<Math>(own) : own;
    char* to = shared_memory() + (Transposed ? squares.offset(tap, out_group, in_group) + within(0, column_of(own))
                                             : squares.offset(tap, in_group, out_group) + within(summed, 0));
    PYFUSE_UNROLL
    for (int i = 0; i < kGroup; ++i)
      store_operand<Math>(to + (Transposed ? within(i, 0) : within(0, column_of(i))), values[i] * factor);
  }
  turn += round_up(tasks, kWarpSize);
}

struct Unscaled {
  PYFUSE_DEVICE float operator()(int) const { return 1.f; }
};

// An element of a bias or the like, or zero past its end.
PYFUSE_DEVICE float read_or_zero(const Array& vector, int index) {
  return index < vector.batch() ? read(vector, vector.offset(index)) : 0.f;
}

}  // namespace pyfuse::cuda
