// The four poolings from one read of a feature map. Memory bandwidth is the limit.
#include "cpu/pooler.h"

namespace pyfuse::PYFUSE_ISA {

void forward(const Pool::In& in, const Pool::Out& out, const Context& context) {
  Scratch scratch;
  const Grid grid = bands(in.x.batch(), in.x);
  const Pooler pooler(scratch, out, grid);
  parallel_for(context.threads, grid.count(), [&](Index item, int) {
    Vec spare[kRun];
    pooler.include(grid[item], [&](const Run& run, int block) { return view_run(in.x, run, block, spare); });
  });
  pooler.finish();
}

void backward(const Pool::In& in, const Pool::Out& out, const Pool::Out& grad_out, const Pool::In& grad_in,
              const Context& context) {
  const int channels = in.x.channels(), blocks = blocks_of(channels);
  const Grid grid = bands(in.x.batch(), in.x);
  parallel_for(context.threads, grid.count(), [&](Index item, int) {
    Vec spare[kRun], ties[kRun] = {};
    for_each_run(grid[item], [&](const Run& run) {
      const PerPixel pixel_max(out.maps, 1, run);
      PerPixel by_mean(grad_out.maps, 0, run), by_max(grad_out.maps, 1, run);
      for (int block = 0; block < blocks; ++block) {
        const Vec* x = view_run(in.x, run, block, spare);
        const Vec one = first_lanes(channels - block * kLanes) ? splat(1) : Vec{};
        for (int i = 0; i < run.count; ++i) ties[i] = (block ? ties[i] : Vec{}) + (x[i] == pixel_max[i] ? one : Vec{});
      }
      for (int i = 0; i < run.count; i += kLanes) {
        store(by_mean.values + i, load(by_mean.values + i) / float(channels));
        store(by_max.values + i, load(by_max.values + i) / fold_each(ties + i, add));
      }
      for (int block = 0; block < blocks; ++block) {
        const Vec* x = view_run(in.x, run, block, spare);
        const Vec max = load_channels(out.max, run.image, block);
        const Vec everywhere = load_channels(grad_out.mean, run.image, block) / float(in.x.pixels());
        const Vec at_max = load_channels(grad_out.max, run.image, block) / load_channels(out.ties, run.image, block);
        store_run(grad_in.x, run, block, [&](int i) {
          return everywhere + by_mean[i] + (x[i] == max ? at_max : Vec{}) +
                 (x[i] == pixel_max[i] ? splat(by_max[i]) : Vec{});
        });
      }
    });
  });
}

}  // namespace pyfuse::PYFUSE_ISA
