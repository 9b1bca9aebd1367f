// Pooling as the epilogue of any kernel. Each block leaves partial statistics, and a second launch adds them up.
#pragma once

#include "cuda/stream.h"

namespace pyfuse::cuda {

// Of some values. `max` skips a NaN, which shows in `sum`.
struct alignas(8) SumAndMax {
  float sum = 0, max = -INFINITY;

  PYFUSE_DEVICE static SumAndMax of(float value) { return {value, value}; }
  PYFUSE_DEVICE SumAndMax operator+(const SumAndMax& other) const { return {sum + other.sum, fmaxf(max, other.max)}; }
  PYFUSE_DEVICE float max_or_nan() const { return sum != sum ? sum : max; }
};

// The same with a count of the values that equal `max`, which share its gradient.
struct SumMaxAndTies {
  float sum = 0, max = -INFINITY, ties = 0;

  PYFUSE_DEVICE static SumMaxAndTies of(float value) { return {value, value, 1}; }
  PYFUSE_DEVICE SumMaxAndTies operator+(const SumMaxAndTies& other) const {
    return {sum + other.sum, fmaxf(max, other.max),
            fmaf(float(max >= other.max), ties, float(other.max >= max) * other.ties)};
  }
};

PYFUSE_DEVICE SumAndMax from_lane(const SumAndMax& own, int mask) {
  return {from_lane(own.sum, mask), from_lane(own.max, mask)};
}
PYFUSE_DEVICE SumMaxAndTies from_lane(const SumMaxAndTies& own, int mask) {
  return {from_lane(own.sum, mask), from_lane(own.max, mask), from_lane(own.ties, mask)};
}

// Adds up `parts`, which is [image][part][channel] without padding, into the mean, the maximum and any ties of `out`.
// The sizes are those of `out.mean` and `out.maps`.
void finish_pooling(const SumAndMax* parts, Index parts_per_image, const Pool::Out& out, const Context& context);
void finish_pooling(const SumMaxAndTies* parts, Index parts_per_image, const Pool::Out& out, const Context& context);

// Pools the chunks that a thread meets along a stream.
template <class T, class Statistics>
class Pooler {
 public:
  // `maps` is a contiguous (N, 2, H, W) array of T.
  PYFUSE_DEVICE Pooler(const Stream<T>& stream, const Array& maps)
      : stream_(stream), means_(plane<T>(maps, 2 * stream.image())), maxima_(means_ + stream.pixels) {}

  // The chunk's padding must be zero.
  PYFUSE_DEVICE void add(Pixel pixel, const Chunk<T>& chunk) {
    SumAndMax here{-0.f};  // which, unlike 0, the compiler need not add
    PYFUSE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (pixel.real) by_channel_[i] = by_channel_[i] + Statistics::of(chunk[i]);
      here.sum += chunk[i];
      if (pixel.team.channel<T>(i) < pixel.team.channels) here.max = fmaxf(here.max, chunk[i]);
    }
    here = pixel.team.sum(here);
    if (!pixel.leads()) return;
    means_[pixel.number] = to_element<T>(here.sum * stream_.one_over_channels);
    maxima_[pixel.number] = to_element<T>(here.max_or_nan());
  }

  // The whole block calls it last.
  PYFUSE_DEVICE void write(Statistics* parts) const { stream_.write_channel_parts(by_channel_, parts); }

 private:
  const Stream<T>& stream_;
  Element<T>*means_, *maxima_;
  Statistics by_channel_[kChunk];
};

}  // namespace pyfuse::cuda
