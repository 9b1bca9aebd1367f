// Convolutions of a tile as sums of products, one for each tap, and how their results are stored and totalled.
#pragma once

#include "cuda/reduce.h"
#include "cuda/tiling.h"
#include "cuda/weights.h"

namespace pyfuse::cuda {

// Where a convolution's taps lie in a tile, in bytes from the corner of their window.
struct Stencil {
  static constexpr int kMaxTaps = 9, kCentre = kMaxTaps / 2;
  int taps, first;  // they are centred in `offsets`, so that the middle tap has a fixed place
  int offsets[kMaxTaps];

  // Flipped, it is that of the transposed convolution.
  static Stencil over(const Tile& tile, const Array& weight, int dilation, bool flipped) {
    const int taps = int(weight.pixels()), columns = int(weight.width());
    Stencil stencil{taps, kCentre - taps / 2, {}};
    for (int tap = 0; tap < taps; ++tap) {
      stencil.offsets[stencil.first + (flipped ? taps - 1 - tap : tap)] =
          (tap / columns * tile.width + tap % columns) * dilation * kSlotBytes;
    }
    return stencil;
  }
};

inline Halo halo_of(const Array& weight, int dilation) {
  return {int(weight.height()) / 2 * dilation, int(weight.width()) / 2 * dilation};
}

// Adds the convolution of the first `groups` groups of a tile to M rows of sums. `corners[m]` is where the window of
// pixel `lane % 16` of row m starts.
template <class Math, int G, int M>
PYFUSE_DEVICE void convolve(Sums (&sums)[M][G], const Tile& tile, const int (&corners)[M], const Stencil& stencil,
                            const Squares<Math, G>& weights, int groups = G) {
  PYFUSE_KEEP_LOOP
  for (int group = 0; group < groups; ++group) {
    _Pragma("unroll 3") for (int tap = 0; tap < weights.taps; ++tap) {
      Fragment<Math> b[G];
      PYFUSE_UNROLL
      for (int n = 0; n < G; ++n) b[n] = weights.operand(tap, group, n);
      const int offset = stencil.offsets[Stencil::kCentre - weights.taps / 2 + tap];
      PYFUSE_UNROLL
      for (int m = 0; m < M; ++m) {
        const auto a = tile.operand<Math>(corners[m], group, offset);
        PYFUSE_UNROLL
        for (int n = 0; n < G; ++n) multiply(sums[m][n], a, b[n]);
      }
    }
  }
}

// The same for M whole rows of a tile, from row `first` on.
template <class Math, int G, int M>
PYFUSE_DEVICE void convolve_rows(Sums (&sums)[M][G], const Tile& tile, int first, const Stencil& stencil,
                                 const Squares<Math, G>& weights, int groups = G) {
  int corners[M];
  PYFUSE_UNROLL
  for (int m = 0; m < M; ++m) corners[m] = (first + m) * tile.width + lane_number() % kGroup;
  convolve(sums, tile, corners, stencil, weights, groups);
}

// The type of the maps that the kernels read and write, for a result of this type.
inline Type product_type(Type type, const Card& card) { return card.tensor_cores ? type : Type::kFloat32; }

// Calls `body(Math{}, groups)` with the number format for a map's type, and 1 or 2 groups of channels as a constant.
template <class Body>
void with_format(Type type, int channels, const Card& card, bool allow_tf32, Body body) {
  const auto with_groups = [&](auto math) {
    channels <= kGroup ? body(math, std::integral_constant<int, 1>()) : body(math, std::integral_constant<int, 2>());
  };
  if (type == Type::kFloat32 && allow_tf32 && card.tensor_cores) return with_groups(Tf32{});
  with_type(product_type(type, card), with_groups);
}

// Calls `body(m, half, y, x)` for each pixel of M rows, from row `first` of a tile on, whose sums this lane holds.
template <int M, class Body>
PYFUSE_DEVICE void for_each_owned_pixel(const TilePlace& place, int first, Body body) {
  PYFUSE_UNROLL
  for (int k = 0; k < 2 * M; ++k) body(k / 2, k % 2, place.top + first + k / 2, place.left + Sums::row() + k % 2 * 8);
}

// Stores `value(m, group, half)`, a lane's kOwned channels as a T, for each of those pixels that lies in the image.
template <class T, int M, int G, class Value>
PYFUSE_DEVICE void store_rows(const Map& map, const TilePlace& place, int first, int first_channel, Value value) {
  const int c = first_channel + Sums::first_channel();
  const Channels<T> to(map, place.image, c, sizeof(T) / kOwned);
  PYFUSE_UNROLL
  for (int n = 0; n < G; ++n) {
    const int width = c + n * kGroup < map.channels ? place.width : 0;
    for_each_owned_pixel<M>(place, first, [&](int m, int half, int y, int x) {
      T* own = &to[y * place.width + x];
      const T packet = value(m, n, half);
      if ((y < place.height) & (x < width)) store_global(own[n * kGroup / kOwned], packet);
    });
  }
}

// Of four lanes whose numbers differ in the bits `mask` and `2 * mask`, lane i gets the total of their values i.
template <class Value>
PYFUSE_DEVICE Value reduce_scatter(Value a, Value b, Value c, Value d, int mask) {
  const auto exchange = [](Value first, Value second, int mask) {
    const bool later = lane_number() & mask;
    return (later ? Value(second) : Value(first)) + from_lane(later ? Value(first) : Value(second), mask);
  };
  return exchange(exchange(a, b, mask), exchange(c, d, mask), 2 * mask);
}

// From the lanes' values for [half] of two rows, the total for the pixel at `totalled_row()` and `totalled_column()`.
template <class Value>
PYFUSE_DEVICE Value total_over_channels(const Value (&upper)[2], const Value (&lower)[2]) {
  return reduce_scatter(upper[0], upper[1], lower[0], lower[1], 1);
}
PYFUSE_DEVICE int totalled_row() { return lane_number() / 2 % 2; }
PYFUSE_DEVICE int totalled_column() { return Sums::row() + lane_number() % 2 * 8; }

// From the lanes' values for each of their channels, the total of one channel over half the warp.
template <class Value>
PYFUSE_DEVICE Value total_over_rows(const Value (&own)[kOwned]) {
  return reduce_scatter(own[0], own[1], own[2], own[3], 4);
}

// Writes such totals for each group into the warp's row of `parts`, which is [warp][channel].
template <class Value, int G>
PYFUSE_DEVICE void write_warp_parts(const Value (&totals)[G], Value* parts, int channels) {
  PYFUSE_UNROLL
  for (int n = 0; n < G; ++n) {
    const Value total = sum_over_lanes(totals[n], kWarpSize / 2);
    const int c = n * kGroup + Sums::first_channel() + Sums::row();
    if (Sums::row() < kOwned && c < channels) parts[warp_number() * channels + c] = total;
  }
}

}  // namespace pyfuse::cuda
