// HPDCB's backward pass: the plain convolution's kernel for the 3x3, and then one launch for each dilated branch, which
// recomputes its 1x3 result, gives both its weight gradients, and adds to the input's gradient.
// Tile   16 pixels wide and 16 tall, or up to 32 on a small map. Halos are one dilation; the input's is two, across.
// Bytes  per pixel and channel, all four launches together: 15 values and 4 bytes of ReLU bits.
// Flops  about 145 C^2 per pixel, halos included.
// Limit  instruction issue and shared-memory bandwidth alike: per pixel and branch, 36 instructions, 9 wavefronts.
#include "cuda/hpdcb.h"
#include "cuda/weight_sums.h"

namespace pyfuse::cuda {
namespace {

constexpr int kWideRuns = 3;  // of 16 pixels in raster order: as many as cover a warp's rows with their halo
constexpr int kMaxPixels = tile_pixels(kWarps * kBackwardRows, {kHpdcbHalo, kHpdcbHalo});
static_assert(kBackwardRows * (kTileWidth + 2 * kHpdcbHalo) <= kWideRuns * kGroup);

struct Job {
  Map x, grad, active;
  PaddedGradient grad_x;
  Filter row, backwards[2];  // the 1x3; and the 3x1 and the 1x3, both transposed
  Array row_bias;
  ChannelValues bias;
  int dilation;
  float* parts[2];  // of the 1x3's and the 3x1's gradients, if any of those are wanted
  Tile x_tile, grad_tile, middle;
  Stencil row_over_x, column_over_grad, row_over_middle;
  Tiling tiling;
};

template <class Math, int G>
int lay_out(int rows, Job& job) {
  const int d = job.dilation;
  SharedLayout<Math> layout;
  job.x_tile = layout.tile(rows, {0, 2 * d}, G);
  job.grad_tile = layout.tile(rows, {d, d}, G);
  job.middle = layout.tile(rows, {0, d}, G);
  for (Filter* filter : {&job.row, job.backwards, job.backwards + 1})
    filter->start = layout.take(Squares<Math, G>::bytes(3));
  job.bias = layout.channel_values(G);
  return std::max(layout.bytes, kWeightSumsBytes);
}

// Convolves `source` over the whole of the middle tile, and calls `update(stored, sums)` on each lane's share of it.
template <class Math, int G, class Start, class Update>
PYFUSE_DEVICE void convolve_into_middle(const Job& job, const Tile& source, const Stencil& stencil,
                                        const Filter& filter, Start start, Update update) {
  const Tile& middle = job.middle;
  PYFUSE_KEEP_LOOP
  for (int first = warp_number() * kWideRuns * kGroup; __all_sync(kAllLanes, first < middle.pixels);
       first += kWarps * kWideRuns * kGroup) {
    Sums sums[kWideRuns][G];
    int corners[kWideRuns];
    PYFUSE_UNROLL
    for (int m = 0; m < kWideRuns; ++m) {
      const int pixel = min(first + m * kGroup + lane_number() % kGroup, middle.pixels - 1);
      corners[m] = pixel + middle.row_of(pixel) * (source.width - middle.width);
      PYFUSE_UNROLL
      for (int n = 0; n < G; ++n) sums[m][n] = m ? sums[0][n] : start(n);
    }
    convolve(sums, source, corners, stencil, Squares<Math, G>{filter.start, 3});
    PYFUSE_UNROLL
    for (int n = 0; n < G; ++n) {
      char* own = middle.at<Math>(first + Sums::row(), n * kGroup + Sums::first_channel());
      PYFUSE_UNROLL
      for (int k = 0; k < 2 * kWideRuns; ++k) {
        if (first + Sums::row() + 8 * k < middle.pixels)
          update(*reinterpret_cast<Owned<Math>*>(own + 8 * k * kSlotBytes), sums[k / 2][n].value[k % 2]);
      }
    }
  }
}

template <class Math, int G>
__global__ void __launch_bounds__(kThreads) branch_gradient(const __grid_constant__ Job job) {
  if constexpr (kCompiled<Math>) {
    if (thread_number() < G * kGroup) job.bias.set(thread_number(), read_or_zero(job.row_bias, thread_number()));
    unsigned turn = 0;
    stage<Math, G, false>(job.row, 0, 0, turn, Unscaled());
    PYFUSE_KEEP_LOOP
    for (int i = 0; i < 2; ++i) stage<Math, G, true>(job.backwards[i], 0, 0, turn, Unscaled());
    WeightSums<Math, G, 3> row_sums, column_sums;
    const int d = job.dilation, rows = job.tiling.rows;
    job.tiling.for_each_tile([&](const TilePlace& place) {
      PYFUSE_KEEP_LOOP
      for (int group = 0; group < G; ++group) {
        fill_from<Math, Padding::kReplicate, kMaxPixels>(job.x_tile, group, place, job.x, group * kGroup);
        fill_masked<Math, kMaxPixels>(job.grad_tile, group, place, job.grad, job.active, d, group * kGroup);
      }
      __syncthreads();
      convolve_into_middle<Math, G>(
          job, job.x_tile, job.row_over_x, job.row, [&](int n) { return job.bias.as_sums(n); },
          [](Owned<Math>& middle, const float (&sums)[kOwned]) { store_shared(middle, rectified<Math>(sums)); });
      __syncthreads();
      if (job.parts[0]) column_sums.add(job.grad_tile, d, job.column_over_grad, job.middle, d, rows);
      __syncthreads();  // the middle makes way for its gradient
      convolve_into_middle<Math, G>(
          job, job.grad_tile, job.column_over_grad, job.backwards[0], [](int) { return Sums{}; },
          [](Owned<Math>& middle, const float (&sums)[kOwned]) {
            float values[kOwned];
            from_packet<Math>(Owned<Math>(middle), values);
            PYFUSE_UNROLL
            for (int i = 0; i < kOwned; ++i) values[i] = values[i] <= 0.f ? 0.f : sums[i];
            store_shared(middle, as_operands<Math>(values));
          });
      __syncthreads();
      if (job.parts[0]) row_sums.add(job.middle, 0, job.row_over_middle, job.x_tile, 2 * d, rows);
      const Squares<Math, G> weights{job.backwards[1].start, 3};
      job.grad_x.write_convolution(job.middle, job.row_over_middle, weights, G, job.tiling, place, 0, true);
    });
    if (!job.parts[0]) return;
    row_sums.write_part(job.parts[0], job.tiling.block(), job.row_over_middle);
    column_sums.write_part(job.parts[1], job.tiling.block(), job.column_over_grad);
  }
}

template <class Math, int G>
void branches_backward(const Hpdcb::In& in, const Hpdcb::In& grad_in, Job job, const Context& context) {
  WeightSink<2 * kBranches> sink{{}, PartShape::of<Math, G>(3)};
  bool wanted = false;
  for (int i = 0; i < kBranches; ++i)
    sink.grads[2 * i] = grad_in.branch[i].row, sink.grads[2 * i + 1] = grad_in.branch[i].column;
  for (const Conv& grad : sink.grads) wanted |= grad.weight || grad.bias;
  if (!wanted && !job.grad_x.map) return;
  job.dilation = kBranches;  // which needs the most memory; one tiling for all lets one launch add up all their parts
  job.tiling = Tiling::plan(
      branch_gradient<Math, G>, Extent::of(in.x), kHpdcbHalo, kBackwardHeights,
      [&](int rows) { return lay_out<Math, G>(rows, job); }, context);
  const Index blocks = job.tiling.blocks_per_slice(), floats = blocks * sink.shape.floats();
  float* parts = wanted ? context.workspace(2 * kBranches * floats) : nullptr;
  for (int i = 0; i < kBranches; ++i) {
    const auto& [row, column] = in.branch[i];
    job.dilation = i + 1, job.row_bias = row.bias;
    job.row.weight = job.backwards[1].weight = row.weight, job.backwards[0].weight = column.weight;
    const int shared_bytes = lay_out<Math, G>(job.tiling.rows, job);
    job.row_over_x = Stencil::over(job.x_tile, row.weight, job.dilation, false);
    job.column_over_grad = Stencil::over(job.grad_tile, column.weight, job.dilation, true);
    job.row_over_middle = Stencil::over(job.middle, row.weight, job.dilation, true);
    if (wanted) job.parts[0] = parts + 2 * i * floats, job.parts[1] = job.parts[0] + floats;
    launch(branch_gradient<Math, G>, job.tiling.blocks(), shared_bytes, context, job);
  }
  if (wanted) sink.add_up(parts, blocks, context);
}

}  // namespace

int min_hpdcb_backward_bytes(const Card& card, Type type, int channels) {
  Job job{};
  job.dilation = kBranches;
  int bytes = 0;
  with_format(type, channels, card, false,
              [&](auto math, auto groups) { bytes = lay_out<decltype(math), decltype(groups)::value>(kMinRows, job); });
  return bytes;
}

void backward(const Hpdcb::In& in, const Hpdcb::Out& out, const Hpdcb::Out& grad_out, const Hpdcb::In& grad_in,
              const Context& context) {
  const int channels = std::max(in.x.channels(), grad_out.y.channels());
  with_format(grad_out.y.type, channels, context.card, context.allow_tf32, [&](auto math, auto groups) {
    using Math = decltype(math);
    Dense dense(Math::kType, context);
    Job job{};
    job.x = dense.input(in.x), job.grad = dense.input(grad_out.y), job.active = as_map(out.active);
    job.grad_x = PaddedGradient::of(in.x, grad_in.x, kHpdcbHalo, dense);
    convolution_backward(Math::kType, {job.x}, in.square.weight, 1, {job.grad, {}, {}, 1, job.active}, job.grad_x,
                         grad_in.square, context);
    branches_backward<Math, decltype(groups)::value>(in, grad_in, job, context);
    job.grad_x.fold(Math::kType, context);
    dense.finish();
  });
}

}  // namespace pyfuse::cuda
