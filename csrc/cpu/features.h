// Reads and writes feature maps. A vector holds one block of kLanes channels of one pixel, padded with zeros.
#pragma once

#include "cpu/parallel.h"

namespace pyfuse::PYFUSE_ISA {

inline int blocks_of(int channels) { return ceil_div(channels, kLanes); }

// Neighbouring pixels of one row.
struct Run {
  Index image, y, x;
  int count;
};

constexpr int kRun = 64;

template <int Length = kRun, class Body>
PYFUSE_INLINE void for_each_run(const Patch& patch, Body body) {
  for (Index y = patch.top; y < patch.top + patch.height; ++y) {
    for (int x = 0; x < patch.width; x += Length) {
      body(Run{patch.image, y, patch.left + x, std::min(Length, patch.width - x)});
    }
  }
}

// Calls `body(run, block, the patch's number)` all over the map.
template <class Body>
void for_each_block(const Array& x, const Grid& grid, int threads, Body body) {
  const int blocks = blocks_of(x.channels());
  parallel_for(threads, grid.count(), [&](Index item, int) {
    for_each_run(grid[item], [&](const Run& run) {
      for (int block = 0; block < blocks; ++block) body(run, block, item);
    });
  });
}

inline void load_run(const Array& map, const Run& run, int block, Vec* to) {
  const float* from = map.at(run.image, block * kLanes, run.y, run.x);
  const Index channel_step = map.stride[1], pixel_step = map.stride[3];
  const int channels = std::min(kLanes, map.channels() - block * kLanes), count = run.count;
  if (channels == kLanes && channel_step == 1) {
    for (int i = 0; i < count; ++i) to[i] = load(from + i * pixel_step);
  } else if (channels == 1) {
    for (int i = 0; i < count; ++i) to[i] = Vec{from[i * pixel_step]};
  } else if (pixel_step == 1) {
    for (int first = 0; first < count; first += kLanes) {
      Vec square[kLanes];
      PYFUSE_UNROLL
      for (int c = 0; c < kLanes; ++c) {
        square[c] = c < channels ? load(from + c * channel_step + first, count - first) : Vec{};
      }
      transpose(square);
      PYFUSE_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (first + i < count) to[first + i] = square[i];
      }
    }
  } else {
    for (int i = 0; i < count; ++i) to[i] = load_strided(from + i * pixel_step, channel_step, channels);
  }
}

// The run in place if it already has this form, or else a copy in `spare`. Read no further than its count.
inline const Vec* view_run(const Array& map, const Run& run, int block, Vec* spare) {
  const float* from = map.at(run.image, 0, run.y, run.x);
  if (map.channels() == kLanes && map.stride[1] == 1 && map.stride[3] == kLanes && uintptr_t(from) % sizeof(Vec) == 0) {
    return reinterpret_cast<const Vec*>(from);
  }
  load_run(map, run, block, spare);
  return spare;
}

// Writes `value(i)` for each pixel of the run into a channels-last map.
template <class Value>
PYFUSE_INLINE void store_run(const Array& map, const Run& run, int block, Value value) {
  float* to = map.at(run.image, block * kLanes, run.y, run.x);
  const int step = map.channels(), channels = step - block * kLanes, count = run.count;
  if (worth_streaming(map)) {
    for (int i = 0; i < count; ++i) stream(to + i * step, value(i));
  } else if (channels >= kLanes) {
    for (int i = 0; i < count; ++i) store(to + i * step, value(i));
  } else {
    for (int i = 0; i < count; ++i) store(to + i * step, value(i), channels);
  }
}

// One block of a (C) array.
inline Vec load_block(const Array& values, int block) {
  return load_strided(values.at(block * kLanes), values.stride[0], values.batch() - block * kLanes);
}

// One block of an (N, C) array.
inline Vec load_channels(const Array& array, Index image, int block) {
  return load_strided(array.at(image, block * kLanes), array.stride[1], array.channels() - block * kLanes);
}

inline void store_channels(const Array& array, Index image, int block, Vec v) {
  store(array.at(image, block * kLanes), v, array.channels() - block * kLanes);
}

// One float for each pixel of a run, from one channel of a map.
struct PerPixel {
  alignas(Vec) float values[kRun];

  PerPixel() = default;
  PerPixel(const Array& map, int channel, const Run& run) {
    const float* from = map.at(run.image, channel, run.y, run.x);
    for (int i = 0; i < run.count; i += kLanes) {
      store(values + i, load_strided(from + i * map.stride[3], map.stride[3], run.count - i));
    }
  }
  float operator[](int i) const { return values[i]; }
};

// Writes each pixel's sum over its lanes. `sums` must be readable up to a whole number of vectors.
inline void store_lane_sums(const Array& map, const Run& run, const Vec* sums) {
  float* to = map.at(run.image, 0, run.y, run.x);
  for (int i = 0; i < run.count; i += kLanes) store(to + i, fold_each(sums + i, add), run.count - i);
}

// Adds up `per_patch`, which holds each patch's blocks, into an (N, C) array.
inline void store_channel_totals(const Array& array, const Grid& grid, const Vec* per_patch, double scale = 1) {
  const int blocks = blocks_of(array.channels());
  for (Index image = 0; array && image < grid.images; ++image) {
    for (int c = 0; c < array.channels(); ++c) {
      double total = 0;
      for (Index i = image * grid.per_image(); i < (image + 1) * grid.per_image(); ++i) {
        total += per_patch[i * blocks + c / kLanes][c % kLanes];
      }
      *array.at(image, c) = float(total * scale);
    }
  }
}

}  // namespace pyfuse::PYFUSE_ISA
