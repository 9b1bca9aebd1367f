// A shrunk model's passes over its full-size pictures. Memory bandwidth is the limit.
#include "cpu/planes.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

// The two blocks whose centres a pixel lies between, and the second one's share.
struct Between {
  Index first, second;
  float share;

  Between(Index pixel, int side, Index blocks) {
    const Index halves = std::max<Index>(2 * pixel + 1 - side, 0);
    first = halves / (2 * side), second = std::min(first + 1, blocks - 1);
    share = float(halves % (2 * side)) / float(2 * side);
  }
};

}  // namespace

void forward(const BlockMeans::In& in, const BlockMeans::Out& out, const Context& context) {
  Scratch scratch;
  const int side = in.side;
  const Grid grid = bands(plane_count(out.means), out.means, 1024);
  const auto lines =
      scratch.per_thread(context.threads, [&] { return scratch.take<float>(in.image.width() + kLanes); });
  parallel_for(context.threads, grid.count(), [&](Index item, int thread) {
    const Patch patch = grid[item];
    const Plane image(in.image, patch.image), means(out.means, patch.image);
    float* line = lines[thread];
    for (Index row = patch.top; row < patch.top + patch.height; ++row) {
      const Index top = row * side, rows = std::min<Index>(side, image.height - top);
      for (Index x = 0; x < image.width; x += kLanes) {
        Vec sum{};
        for (Index y = top; y < top + rows; ++y) sum += image.read(y, x);
        store(line + x, sum);
      }
      for (Index block = 0; block < means.width; ++block) {
        const Index columns = std::min<Index>(side, image.width - block * side);
        float sum = 0;
        for (Index x = 0; x < columns; ++x) sum += line[block * side + x];
        means.row(row)[block] = sum / float(rows * columns);
      }
    }
  });
}

// Each row of blocks is widened once, and the rows of pixels are interpolated between two of those.
void forward(const BlockMix::In& in, const BlockMix::Out& out, const Context& context) {
  Scratch scratch;
  const int side = in.side;
  const Array& changes = in.changes;
  const Index width = in.ir.width(), pitch = round_up(width, kLanes);
  Between* across = scratch.take<Between>(width);
  for (Index x = 0; x < width; ++x) across[x] = Between(x, side, changes.width());
  const Grid grid{plane_count(out.fused), in.ir.height(), width, 16 * side, int(width)};
  const auto buffers = scratch.per_thread(context.threads, [&] { return scratch.zeros<float>(6 * pitch); });
  parallel_for(context.threads, grid.count(), [&](Index item, int thread) {
    const Patch patch = grid[item];
    const Plane ir(in.ir, patch.image), vi(in.vi, patch.image), fused(out.fused, patch.image);
    Index held[2] = {-1, -1};
    const auto widened = [&](Index row) {
      float* to = buffers[thread] + row % 2 * 3 * pitch;
      if (std::exchange(held[row % 2], row) == row) return to;
      const float* from = changes.at(patch.image / in.ir.channels(), 0, row);
      const Index channel_step = changes.stride[1], step = changes.stride[3];
      for (Index x = 0; x < width; ++x) {
        const Between at = across[x];
        for (int c = 0; c < 3; ++c) {
          const float first = from[c * channel_step + at.first * step],
                      second = from[c * channel_step + at.second * step];
          to[c * pitch + x] = first + at.share * (second - first);
        }
      }
      return to;
    };
    for (Index y = patch.top; y < patch.top + patch.height; ++y) {
      const Between down(y, side, changes.height());
      const float *above = widened(down.first), *below = widened(down.second);
      for (Index x = 0; x < width; x += kLanes) {
        const auto change = [&](int c) {
          const Vec first = load(above + c * pitch + x);
          return first + down.share * (load(below + c * pitch + x) - first);
        };
        const Vec mix = (change(2) + 0.5f) + (change(0) + 0.5f) * (ir.read(y, x) - 0.5f) +
                        (change(1) + 0.5f) * (vi.read(y, x) - 0.5f);
        fused.write(y, x, mix > 1.f ? splat(1) : relu(mix));
      }
    }
  });
}

}  // namespace pyfuse::PYFUSE_ISA
