// A shrunk model's passes over its full-size pictures. Memory bandwidth is the limit.
#include "common/block_terms.h"
#include "cpu/planes.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

// The changes at each pixel. A row of blocks is widened once, and rows of pixels are interpolated between two of those.
class Changes {
 public:
  struct Row {
    Between down;
    const float *above, *below;
    Index pitch;

    PYFUSE_INLINE Mix<Vec> mix(Index x, Vec ir, Vec vi) const {
      const auto change = [&](int c) {
        return down.interpolate(load(above + c * pitch + x), load(below + c * pitch + x));
      };
      return {ir, vi, {change(0), change(1), change(2)}};
    }
  };

  Changes(Scratch& scratch, const BlockMix::In& in, const Between* across)
      : in_(in),
        across_(across),
        pitch_(round_up(in.ir.width(), kLanes)),
        rows_(scratch.zeros<float>(2 * kChanges * pitch_)) {}

  Row row(Index image, Index y) {
    const Between down(int(y), in_.side, int(in_.changes.height()));
    return {down, widened(image, down.first), widened(image, down.second), pitch_};
  }

 private:
  const float* widened(Index image, int row) {
    float* to = rows_ + row % 2 * kChanges * pitch_;
    const Index number = image * in_.changes.height() + row;
    if (std::exchange(held_[row % 2], number) == number) return to;
    const float* from = in_.changes.at(image, 0, row);
    const Index channel_step = in_.changes.stride[1], step = in_.changes.stride[3], width = in_.ir.width(),
                pitch = pitch_;
    for (Index x = 0; x < width; ++x) {
      const Between at = across_[x];
      for (int c = 0; c < kChanges; ++c)
        to[c * pitch + x] =
            at.interpolate(from[c * channel_step + at.first * step], from[c * channel_step + at.second * step]);
    }
    return to;
  }

  const BlockMix::In& in_;
  const Between* across_;
  Index pitch_, held_[2] = {-1, -1};
  float* rows_;
};

const Between* columns_between(Scratch& scratch, const BlockMix::In& in) {
  Between* across = scratch.take<Between>(in.ir.width());
  for (int x = 0; x < in.ir.width(); ++x) across[x] = Between(x, in.side, int(in.changes.width()));
  return across;
}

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

void backward(const BlockMeans::In& in, const BlockMeans::Out&, const BlockMeans::Out& grad_out,
              const BlockMeans::In& grad_in, const Context& context) {
  const Index side = in.side, height = in.image.height(), width = in.image.width(), blocks = grad_out.means.height();
  parallel_for(context.threads, plane_count(in.image) * blocks, [&](Index item, int) {
    const Plane grad_means(grad_out.means, item / blocks), grad_image(grad_in.image, item / blocks);
    const Index top = item % blocks * side, rows = std::min(side, height - top);
    const float* from = grad_means.row(item % blocks);
    for (Index left = 0; left < width; left += side, from += grad_means.step) {
      const Index columns = std::min(side, width - left);
      std::fill_n(grad_image.row(top) + left, columns, *from / float(rows * columns));
    }
    for (Index y = top + 1; y < top + rows; ++y) std::copy_n(grad_image.row(top), width, grad_image.row(y));
  });
}

void forward(const BlockMix::In& in, const BlockMix::Out& out, const Context& context) {
  Scratch scratch;
  const Index width = in.ir.width();
  const Between* across = columns_between(scratch, in);
  const Grid grid{plane_count(out.fused), in.ir.height(), width, 16 * in.side, int(width)};
  auto changes = scratch.per_thread(context.threads, [&] { return Changes(scratch, in, across); });
  parallel_for(context.threads, grid.count(), [&](Index item, int thread) {
    const Patch patch = grid[item];
    const Plane ir(in.ir, patch.image), vi(in.vi, patch.image), fused(out.fused, patch.image);
    for (Index y = patch.top; y < patch.top + patch.height; ++y) {
      const Changes::Row row = changes[thread].row(patch.image / in.ir.channels(), y);
      for (Index x = 0; x < width; x += kLanes) fused.write(y, x, row.mix(x, ir.read(y, x), vi.read(y, x)).value());
    }
  });
}

// Each row of blocks gathers from the rows of pixels that it reaches, so no two threads add to one place.
void backward(const BlockMix::In& in, const BlockMix::Out&, const BlockMix::Out& grad_out, const BlockMix::In& grad_in,
              const Context& context) {
  Scratch scratch;
  const Index height = in.ir.height(), width = in.ir.width(), pitch = round_up(width, kLanes),
              rows = in.changes.height();
  const Between* across = columns_between(scratch, in);
  auto changes = scratch.per_thread(context.threads, [&] { return Changes(scratch, in, across); });
  const auto lines = scratch.per_thread(context.threads, [&] { return scratch.take<float>(kChanges * pitch); });
  fill_zero(context.threads, grad_in.changes);
  parallel_for(context.threads, in.ir.batch() * rows, [&](Index item, int thread) {
    const Index image = item / rows, own = item % rows;
    float* line = lines[thread];
    std::fill_n(line, kChanges * pitch, 0.f);
    for (Index y = std::max<Index>(own - 1, 0) * in.side; y < std::min((own + 2) * in.side, height); ++y) {
      const Between down(int(y), in.side, int(rows));
      if (down.first != own && down.second != own) continue;
      const float share = down.interpolate(float(down.first == own), float(down.second == own));
      const Changes::Row row = changes[thread].row(image, y);
      for (Index plane = image * in.ir.channels(); plane < (image + 1) * in.ir.channels(); ++plane) {
        const Plane ir(in.ir, plane), vi(in.vi, plane), grad_fused(grad_out.fused, plane);
        for (Index x = 0; x < width; x += kLanes) {
          const Mix<Vec> grad = row.mix(x, ir.read(y, x), vi.read(y, x)).gradients(grad_fused.read(y, x));
          for (int c = 0; c < kChanges; ++c)
            store(line + c * pitch + x, load(line + c * pitch + x) + share * grad.change[c]);
          if (down.first == own && grad_in.ir) Plane(grad_in.ir, plane).write(y, x, grad.ir);
          if (down.first == own && grad_in.vi) Plane(grad_in.vi, plane).write(y, x, grad.vi);
        }
      }
    }
    for (int c = 0; c < kChanges && grad_in.changes; ++c) {
      for (Index x = 0; x < width; ++x) {
        const Between at = across[x];
        *grad_in.changes.at(image, c, own, at.first) += (1 - at.share) * line[c * pitch + x];
        *grad_in.changes.at(image, c, own, at.second) += at.share * line[c * pitch + x];
      }
    }
  });
}

}  // namespace pyfuse::PYFUSE_ISA
