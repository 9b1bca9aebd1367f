// Takes the four poolings of a map patch by patch, so that the kernel which makes the map can do it in passing.
#pragma once

#include "cpu/features.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {

class Pooler {
 public:
  Pooler(Scratch& scratch, const Pool::Out& out, const Grid& grid)
      : out_(out),
        grid_(grid),
        channels_(out.mean.channels()),
        blocks_(blocks_of(channels_)),
        sums_(scratch.zeros(grid.count() * blocks_)),
        maxima_(scratch.take<Max>(grid.count() * blocks_)) {}

  // `view(run, block)` gives the map's vectors. Each patch of the grid must come once.
  template <class View>
  PYFUSE_INLINE void include(const Patch& patch, View view) const {
    const Index first = grid_.number(patch) * blocks_;
    Vec pixel_sums[kRun], pixel_maxima[kRun];
    std::fill_n(maxima_ + first, blocks_, Max{});
    for_each_run(patch, [&](const Run& run) {
      for (int block = 0; block < blocks_; ++block) {
        const Vec* x = view(run, block);
        sums_[first + block] += include_run(x, run.count, maxima_[first + block]);
        if (channels_ == kLanes && run.count % kLanes == 0) return store_maps(run, x, x);
        const Ints real = first_lanes(channels_ - block * kLanes);
        for (int i = 0; i < run.count; ++i) {
          const Vec candidate = real ? x[i] : splat(kLowest);
          pixel_sums[i] = block ? pixel_sums[i] + x[i] : x[i];
          pixel_maxima[i] = block ? vector_max(pixel_maxima[i], candidate) : candidate;
        }
      }
      for (int i = run.count; i % kLanes; ++i) pixel_sums[i] = pixel_maxima[i] = Vec{};
      store_maps(run, pixel_sums, pixel_maxima);
    });
  }

  void finish() const {
    store_channel_totals(out_.mean, grid_, sums_, 1.0 / double(grid_.height * grid_.width));
    for (Index image = 0; image < grid_.images; ++image) {
      for (int block = 0; block < blocks_; ++block) {
        Max max;
        for (Index i = 0; i < grid_.per_image(); ++i)
          max.include(maxima_[(image * grid_.per_image() + i) * blocks_ + block]);
        const Vec mean = load_channels(out_.mean, image, block);
        store_channels(out_.max, image, block, mean != mean ? mean : max.value);
        if (out_.ties) store_channels(out_.ties, image, block, max.ties);
      }
    }
  }

 private:
  static constexpr float kLowest = -INFINITY;

  struct Max {
    Vec value = splat(kLowest), ties{};

    void include(const Max& other) {
      const Vec top = vector_max(value, other.value);
      ties = (value == top ? ties : Vec{}) + (other.value == top ? other.ties : Vec{});
      value = top;
    }
  };

  // Returns the run's sum.
  PYFUSE_INLINE Vec include_run(const Vec* x, int count, Max& so_far) const {
    Vec sum{};
    Max max;
    int i = 0;
    for (; i + 2 <= count; i += 2)
      sum += x[i] + x[i + 1], max.value = vector_max(max.value, vector_max(x[i], x[i + 1]));
    if (i < count) sum += x[i], max.value = vector_max(max.value, x[i]);
    for (i = 0; out_.ties && i < count; ++i) max.ties += x[i] == max.value ? splat(1) : Vec{};
    so_far.include(max);
    return sum;
  }

  // Each pixel's mean and maximum over channels, from its blocks' lane-wise sums and maxima.
  PYFUSE_INLINE void store_maps(const Run& run, const Vec* sums, const Vec* maxima) const {
    float *to_mean = out_.maps.at(run.image, 0, run.y, run.x), *to_max = out_.maps.at(run.image, 1, run.y, run.x);
    for (int i = 0; i < run.count; i += kLanes) {
      const Vec sum = fold_each(sums + i, add), max = fold_each(maxima + i, vector_max);
      store(to_mean + i, sum / float(channels_), run.count - i);
      store(to_max + i, sum != sum ? sum : max, run.count - i);  // `vector_max` may have dropped a NaN
    }
  }

  Pool::Out out_;
  Grid grid_;
  int channels_, blocks_;
  Vec* sums_;
  Max* maxima_;
};

}  // namespace pyfuse::PYFUSE_ISA
