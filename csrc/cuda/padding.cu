// Folds the gradient that fell in a map's padding onto its border.
// Bytes  per border pixel and channel: 2 values, and 1 for each pixel of padding beside it.
// Limit  the latency of one launch.
#include "cuda/padding.h"

namespace pyfuse::cuda {
namespace {

// Border pixels are numbered along the top row, the bottom row, and then the ends of each row between.
PYFUSE_SHARED int border_pixels(int height, int width) {
  return minimum(height, 2) * width + (height > 2 ? (height - 2) * minimum(width, 2) : 0);
}

template <class Math>
__global__ void __launch_bounds__(kThreads) fold_ring(const __grid_constant__ PaddedGradient grad, unsigned per_image) {
  const unsigned slots = grad.map.channels / kPerSlot<Math>;
  const unsigned item = blockIdx.x % per_image * kThreads + thread_number();
  const int index = item / slots, c = item % slots * kPerSlot<Math>, bottom = grad.extent.height - 1,
            right = grad.extent.width - 1;
  if (index >= border_pixels(grad.extent.height, grad.extent.width)) return;
  const int side = index - 2 * grad.extent.width;
  const int y = side < 0 ? (index > right ? bottom : 0) : 1 + (right ? side / 2 : side);
  const int x = side < 0 ? (index > right ? index - grad.extent.width : index) : side % 2 * right;
  const Index image = blockIdx.x / per_image;
  const Channels<Slot> ring(grad.ring, image, c, Math::kBytes);
  Slot& border = Channels<Slot>(grad.map, image, c, Math::kBytes)[y * grad.extent.width + x];
  float totals[kPerSlot<Math>], values[kPerSlot<Math>];
  from_packet<Math>(Slot(border), totals);
  PYFUSE_KEEP_LOOP
  for (int at_y = y ? y : -grad.margin; at_y <= y + (y == bottom ? grad.margin : 0); ++at_y) {
    PYFUSE_KEEP_LOOP
    for (int at_x = x ? x : -grad.margin; at_x <= x + (x == right ? grad.margin : 0); ++at_x) {
      if (at_y == y && at_x == x) continue;
      from_packet<Math>(Slot(ring[grad.ring_pixel(at_y, at_x)]), values);
      PYFUSE_UNROLL
      for (int i = 0; i < kPerSlot<Math>; ++i) totals[i] += values[i];
    }
  }
  border = to_packet<Math>(totals);
}

}  // namespace

PaddedGradient PaddedGradient::of(const Array& x, const Array& wanted, int margin, Dense& dense) {
  const Index ring_pixels = 2 * margin * (x.height() + x.width() + 2 * margin);
  return {dense.output(wanted), wanted && margin ? dense.workspace(x.batch(), x.channels(), ring_pixels) : Map{},
          Extent::of(x), margin};
}

void PaddedGradient::fold(Type type, const Context& context) const {
  if (!ring) return;
  with_type(type, [&](auto math) {
    using Math = decltype(math);
    const Index per_image =
        ceil_div(Index{border_pixels(extent.height, extent.width)} * (map.channels / kPerSlot<Math>), kThreads);
    launch(fold_ring<Math>, {extent.images * per_image}, 0, context, *this, unsigned(per_image));
  });
}

}  // namespace pyfuse::cuda
