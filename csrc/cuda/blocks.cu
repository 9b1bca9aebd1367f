// A shrunk model's passes over its full-size pictures, and their gradients. A thread walks down one column of pixels.
// Tile   4 rows of blocks by 32 columns for each warp. The means take 8 rows of blocks by about 256 columns.
// Bytes  per float32 pixel: 4 for the means, either way, and 12 for the mix. Its backward pass reads 12, writes 4 for
//        each source's gradient, and passes 20 / side to a second launch, which gathers them across.
// Flops  per pixel: 1 for the means, and about 22 for the mix or 38 for its backward pass.
// Limit  memory bandwidth in float32. At half precision, instruction issue: the mix takes 2 warp instructions a pixel.
#include "common/block_terms.h"
#include "cuda/patches.h"
#include "cuda/stream.h"

namespace pyfuse::cuda {
namespace {

constexpr int kBand = 4;        // rows of blocks that a warp takes
constexpr int kRowsAtOnce = 4;  // rows of pixels whose loads are in flight together

// Rows of blocks by columns of pixels.
Grid band_grid(const Array& image, int side) {
  return {image.batch() * image.channels(), int(ceil_div(image.height(), side)), int(image.width()), kBand, kWarpSize};
}

Blocks warp_for_each(const Grid& grid) { return {ceil_div(grid.count(), kWarps)}; }

// A thread's share of a band_grid.
struct Column {
  Index plane;
  int x, top, bottom;  // top and bottom count rows of blocks
  bool real;

  PYFUSE_DEVICE explicit Column(const Grid& grid) {
    const Patch patch = grid[blockIdx.x * kWarps + warp_number()];
    plane = patch.image, x = patch.rect.left + lane_number();
    top = patch.rect.top, bottom = minimum(top + kBand, grid.height);
    real = plane < grid.images && x < grid.width;
  }
};

// How many pixels a block has along one axis: fewer than `side` at the far edge.
PYFUSE_DEVICE int extent(int block, int side, int pixels) { return minimum(side, pixels - block * side); }

// The first pixel that is interpolated between this block and the next.
PYFUSE_DEVICE int first_after(int block, int side) { return block ? block * side + side / 2 : 0; }

// How far a pixel lies past a block's centre, in pixels.
PYFUSE_DEVICE float past_centre(int pixel, int block, int side) {
  return float(pixel - block * side) - 0.5f * float(side - 1);
}

// The grid counts blocks. Threads sum down the columns, and then each warp sums across one row of blocks.
template <class T>
__global__ void __launch_bounds__(kThreads)
    block_means(const __grid_constant__ BlockMeans::In in, const __grid_constant__ Array means, const Grid grid) {
  const auto [number, own] = grid[blockIdx.x];
  const Element<T>* image = plane<T>(in.image, number);
  const int side = in.side, height = int(in.image.height()), width = int(in.image.width());
  const int right = minimum((own.left + own.width) * side, width);
  float sums[kWarps] = {};
  PYFUSE_KEEP_LOOP
  for (int x = own.left * side + thread_number(); x < right; x += kThreads) {
    PYFUSE_KEEP_LOOP
    for (int y = own.top * side; y < minimum((own.top + 1) * side, height); ++y) {
      PYFUSE_UNROLL
      for (int i = 0; i < kWarps; ++i)
        sums[i] += y + i * side < height ? to_float<T>(image[(y + i * side) * width + x]) : 0.f;
    }
  }
  float* columns = reinterpret_cast<float*>(shared_memory());
  PYFUSE_UNROLL
  for (int i = 0; i < kWarps; ++i) columns[i * kThreads + thread_number()] = sums[i];
  __syncthreads();
  const int row = own.top + warp_number();
  if (row >= grid.height) return;
  PYFUSE_KEEP_LOOP
  for (int block = own.left + lane_number(); block < minimum(own.left + own.width, grid.width); block += kWarpSize) {
    const float* first = columns + warp_number() * kThreads + (block - own.left) * side;
    float sum = 0;
    for (int i = 0; i < minimum(side, kThreads); ++i) sum += first[i];
    write(means, (number * grid.height + row) * grid.width + block,
          sum / float(extent(row, side, height) * extent(block, side, width)));
  }
}

__global__ void __launch_bounds__(kThreads)
    block_means_backward(const __grid_constant__ Array grad_means, const __grid_constant__ Array grad_image,
                         const Grid grid, int side) {
  const Column column(grid);
  if (!column.real) return;
  const Plane from(grad_means, column.plane);
  const int block = column.x / side, height = int(grad_image.height());
  float grads[kBand];
  PYFUSE_UNROLL
  for (int i = 0; i < kBand; ++i) grads[i] = from.at(minimum(column.top + i, column.bottom - 1), block);
  Index at = (column.plane * height + column.top * side) * grid.width + column.x;
  PYFUSE_UNROLL
  for (int i = 0; i < kBand; ++i) {
    const int rows = extent(column.top + i, side, height);
    if (rows <= 0) return;
    const float grad = grads[i] / float(rows * extent(block, side, grid.width));
    PYFUSE_KEEP_LOOP
    for (int y = 0; y < rows; ++y, at += grid.width) write(grad_image, at, grad);
  }
}

template <int Images>
struct MixJob {
  Array images[Images];  // contiguous, and of the result's type: ir, vi, and in the backward pass the result's gradient
  Array changes;
  int side;
  float per_side;
  Grid grid;
};

// One image's changes, interpolated across at one column of pixels.
class WidenedChanges {
 public:
  PYFUSE_DEVICE WidenedChanges(const Array& changes, unsigned image, int x, int side)
      : changes_(changes),
        across_(x, side, int(changes.width())),
        first_(kept_in_registers(address(changes, changes.offset(image, 0, 0, across_.first)))),
        second_(kept_in_registers(address(changes, changes.offset(image, 0, 0, across_.second)))) {}

  PYFUSE_DEVICE void read(int row, float (&values)[kChanges]) const {
    branch_on_type(changes_.type, [&](auto type) { read<decltype(type)>(row, values); });
  }

 private:
  template <class T>
  PYFUSE_DEVICE void read(unsigned row, float (&values)[kChanges]) const {
    PYFUSE_UNROLL
    for (int c = 0; c < kChanges; ++c) {
      const auto at = [&](const char* column) {
        return to_float<T>(reinterpret_cast<const Element<T>*>(column)[changes_.offset(0, c, row)]);
      };
      values[c] = across_.interpolate(at(first_), at(second_));
    }
  }

  const Array& changes_;
  Between across_;
  const char *first_, *second_;
};

// For each row of blocks, walks the pixels that are interpolated between it and the next. At each it calls
// `visit(its number, its Mix, the images' values there, the next row's share)`, and after the last `finish(row)`.
template <class T, int Images, class Visit, class Finish>
PYFUSE_DEVICE void walk(const MixJob<Images>& job, const Column& column, Visit visit, Finish finish) {
  const int side = job.side, height = int(job.images[0].height()), width = job.grid.width;
  const WidenedChanges changes(job.changes, unsigned(column.plane) / job.images[0].channels(), column.x, side);
  const Element<T>* images[Images];
  PYFUSE_UNROLL
  for (int k = 0; k < Images; ++k) images[k] = plane<T>(job.images[k], column.plane);
  float above[kChanges], below[kChanges];
  changes.read(column.top, below);
  PYFUSE_KEEP_LOOP
  for (int row = column.top; row < column.bottom; ++row) {
    const int next = minimum(row + 1, job.grid.height - 1), end = minimum(first_after(row + 1, side), height);
    const float share_per_pixel = next > row ? job.per_side : 0.f;
    PYFUSE_UNROLL
    for (int c = 0; c < kChanges; ++c) above[c] = below[c];
    changes.read(next, below);
    PYFUSE_KEEP_LOOP
    for (int top = first_after(row, side); top < end; top += kRowsAtOnce) {
      int pixels[kRowsAtOnce];
      float values[kRowsAtOnce][Images];
      PYFUSE_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i) {
        pixels[i] = minimum(top + i, end - 1) * width + column.x;
        PYFUSE_UNROLL
        for (int k = 0; k < Images; ++k) values[i][k] = to_float<T>(images[k][pixels[i]]);
      }
      PYFUSE_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const float share = fmaxf(past_centre(top, row, side) + float(i), 0) * share_per_pixel;
        Mix<float> mix{values[i][0], values[i][1], {}};
        PYFUSE_UNROLL
        for (int c = 0; c < kChanges; ++c) mix.change[c] = above[c] + share * (below[c] - above[c]);
        if (top + i < end) visit(pixels[i], mix, values[i], share);
      }
    }
    finish(row);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    block_mix(const __grid_constant__ MixJob<2> job, const __grid_constant__ Array fused) {
  const Column column(job.grid);
  if (!column.real) return;
  Element<T>* to = plane<T>(fused, column.plane);
  const auto visit = [&](int pixel, const Mix<float>& mix, const float*, float) {
    to[pixel] = to_element<T>(mix.value());
  };
  walk<T>(job, column, visit, [](int) {});
}

// The changes' gradients, summed down the columns of pixels. A plane has a line for each row of blocks, and after each
// band one more, for what that band owes to the first row of the next.
struct ColumnSums {
  struct alignas(16) Sum {
    float change[kChanges], padding;
  };

  Sum* data;
  int lines, width;

  PYFUSE_DEVICE Sum* line(Index plane, int row) const { return data + (plane * lines + row + row / kBand) * width; }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    block_mix_backward(const __grid_constant__ MixJob<3> job, const __grid_constant__ BlockMix::In grad_in,
                       const ColumnSums sums) {
  const Column column(job.grid);
  if (!column.real) return;
  const Index start = column.plane * job.images[0].pixels();
  ColumnSums::Sum above{}, below{};
  const auto visit = [&](int pixel, const Mix<float>& mix, const float* values, float share) {
    const Mix<float> grads = mix.gradients(values[2]);
    if (grad_in.ir) write(grad_in.ir, start + pixel, grads.ir);
    if (grad_in.vi) write(grad_in.vi, start + pixel, grads.vi);
    PYFUSE_UNROLL
    for (int c = 0; c < kChanges; ++c)
      above.change[c] += (1 - share) * grads.change[c], below.change[c] += share * grads.change[c];
  };
  walk<T>(job, column, visit, [&](int row) {
    if (!sums.data) return;
    ColumnSums::Sum* to = sums.line(column.plane, row) + column.x;
    *to = above;
    if (row + 1 == column.bottom) to[sums.width] = below;
    above = below, below = {};
  });
}

// A thread gathers one block's gradients from the columns on either side of its centre, in each of the image's planes.
__global__ void __launch_bounds__(kThreads)
    gather_changes(const ColumnSums sums, const __grid_constant__ Array grad, const Grid grid, int planes, int side) {
  const auto [image, own] = grid[blockIdx.x];
  const int row = own.top + warp_number(), block = own.left + lane_number();
  if (!grid.holds(row, block)) return;
  const int left = max(first_after(block, side) - side, 0), right = minimum(first_after(block + 1, side), sums.width);
  const float before = block ? 1 / float(side) : 0.f, after = block + 1 < grid.width ? 1 / float(side) : 0.f;
  float totals[kChanges] = {};
  PYFUSE_KEEP_LOOP
  for (Index plane = image * planes; plane < (image + 1) * planes; ++plane) {
    PYFUSE_KEEP_LOOP
    for (int owed = 0; owed <= int{row && row % kBand == 0}; ++owed) {
      const ColumnSums::Sum* line = sums.line(plane, row) - owed * sums.width;
      for (int x = left; x < right; ++x) {
        const float past = past_centre(x, block, side), weight = 1 - past * (past < 0 ? -before : after);
        const ColumnSums::Sum sum = line[x];
        PYFUSE_UNROLL
        for (int c = 0; c < kChanges; ++c) totals[c] += weight * sum.change[c];
      }
    }
  }
  PYFUSE_UNROLL
  for (int c = 0; c < kChanges; ++c) write(grad, grad.offset(image, c, row, block), totals[c]);
}

template <int Images>
MixJob<Images> mix_job(const BlockMix::In& in, const Array (&images)[Images], const Context& context) {
  const Dense dense(in.ir.type, context);
  MixJob<Images> job{{}, in.changes, in.side, 1 / float(in.side), band_grid(in.ir, in.side)};
  for (int i = 0; i < Images; ++i) job.images[i] = dense.planes(images[i]);
  return job;
}

}  // namespace

void forward(const BlockMeans::In& in, const BlockMeans::Out& out, const Context& context) {
  // As many blocks as the threads span, in a multiple of 8 where that fits, so that tiles start on whole sectors.
  const int max_span = std::max(kThreads / in.side, 1), span = max_span < 8 ? max_span : max_span / 8 * 8;
  const Array& means = out.means;
  const Grid grid{means.batch() * means.channels(), int(means.height()), int(means.width()), kWarps, span};
  const BlockMeans::In dense{Dense(in.image.type, context).planes(in.image), in.side};
  with_type(in.image.type, [&](auto type) {
    launch(block_means<decltype(type)>, {grid.count()}, kWarps * kThreads * sizeof(float), context, dense, means, grid);
  });
}

void backward(const BlockMeans::In& in, const BlockMeans::Out&, const BlockMeans::Out& grad_out,
              const BlockMeans::In& grad_in, const Context& context) {
  if (!grad_in.image) return;
  const Grid grid = band_grid(grad_in.image, in.side);
  launch(block_means_backward, warp_for_each(grid), 0, context, grad_out.means, grad_in.image, grid, in.side);
}

void forward(const BlockMix::In& in, const BlockMix::Out& out, const Context& context) {
  const MixJob<2> job = mix_job(in, {in.ir, in.vi}, context);
  with_type(in.ir.type,
            [&](auto type) { launch(block_mix<decltype(type)>, warp_for_each(job.grid), 0, context, job, out.fused); });
}

void backward(const BlockMix::In& in, const BlockMix::Out&, const BlockMix::Out& grad_out, const BlockMix::In& grad_in,
              const Context& context) {
  const MixJob<3> job = mix_job(in, {in.ir, in.vi, grad_out.fused}, context);
  const Grid& bands = job.grid;
  ColumnSums sums{nullptr, bands.height + ceil_div(bands.height, kBand), bands.width};
  if (grad_in.changes) sums.data = context.workspace<ColumnSums::Sum>(bands.images * sums.lines * sums.width);
  with_type(in.ir.type, [&](auto type) {
    launch(block_mix_backward<decltype(type)>, warp_for_each(bands), 0, context, job, grad_in, sums);
  });
  if (!grad_in.changes) return;
  const Grid blocks{in.changes.batch(), int(in.changes.height()), int(in.changes.width()), kWarps, kWarpSize};
  launch(gather_changes, {blocks.count()}, 0, context, sums, grad_in.changes, blocks, in.ir.channels(), in.side);
}

}  // namespace pyfuse::cuda
