// How a kernel's resident blocks cover a map with tiles.
#pragma once

#include "cuda/tile.h"

namespace pyfuse::cuda {

constexpr int kMinRows = 4;  // a card that cannot hold tiles this tall is not worth a fused kernel

// A warp takes `warp_rows` rows of a tile at once. In some kernels it can come back for more, up to `passes` times.
struct TileHeights {
  int warp_rows, passes = 1;
};

constexpr int kBackwardRows = 2;
constexpr TileHeights kBackwardHeights{kBackwardRows, 2};

struct Extent {
  Index images;
  int height, width;

  static Extent of(const Array& map) { return {map.batch(), int(map.height()), int(map.width())}; }
};

// How a kernel covers a map. A block stays resident and walks tiles of one image, so it stages its weights only once.
struct Tiling {
  Extent extent;
  int margin;  // how far the tiles go past it on each side
  int slices;  // how many blocks take each tile, for a slice of its channels each
  int bottom = extent.height + margin, right = extent.width + margin;
  int rows = 0;  // of a tile
  int columns = 0, blocks_per_image = 0, shared_bytes = 0;
  int step_down = 0, step_across = 0;  // from one of a block's tiles to its next, in pixels

  // Tiles give each warp its rows once, if the card holds that many. But a small map is cut into one tile for each
  // multiprocessor, since staging weights and adding up sums cost as much there as the pixels do.
  // `lay_out(rows)` gives the shared memory for tiles of that height, and is last called with the one chosen.
  template <class Kernel, class LayOut>
  static Tiling plan(Kernel kernel, const Extent& extent, int margin, TileHeights heights, LayOut lay_out,
                     const Context& context, int slices = 1) {
    Tiling tiling{extent, margin, slices};
    const int covered = extent.height + 2 * margin;
    const Index copies = extent.images * slices;
    tiling.columns = ceil_div(extent.width + 2 * margin, kTileWidth);
    const auto rows_for = [&](Index down) { return round_up(ceil_div(covered, int(down)), heights.warp_rows); };
    const auto fits = [&](int rows) { return lay_out(rows) <= context.card.shared_bytes; };
    int rows = kWarps * heights.warp_rows;
    while (rows > heights.warp_rows && !fits(rows)) rows -= heights.warp_rows;
    tiling.rows = rows_for(ceil_div(covered, rows));
    const Index down =
        minimum<Index>(context.card.multiprocessors / (tiling.columns * copies), ceil_div(covered, kWarps));
    if (down > 0 && rows_for(down) <= kWarps * heights.warp_rows * heights.passes && fits(rows_for(down)))
      tiling.rows = rows_for(down);
    const int count = ceil_div(covered, tiling.rows) * tiling.columns;
    tiling.shared_bytes = lay_out(tiling.rows);
    if (tiling.shared_bytes > context.card.shared_bytes)
      throw std::runtime_error("CUDA: this card has too little shared memory for the kernel");
    const int max_blocks = int(std::max<Index>(1, resident_blocks(kernel, tiling.shared_bytes, context) / copies));
    tiling.blocks_per_image = ceil_div(count, ceil_div(count, max_blocks));
    tiling.step_down = tiling.blocks_per_image / tiling.columns * tiling.rows;
    tiling.step_across = tiling.blocks_per_image % tiling.columns * kTileWidth;
    return tiling;
  }

  Blocks blocks() const { return {extent.images, blocks_per_image * slices}; }
  PYFUSE_SHARED Index blocks_per_slice() const { return extent.images * blocks_per_image; }

  static PYFUSE_DEVICE Index image() { return blockIdx.x; }
  PYFUSE_DEVICE int slice() const { return int(blockIdx.y % unsigned(slices)); }
  // The block's number, counted as [slice][image][block].
  PYFUSE_DEVICE Index block() const {
    return slice() * blocks_per_slice() + image() * blocks_per_image + blockIdx.y / unsigned(slices);
  }

  // Whether a tile has the warp's rows, which start at `top`. The vote tells the compiler that its lanes stay together.
  PYFUSE_DEVICE bool has_row(int top) const { return __all_sync(kAllLanes, top < rows); }

  // Calls `body(place)` for each of the block's tiles, with a barrier after each.
  template <class Body>
  PYFUSE_DEVICE void for_each_tile(Body body) const {
    const unsigned first = blockIdx.y / unsigned(slices);
    int top = first / unsigned(columns) * rows - margin, left = first % unsigned(columns) * kTileWidth - margin;
    PYFUSE_KEEP_LOOP
    while (top < bottom) {
      body(TilePlace{image(), top, left, extent.height, extent.width});
      top += step_down, left += step_across;
      if (left >= right) top += rows, left -= columns * kTileWidth;
      __syncthreads();
    }
  }
};

}  // namespace pyfuse::cuda
