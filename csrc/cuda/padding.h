// The gradient of a map that was padded by replication.
//
// Backward kernels treat the padding as pixels like any others, so no tile is a special case. What falls there goes to
// a ring in workspace, which a last, small launch folds onto the border.
#pragma once

#include "cuda/convolve.h"

namespace pyfuse::cuda {

struct PaddedGradient {
  Map map;
  Map ring;  // the rows above the image, those below, and then both sides of each row between
  Extent extent;
  int margin;

  // The gradient of `x`, which ends up in `wanted`. Its maps are unused if that is.
  static PaddedGradient of(const Array& x, const Array& wanted, int margin, Dense& dense);

  // Call it after the last launch that adds to the gradient, and before `Dense::finish`.
  void fold(Type type, const Context& context) const;

  PYFUSE_SHARED int ring_pixel(int y, int x) const {
    const int height = extent.height, width = extent.width, pitch = width + 2 * margin;
    const int above_or_below = ((y < 0 ? y : y - height) + margin) * pitch,
              beside = 2 * margin * (pitch + y) - (x < 0 ? 0 : width);
    return (unsigned(y) < unsigned(height) ? beside : above_or_below) + x + margin;
  }

  // Writes a tile's transposed convolution to the channels from `first_channel` on, or adds it to what is there.
  template <class Math, int G>
  PYFUSE_DEVICE void write_convolution(const Tile& tile, const Stencil& stencil, const Squares<Math, G>& weights,
                                       int groups, const Tiling& tiling, const TilePlace& place, int first_channel,
                                       bool add) const {
    PYFUSE_KEEP_LOOP
    for (int top = warp_number() * kBackwardRows; map && tiling.has_row(top); top += kWarps * kBackwardRows) {
      Sums sums[kBackwardRows][G] = {};
      convolve_rows(sums, tile, top, stencil, weights, groups);
      write<Math>(sums, place, top, first_channel, add);
    }
  }

  // Writes a warp's sums for M rows of a tile, from row `first` on, or adds them to what is there.
  template <class Math, int M, int G>
  PYFUSE_DEVICE void write(Sums (&sums)[M][G], const TilePlace& place, int first, int first_channel, bool add) const {
    const int c = first_channel + Sums::first_channel();
    const Channels<Owned<Math>> inner(map, place.image, c, Math::kBytes), outer(ring, place.image, c, Math::kBytes);
    Owned<Math>*places[M][2], earlier[M][2][G] = {};
    bool kept[M][2];
    for_each_owned_pixel<M>(place, first, [&](int m, int half, int y, int x) {
      const bool inside = place.holds(y, x);
      const int in_ring = kept_in_registers(ring_pixel(y, x));
      Channels<Owned<Math>> to = inner;
      to.first = inside ? inner.first : outer.first;
      places[m][half] = &to[inside ? y * place.width + x : in_ring];
      kept[m][half] = (y < place.height + margin) & (x < place.width + margin);
    });
    const auto for_each_packet = [&](auto body) {
      PYFUSE_UNROLL
      for (int k = 0; k < 2 * M * G; ++k) {
        const int m = k / G / 2, half = k / G % 2, n = k % G;
        if (kept[m][half] & (c + n * kGroup < map.channels))
          body(places[m][half][n * kGroup / kOwned], earlier[m][half][n], sums[m][n].value[half]);
      }
    };
    if (add) for_each_packet([](const Owned<Math>& stored, Owned<Math>& loaded, auto&) { loaded = stored; });
    for_each_packet([](Owned<Math>& stored, const Owned<Math>& loaded, const float (&values)[kOwned]) {
      float totals[kOwned];
      from_packet<Math>(loaded, totals);
      PYFUSE_UNROLL
      for (int i = 0; i < kOwned; ++i) totals[i] += values[i];
      store_global(stored, to_packet<Math>(totals));
    });
  }
};

}  // namespace pyfuse::cuda
