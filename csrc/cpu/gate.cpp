// (channel gate + spatial gate) * x, in one read and one write. Memory bandwidth is the limit.
#include "cpu/pooler.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

// Writes a run of the result, and returns a copy of it in `spare`.
PYFUSE_INLINE const Vec* gate_run(const Gate::In& in, const Array& y, const Run& run, int block, Vec* spare) {
  const PerPixel spatial(in.spatial, 0, run);
  const Vec *x = view_run(in.x, run, block, spare), channel = load_channels(in.channel, run.image, block);
  store_run(y, run, block, [&](int i) { return spare[i] = (channel + spatial[i]) * x[i]; });
  return spare;
}

}  // namespace

void forward(const Gate::In& in, const Gate::Out& out, const Context& context) {
  for_each_block(in.x, bands(in.x.batch(), in.x), context.threads, [&](const Run& run, int block, Index) {
    Vec spare[kRun];
    gate_run(in, out.y, run, block, spare);
  });
}

void forward(const Gate::In& in, const Pooled<Gate>::Out& out, const Context& context) {
  Scratch scratch;
  const Grid grid = bands(in.x.batch(), in.x);
  const Pooler pooler(scratch, out.poolings, grid);
  parallel_for(context.threads, grid.count(), [&](Index item, int) {
    Vec spare[kRun];
    pooler.include(grid[item], [&](const Run& run, int block) { return gate_run(in, out.y, run, block, spare); });
  });
  pooler.finish();
}

void backward(const Gate::In& in, const Gate::Out&, const Gate::Out& grad_out, const Gate::In& grad_in,
              const Context& context) {
  Scratch scratch;
  const int blocks = blocks_of(in.x.channels());
  const Grid grid = bands(in.x.batch(), in.x);
  Vec* by_channel = scratch.zeros(grid.count() * blocks);
  parallel_for(context.threads, grid.count(), [&](Index item, int) {
    Vec spare_x[kRun], spare_grad[kRun], by_pixel[kRun] = {};
    for_each_run(grid[item], [&](const Run& run) {
      const PerPixel spatial(in.spatial, 0, run);
      for (int block = 0; block < blocks; ++block) {
        const Vec *x = view_run(in.x, run, block, spare_x), *grad = view_run(grad_out.y, run, block, spare_grad);
        const Vec channel = load_channels(in.channel, run.image, block);
        Vec sum{};
        for (int i = 0; i < run.count; ++i) {
          const Vec product = x[i] * grad[i];
          sum += product, by_pixel[i] = block ? by_pixel[i] + product : product;
        }
        by_channel[item * blocks + block] += sum;
        if (grad_in.x) store_run(grad_in.x, run, block, [&](int i) { return (channel + spatial[i]) * grad[i]; });
      }
      if (grad_in.spatial) store_lane_sums(grad_in.spatial, run, by_pixel);
    });
  });
  store_channel_totals(grad_in.channel, grid, by_channel);
}

}  // namespace pyfuse::PYFUSE_ISA
