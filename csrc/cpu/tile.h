// A patch of a feature map with its halo, held in cache as [channel block][row][column] vectors.
#pragma once

#include "cpu/pooler.h"

namespace pyfuse::PYFUSE_ISA {

// Winograd works on four outputs at dilations 1 to 3, and 24 is the least side that suits them all.
constexpr int kTileUnit = 24, kWidestTile = 4 * kTileUnit, kMinSide = kTileUnit / 2;

inline Vec* load_bias(Scratch& scratch, const Conv& conv) {
  const int channels = int(conv.weight.batch());
  Vec* bias = scratch.take(blocks_of(channels));
  for (int block = 0; block < blocks_of(channels); ++block) bias[block] = load_block(conv.bias, block);
  return bias;
}

// The shape that all of a kernel's tiles share, so that one offset serves in each.
struct Tiling {
  Grid grid;
  int halo, pitch, plane;

  // The largest tiles for which `blocks` planes stay in a core's L2 cache, evened out where there are few.
  Tiling(const Array& map, int halo, int blocks, int threads) : halo(halo) {
    // Long rows stream best, but the rows of a deep halo are computed twice.
    const Index cache_bytes = (halo > 1 ? 640 : 400) << 10;
    constexpr int kWide[][2] = {{1, 4}, {1, 2}, {1, 1}}, kTall[][2] = {{2, 2}, {2, 1}, {1, 1}};
    for (const auto& [rows, columns] : halo > 1 ? kTall : kWide) {
      grid = {map.batch(), map.height(), map.width(), rows * kTileUnit, columns * kTileUnit};
      pitch = grid.patch_width + 2 * halo;
      plane = pitch * (grid.patch_height + 2 * halo);
      if (Index{sizeof(Vec)} * blocks * plane <= cache_bytes) break;
    }
    if (grid.count() >= 8 * threads) return;
    // Threads then get equal shares of whole rows.
    const Index rows =
        grid.images >= threads ? grid.rows() : round_up(grid.rows(), ceil_div(threads, int(grid.images)));
    grid.patch_height = std::max(kMinSide, int(round_up(ceil_div(grid.height, int(rows)), halo > 1 ? 2 : 4)));
  }

  int offset(int y, int x) const { return (y + halo) * pitch + x + halo; }

  // Fills a tile by `read(run, block, to)`, with replicate padding, as far as `height` and `width` reach.
  template <class T, class Read>
  PYFUSE_INLINE void fill_padded(const Array& map, const Patch& patch, int height, int width, T* tile,
                                 Read read) const {
    const int before = int(std::min<Index>(halo, patch.left));
    const int inside = int(std::min<Index>(width + halo, map.width() - patch.left));
    for (int y = -halo; y < height + halo; ++y) {
      const Run run{patch.image, nearest(patch.top + y, map.height()), patch.left - before, before + inside};
      for (int block = 0; block < blocks_of(map.channels()); ++block) {
        T* row = tile + block * plane + offset(y, 0);
        read(run, block, row - before);
        std::fill(row - halo, row - before, row[-before]);
        std::fill(row + inside, row + width + halo, row[inside - 1]);
      }
    }
  }

  // Copies `map`, plus `skip` if there is one.
  void load_padded(const Array& map, const Array& skip, const Patch& patch, int height, int width, Vec* tile) const {
    fill_padded(map, patch, height, width, tile, [&](const Run& run, int block, Vec* to) {
      if (!skip) return load_run(map, run, block, to);
      Vec spare[kWidestTile + 2 * Hpdcb::kBranches];
      const Vec *x = view_run(map, run, block, to), *other = view_run(skip, run, block, spare);
      for (int i = 0, count = run.count; i < count; ++i) to[i] = x[i] + other[i];
    });
  }

  // Calls `body(run, block, offset)` for each row of the patch itself.
  template <class Body>
  PYFUSE_INLINE void for_each_row(const Patch& patch, int channels, Body body) const {
    for (int y = 0; y < patch.height; ++y) {
      for (int block = 0; block < blocks_of(channels); ++block) {
        body(Run{patch.image, patch.top + y, patch.left, patch.width}, block, block * plane + offset(y, 0));
      }
    }
  }

  void store_patch(const Array& map, const Patch& patch, const Vec* tile) const {
    for_each_row(patch, map.channels(), [&](const Run& run, int block, int at) {
      store_run(map, run, block, [row = tile + at](int i) { return row[i]; });
    });
  }

  void store_pooled(const Array& map, const Patch& patch, const Vec* tile, const Pooler& pooler) const {
    pooler.include(patch, [&](const Run& run, int block) {
      const Vec* row = tile + block * plane + offset(int(run.y - patch.top), int(run.x - patch.left));
      store_run(map, run, block, [row](int i) { return row[i]; });
      return row;
    });
  }

  // Runs `body(patch, next, thread)`, which returns a tile of gradients, and sums those into `map` if it is wanted.
  template <class Body>
  void sum_tiles_into(const Array& map, int threads, Body body) const {
    const bool whole_images = grid.images % threads == 0;  // which needs no barriers, and no pass to clear the map
    const auto visit = [&](const Patch& patch, const Patch& next, int thread) {
      const Vec* tile = body(patch, next, thread);
      if (map && whole_images) clear_first_reached(map, patch);
      if (map) add_padded(map, patch, tile);
    };
    if (whole_images) {
      parallel_for(threads, grid.count(), [&](Index item, int thread) {
        visit(grid[item], item + 1 < grid.count() ? grid[item + 1] : Patch{}, thread);
      });
    } else {
      fill_zero(threads, map);
      for_each_patch_apart(threads, grid, visit);
    }
  }

  template <class T>
  void clear(T* tile, int channels) const {
    std::memset(tile, 0, sizeof(T) * blocks_of(channels) * plane);
  }

 private:
  // In raster order, the part of `sums` that a patch and its halo are the first to reach.
  void clear_first_reached(const Array& sums, const Patch& patch) const {
    const Index left = patch.left ? std::min(patch.left + halo, sums.width()) : 0;
    const Index right = std::min(patch.left + patch.width + halo, sums.width());
    const Index bottom = std::min(patch.top + patch.height + halo, sums.height());
    for (Index y = patch.top ? patch.top + halo : 0; y < bottom; ++y) {
      std::fill(sums.at(patch.image, 0, y, left), sums.at(patch.image, 0, y, right), 0.f);
    }
  }

  // The transpose of load_padded: adds a tile into a channels-last map, folding padding onto the border.
  void add_padded(const Array& map, const Patch& patch, const Vec* tile) const {
    const int channels = map.channels();
    const Index width = map.width(), left = patch.left;
    for (int y = -halo; y < patch.height + halo; ++y) {
      for (int block = 0; block < blocks_of(channels); ++block) {
        float* to = map.at(patch.image, block * kLanes, nearest(patch.top + y, map.height()));
        const Vec* row = tile + block * plane + offset(y, 0);
        const int lanes = channels - block * kLanes, end = patch.width + halo;
        for (int x = -halo; x < end; ++x) {
          float* pixel = to + nearest(left + x, width) * channels;
          store(pixel, load(pixel, lanes) + row[x], lanes);
        }
      }
    }
  }
};

}  // namespace pyfuse::PYFUSE_ISA
