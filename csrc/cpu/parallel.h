// Splits images into patches, and patches among threads.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/simd.h"

namespace pyfuse::PYFUSE_ISA {

template <class Body>
void on_each_thread(int threads, Index items, Body body) {
  [[maybe_unused]] const bool worthwhile = threads > 1 && items > 1;
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static, 1) if (worthwhile)
#endif
  for (int thread = 0; thread < threads; ++thread) body(thread), finish_streaming();
}

// Each thread always gets the same items, so its running sums repeat bit for bit.
template <class Body>
void parallel_for(int threads, Index items, Body body) {
  on_each_thread(threads, items, [&](int thread) {
    for (Index item = items * thread / threads; item < items * (thread + 1) / threads; ++item) body(item, thread);
  });
}

// Whether an output would leave the caches before it is read, and has only whole, aligned vectors.
inline bool worth_streaming(const Array& map) {
  constexpr Index kMinFloats = 4 << 20;
  return kLanes == 16 && map.batch() * map.stride[0] >= kMinFloats && map.channels() % kLanes == 0 &&
         uintptr_t(map.data) % sizeof(Vec) == 0;
}

struct Patch {
  Index image, top, left;
  int height, width;
};

// A batch of images cut into equal patches, with smaller ones at the right and the bottom.
struct Grid {
  Index images, height, width;
  int patch_height, patch_width;

  Index rows() const { return ceil_div(height, patch_height); }
  Index columns() const { return ceil_div(width, patch_width); }
  Index per_image() const { return rows() * columns(); }
  Index count() const { return images * per_image(); }

  Patch patch(Index image, Index row, Index column) const {
    const Index top = row * patch_height, left = column * patch_width;
    return {image, top, left, int(std::min<Index>(patch_height, height - top)),
            int(std::min<Index>(patch_width, width - left))};
  }
  Index number(const Patch& patch) const {
    return (patch.image * rows() + patch.top / patch_height) * columns() + patch.left / patch_width;
  }
  Patch operator[](Index item) const { return patch(item / per_image(), item / columns() % rows(), item % columns()); }
};

// Whole rows, about `pixels` to a patch, or fewer so that a small image divides evenly among threads.
inline Grid bands(Index images, const Array& map, int pixels = 4096) {
  const Index rows = std::min(pixels / map.width(), ceil_div(map.height(), 16));
  return {images, map.height(), map.width(), int(std::max<Index>(1, rows)), int(map.width())};
}

// Calls `body(patch, next, thread)`, where `next` is the patch that the thread is likely to get then, or an empty one.
// A thread starts on the share that parallel_for would give it, which its cache may still hold, and then helps the
// others. So the body must keep no sums per thread.
template <class Body>
void for_each_patch(int threads, const Grid& grid, Body body) {
  struct alignas(64) Share {
    std::atomic<Index> unclaimed;
    Index end;
  };
  const Index count = grid.count();
  std::vector<Share> shares(threads);
  for (int i = 0; i < threads; ++i)
    shares[i].unclaimed = count * i / threads, shares[i].end = count * (i + 1) / threads;
  on_each_thread(threads, count, [&](int thread) {
    for (int i = 0; i < threads; ++i) {
      Share& share = shares[(thread + i) % threads];
      for (Index item; (item = share.unclaimed.fetch_add(1, std::memory_order_relaxed)) < share.end;)
        body(grid[item], item + 1 < share.end ? grid[item + 1] : Patch{}, thread);
    }
  });
}

inline void fill_zero(int threads, const Array& dense) {
  constexpr int kPiece = 1 << 16;
  const Index count = dense ? dense.batch() * dense.channels() * dense.pixels() : 0;
  parallel_for(threads, ceil_div(count, kPiece), [&](Index piece, int) {
    std::memset(dense.at(0) + piece * kPiece, 0, sizeof(float) * std::min<Index>(kPiece, count - piece * kPiece));
  });
}

// Like for_each_patch in a fixed order, and never on neighbours at the same time, so each may add into its halo.
template <class Body>
void for_each_patch_apart(int threads, const Grid& grid, Body body) {
  for (int colour = 0; colour < 4; ++colour) {
    const Index rows = (grid.rows() + 1 - colour / 2) / 2, columns = (grid.columns() + 1 - colour % 2) / 2;
    const Index count = grid.images * rows * columns;
    const auto patch = [&](Index item) {
      return grid.patch(item / (rows * columns), item / columns % rows * 2 + colour / 2,
                        item % columns * 2 + colour % 2);
    };
    parallel_for(threads, count, [&](Index item, int thread) {
      body(patch(item), item + 1 < count ? patch(item + 1) : Patch{}, thread);
    });
  }
}

// The sum of one image's patches, in a fixed order.
inline double image_total(const Grid& grid, const double* per_patch, Index image) {
  double total = 0;
  for (Index i = 0; i < grid.per_image(); ++i) total += per_patch[image * grid.per_image() + i];
  return total;
}

}  // namespace pyfuse::PYFUSE_ISA
