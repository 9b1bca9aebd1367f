// A 3x3 convolution, one tile at a time, with the skip added on the way in and the activation on the way out.
#include <climits>

#include "cpu/square.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

void load_input(const Tiling& tiling, const Conv3x3::In& in, const Patch& patch, Vec* tile) {
  tiling.load_padded(in.x, in.skip, patch, round_up(patch.height, 4), round_up(patch.width, 4), tile);
}

// One output channel would leave all lanes but one idle, so here the lanes hold the input's channels instead.
void forward_to_one_channel(const Conv3x3::In& in, const Array& out, const Context& context) {
  Scratch scratch;
  const Array& weight = in.conv.weight;
  const int blocks = blocks_of(in.x.channels());
  const float slope = in.slope, bias = *in.conv.bias.at(0);
  const Tiling tiling(in.x, 1, blocks, context.threads);
  Vec* taps = scratch.take(9 * blocks);
  for (int i = 0; i < 9 * blocks; ++i) load_run(weight, {0, i / 3 % 3, i % 3, 1}, i / 9, taps + i);
  const auto tiles = scratch.per_thread(context.threads, [&] { return scratch.take(blocks * tiling.plane); });
  for_each_patch(context.threads, tiling.grid, [&](const Patch& patch, const Patch& next, int thread) {
    load_input(tiling, in, patch, tiles[thread]);
    Prefetcher prefetcher;
    prefetcher.start({{in.x, next, 1}});
    const int pitch = tiling.pitch, width = patch.width;
    for (int y = 0; y < patch.height; ++y) {
      Vec sums[kWidestTile] = {};
      for (int block = 0; block < blocks; ++block) {
        const Vec *corner = tiles[thread] + block * tiling.plane + tiling.offset(y - 1, -1), *w = taps + 9 * block;
        Stretch& ahead = prefetcher.stretch();
        for (int x = 0; x < width; ++x) {
          ahead.fetch<2>();
          PYFUSE_UNROLL
          for (int tap = 0; tap < 9; ++tap) sums[x] += w[tap] * corner[tap / 3 * pitch + x + tap % 3];
        }
      }
      float* row = out.at(patch.image, 0, patch.top + y, patch.left);
      for (int x = 0; x < width; x += kLanes)
        store(row + x, leaky_relu(fold_each(sums + x, add) + bias, slope), width - x);
    }
  });
}

// What a block of channels goes through before the activation.
struct ScaleAndShift {
  Vec scale, shift;
};

void forward_to_many(const Conv3x3::In& in, const Array& out, const Context& context,
                     const std::vector<ScaleAndShift>& norm) {
  struct Worker {
    Square filter;
    Sites sites;
    Vec *x, *y;
  };
  Scratch scratch;
  const int channels = std::max(in.x.channels(), out.channels()), blocks = blocks_of(channels);
  const float slope = in.slope;
  const Tiling tiling(in.x, 1, 2 * blocks, context.threads);
  const auto filter = weights_maker(channels, [&] { return Square(scratch, in.conv, false); });
  auto workers = scratch.per_thread(context.threads, [&] {
    return Worker{filter().with_panels(scratch),
                  {scratch, tiling, channels},
                  scratch.take(blocks * tiling.plane),
                  scratch.take(blocks * tiling.plane)};
  });
  for_each_patch(context.threads, tiling.grid, [&](const Patch& patch, const Patch& next, int thread) {
    Worker& worker = workers[thread];
    load_input(tiling, in, patch, worker.x);
    worker.sites.ahead.start({{out, worth_streaming(out) ? Patch{} : patch, 0}, {in.x, next, 1}, {in.skip, next, 1}});
    worker.filter.forward(tiling, patch, worker.sites, worker.x, [y = worker.y](int at, Vec value) { y[at] = value; });
    tiling.for_each_row(patch, out.channels(), [&](const Run& run, int block, int at) {
      store_run(out, run, block, [row = worker.y + at, by = norm[block], slope](int i) {
        return leaky_relu(row[i] * by.scale + by.shift, slope);
      });
    });
  });
}

}  // namespace

void forward(const Conv3x3::In& in, const Conv3x3::Out& out, const Context& context) {
  if (out.y.channels() == 1) return forward_to_one_channel(in, out.y, context);
  forward_to_many(in, out.y, context, std::vector(blocks_of(out.y.channels()), ScaleAndShift{splat(1), Vec{}}));
}

void forward(const NormedConv3x3::In& in, const NormedConv3x3::Out& out, const Context& context) {
  std::vector<ScaleAndShift> norm;
  for (int block = 0; block < blocks_of(out.y.channels()); ++block) {
    const Vec scale = load_block(in.norm.weight, block) / square_root(load_block(in.variance, block) + in.eps);
    norm.push_back({scale, load_block(in.norm.bias, block) - load_block(in.mean, block) * scale});
  }
  forward_to_many({in.x, in.conv, in.skip, in.slope, 1}, out.y, context, norm);
}

// The skip's gradient is the input's, so only grad_in.x is written.
void backward(const Conv3x3::In& in, const Conv3x3::Out& out, const Conv3x3::Out& grad_out, const Conv3x3::In& grad_in,
              const Context& context) {
  struct Worker {
    Square filter;
    Sites sites;
    Vec *x, *grad_y, *grad_x;
    FilterSums sums;
    Patch last{0, 0, 0, INT_MAX, INT_MAX};
  };
  Scratch scratch;
  const int out_channels = grad_out.y.channels(), channels = std::max(in.x.channels(), out_channels);
  const float slope = in.slope;
  const Tiling tiling(in.x, 1, 3 * blocks_of(channels), context.threads);
  const int size = blocks_of(channels) * tiling.plane;
  const auto filter = weights_maker(channels, [&] { return Square(scratch, in.conv, true); });
  auto workers = scratch.per_thread(context.threads, [&] {
    const Square own = filter().with_panels(scratch);
    return Worker{own,
                  {scratch, tiling, channels},
                  scratch.take(size),
                  scratch.take(size),
                  scratch.take(size),
                  own.new_sums(scratch, grad_in.conv)};
  });
  tiling.sum_tiles_into(grad_in.x, context.threads, [&](const Patch& patch, const Patch& next, int thread) {
    Worker& worker = workers[thread];
    if (worker.sums.weights) load_input(tiling, in, patch, worker.x);
    // What lies outside the patch must be zero, and stays so while patches only grow.
    if (patch.height < worker.last.height || patch.width < worker.last.width) tiling.clear(worker.grad_y, out_channels);
    worker.last = patch;
    tiling.for_each_row(patch, out_channels, [&](const Run& run, int block, int at) {
      Vec *grad = worker.grad_y + at, spare[kWidestTile];
      load_run(grad_out.y, run, block, grad);
      if (!out.y) return;
      const Vec* y = view_run(out.y, run, block, spare);
      for (int i = 0; i < run.count; ++i) grad[i] = leaky_relu_gradient(y[i], grad[i], slope);
    });
    if (grad_in.x) tiling.clear(worker.grad_x, in.x.channels());
    worker.sites.ahead.start(
        {{grad_in.x, patch, 1}, {in.x, next, 1}, {in.skip, next, 1}, {grad_out.y, next, 0}, {out.y, next, 0}});
    worker.filter.backward(
        tiling, patch, worker.sites, worker.x, [grad = worker.grad_y](int at) { return grad[at]; }, worker.sums,
        grad_in.x ? worker.grad_x : nullptr);
    return worker.grad_x;
  });
  for (int thread = 1; thread < context.threads; ++thread) workers[0].sums.include(workers[thread].sums);
  workers[0].filter.store_gradients(workers[0].sums, grad_in.conv);
}

}  // namespace pyfuse::PYFUSE_ISA
