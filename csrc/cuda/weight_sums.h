// A convolution's weight and bias gradients, summed in registers over all the tiles that a block visits.
//
// A tap's gradient is (the output's gradient, shifted)^T * input, summed over the 16 pixels of a row, and the bias's
// is the middle tap's against ones. Each warp holds one 16x16 square of every tap, and takes its turn of the rows.
#pragma once

#include "cuda/convolve.h"

namespace pyfuse::cuda {

constexpr int kWeightSumsBytes = kWarps * kGroup * kGroup * sizeof(float);  // the shared memory that `write_part` needs

// ldmatrix cannot transpose 32-bit values, so lanes load those themselves, in an order that avoids bank conflicts.
// These give the channel in row g + 8 half of a product, and in its column 8 j + n.
PYFUSE_DEVICE int row_channel(int bytes, int g, int half) {
  return bytes == 2 ? g + 8 * half : (g & 2) * 4 + (g & 4) + g % 2 * 2 + half;
}
PYFUSE_DEVICE int column_channel(int bytes, int j, int n) { return bytes == 2 ? 8 * j + n : n / 4 * 8 + 4 * j + n % 4; }

// One block's part of the sums: [tap][out group][in group][j][lane][4], as the lanes hold them, and then the bias.
struct PartShape {
  int bytes, groups, taps;

  struct Place {
    int tap, out, in;  // the bias comes as input channel 0 of one more tap
  };

  template <class Math, int G>
  PYFUSE_SHARED static constexpr PartShape of(int taps) {
    return {Math::kBytes, G, taps};
  }

  PYFUSE_SHARED constexpr int tap_floats() const { return groups * groups * kGroup * kGroup; }
  PYFUSE_SHARED constexpr int floats() const { return taps * tap_floats() + groups * kGroup; }

  PYFUSE_DEVICE Place place_of(unsigned element) const {
    if (const int bias = int(element) - taps * tap_floats(); bias >= 0) return {taps, bias, 0};
    const unsigned square = element / (kGroup * kGroup), lane = element / 4 % kWarpSize, wide = groups - 1;
    return {
        int(square >> 2 * wide), int(square >> 1 & wide) * kGroup + row_channel(bytes, lane / 4, element / 2 % 2),
        int(square & wide) * kGroup + column_channel(bytes, element / (4 * kWarpSize) % 2, lane % 4 * 2 + element % 2)};
  }
};

template <class Math, int G, int MaxTaps>
class WeightSums {
 public:
  // Whether this warp's square is among those of the first few groups.
  static PYFUSE_DEVICE bool lies_within(int out_groups, int in_groups) {
    return out_group() < out_groups && in_group() < in_groups;
  }

  // Over `rows` rows, which start at these pixels of the two tiles. `stencil` shifts the gradient.
  // Taps that it lacks are summed all the same, and dropped later, since only untuned widths have any.
  PYFUSE_DEVICE void add(const Tile& grad, int grad_start, const Stencil& stencil, const Tile& input, int input_start,
                         int rows) {
    const char *left = left_start(grad, grad_start + turn() * grad.width),
               *right = right_start(input, input_start + turn() * input.width);
    PYFUSE_KEEP_LOOP
    for (int y = turn(); __all_sync(kAllLanes, y < rows); y += kTurns) {
      const Fragment<Math> b = right_operand(right, input.plane);
      PYFUSE_UNROLL
      for (int i = 0; i < MaxTaps; ++i) {
        const Fragment<Math> a = left_operand(left, stencil.offsets[kFirst + i]);
        multiply(sums_[i], a, b);
        if (kFirst + i == Stencil::kCentre) multiply<8>(bias_, a, ones());
      }
      left += kTurns * grad.width * kSlotBytes, right += kTurns * input.width * kSlotBytes;
    }
  }

  // Adds up the warps' sums at the start of shared memory, once every thread has finished with it, into part `number`.
  // Each tap's total is multiplied by `scale(tap, input channel)`.
  template <class Scale>
  PYFUSE_DEVICE void write_part(float* parts, Index number, const Stencil& stencil, Scale scale) const {
    constexpr PartShape kOneTap = PartShape::of<Math, G>(1);
    float *part = parts + number * PartShape::of<Math, G>(stencil.taps).floats(),
          *by_turn = reinterpret_cast<float*>(shared_memory());
    const float* column = shared_kept_in_registers(by_turn + thread_number());
    float4* own =
        shared_kept_in_registers(reinterpret_cast<float4*>(by_turn) + 2 * warp_number() * kWarpSize + lane_number());
    const auto total_of = [&](int first, int floats) {
      float total = column[first];
      PYFUSE_UNROLL
      for (int other = 1; other < kTurns; ++other) total += column[other * floats + first];
      return total;
    };
    PYFUSE_UNROLL
    for (int i = 0; i < MaxTaps; ++i) {
      if (!has_tap(stencil, i)) continue;
      const auto& [upper, lower] = sums_[i].value;
      own[0] = {upper[0], upper[1], lower[0], lower[1]}, own[kWarpSize] = {upper[2], upper[3], lower[2], lower[3]};
      __syncthreads();
      PYFUSE_UNROLL
      for (int k = 0; k < G * G; ++k) {
        const int element = k * kThreads + thread_number();
        part[element] = total_of(k * kThreads, kOneTap.tap_floats()) * scale(i, kOneTap.place_of(element).in);
      }
      part += kOneTap.tap_floats();
      __syncthreads();
    }
    PYFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int out = out_group() * kGroup + row_channel(Math::kBytes, Sums::row(), half);
      if (in_group() == 0 && lane_number() % 4 == 0) by_turn[turn() * G * kGroup + out] = bias_.value[half][0];
    }
    __syncthreads();
    if (thread_number() < G * kGroup) part[thread_number()] = total_of(0, G * kGroup) * scale(MaxTaps, 0);
    __syncthreads();
  }

  PYFUSE_DEVICE void write_part(float* parts, Index number, const Stencil& stencil) const {
    write_part(parts, number, stencil, [](int, int) { return 1.f; });
  }

 private:
  static constexpr int kTurns = kWarps / (G * G), kFirst = Stencil::kCentre - (MaxTaps - 1) / 2;
  static constexpr bool kHalf = Math::kBytes == 2;

  static PYFUSE_DEVICE int turn() { return warp_number() / (G * G); }
  static PYFUSE_DEVICE int out_group() { return warp_number() / G % G; }
  static PYFUSE_DEVICE int in_group() { return warp_number() % G; }

  static PYFUSE_DEVICE bool has_tap(const Stencil& stencil, int i) {
    return MaxTaps < Stencil::kMaxTaps || unsigned(kFirst + i - stencil.first) < unsigned(stencil.taps);
  }

  static PYFUSE_DEVICE const char* left_start(const Tile& tile, int pixel) {
    const int lane = lane_number(), first = out_group() * kGroup;
    return kHalf ? tile.at<Math>(pixel + lane / 16 * 8 + lane % 8, first + lane / 8 % 2 * 8)
                 : tile.at<Math>(pixel + lane % 4, first + row_channel(Math::kBytes, lane / 4, 0));
  }
  static PYFUSE_DEVICE const char* right_start(const Tile& tile, int pixel) {
    const int lane = lane_number(), first = in_group() * kGroup;
    return kHalf ? tile.at<Math>(pixel + lane % 16, first + lane / 16 * 8)
                 : tile.at<Math>(pixel + lane % 4, first + column_channel(Math::kBytes, 0, lane / 4));
  }

  static PYFUSE_DEVICE Fragment<Math> left_operand(const char* own, int offset) {
    Fragment<Math> a;
    if constexpr (kHalf) {
      load_matrices<true>(a.word[0], own, offset);
    } else {
      PYFUSE_UNROLL
      for (int k = 0; k < 4; ++k) {
        const auto pair = *reinterpret_cast<const Packet<2>*>(own + offset + 4 * k * kSlotBytes);
        a.word[k / 2][k % 2 * 2] = pair.word[0], a.word[k / 2][k % 2 * 2 + 1] = pair.word[1];
      }
    }
    return a;
  }
  static PYFUSE_DEVICE Fragment<Math> right_operand(const char* own, int plane) {
    Fragment<Math> b;
    if constexpr (kHalf) {
      load_matrices<true>(b.word[0], own);
    } else {
      PYFUSE_UNROLL
      for (int k = 0; k < 8; ++k) {
        const int j = k / 4, quarter = k % 4;
        b.word[quarter / 2][2 * j + quarter % 2] =
            *reinterpret_cast<const uint32_t*>(own + j * plane + 4 * quarter * kSlotBytes);
      }
    }
    return b;
  }

  static PYFUSE_DEVICE Fragment<Math> ones() {
    const uint32_t one = to_packet<Math>({1.f, 1.f}).word[0];
    Fragment<Math> b;
    PYFUSE_UNROLL
    for (int k = 0; k < 4 * b.kSteps; ++k) b.word[k / 4][k % 4] = one;
    return b;
  }

  Sums sums_[MaxTaps] = {}, bias_ = {};
};

// Writes the totals of blocks' parts into whichever gradients are wanted, of convolutions with equally many taps.
template <int Count>
struct WeightSink {
  Conv grads[Count];
  PartShape shape;
  int first_out = 0, slices = 1;  // a wide convolution has a part for each slice of its input channels

  PYFUSE_DEVICE void operator()(Index part, int element, float total) const {
    const Conv& grad = grads[Count > 1 ? part : 0];
    const PartShape::Place place = shape.place_of(element);
    const int tap = place.tap, out = first_out + place.out,
              in = (Count > 1 ? 0 : int(part) * shape.groups * kGroup) + place.in;
    if (tap == shape.taps) {
      if (grad.bias && in == 0 && out < grad.bias.batch()) write(grad.bias, out, total);
    } else if (grad.weight && out < grad.weight.batch() && in < grad.weight.channels()) {
      write(grad.weight, grad.weight.offset(out, in) + tap, total);  // gradients of weights are contiguous
    }
  }

  // `parts` is [convolution or slice][block][element].
  void add_up(const float* parts, Index blocks, const Context& context) const {
    add_parts(parts, Count * slices, blocks, shape.floats(), *this, context);
  }
};

}  // namespace pyfuse::cuda
