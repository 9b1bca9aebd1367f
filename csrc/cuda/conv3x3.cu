// A convolution of up to 3x3 taps, for any channel count, with the skip and the activation fused.
// Tile   16 pixels wide and up to 32 tall (16 past 16 channels). Past 32 channels it runs in 32x32 squares of weights.
// Bytes  forward, per pixel and channel: 2 values (3 with a skip). Backward: 3 for each of its two kernels.
// Flops  18 C^2 per pixel in each kernel: 72 per byte at 16 channels in bfloat16.
// Limit  memory bandwidth on tensor cores; FMA rate in true float32.
#include "cuda/conv3x3.h"

#include "cuda/weight_sums.h"

namespace pyfuse::cuda {
namespace {

constexpr int kMostTaps = 9;
template <int C>
constexpr int kGroups = C == 16 ? 4 : 2;

Stencil stencil_of(const Array& weight, int dilation) { return {int(weight.height()), int(weight.width()), dilation}; }

// A gradient as the source makes this the transposed convolution.
struct Job {
  Source source;
  Conv conv;
  Stencil stencil;
  float slope;
  Array out;
};

template <class Math, int C>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<Math, C>)
    convolution(const __grid_constant__ Job job, const Grid grid) {
  if constexpr (kCompiled<Math>) {
    const bool transposed = job.source.is_gradient;
    const int first_result = int(blockIdx.y) * C, depth = job.source.map.channels();
    char* memory = shared_memory();
    const Tile<Math, C> weights(memory, weights_rect(job.stencil.taps(), C));
    float bias[C / 4] = {};
    PYFUSE_UNROLL
    for (int i = 0; i < C / 4; ++i) {
      const int c = first_result + Sums<Math, C, 1>::first_channel() + i;
      if (job.conv.bias && c < job.out.channels()) bias[i] = read(job.conv.bias, job.conv.bias.offset(c));
    }
    for (unsigned item = blockIdx.x; item < grid.count(); item += gridDim.x) {
      const Patch patch = grid[item];
      char* rest = memory;
      const Tile<Math, C> in(rest, job.stencil.reach(patch.rect));
      Sums<Math, C, kGroups<C>> sums(patch.rect);
      for (int first = 0; first < depth; first += C) {
        fill(in, job.source, patch.image, first);
        if (depth > C || item == blockIdx.x) {
          fill_weights(weights, 0, job.conv.weight,
                       {transposed ? first : first_result, transposed ? first_result : first, transposed});
        }
        wait_for_copies();
        __syncthreads();
        transposed ? sums.convolve_transposed(in, weights, 0, job.stencil, grid)
                   : sums.convolve(in, weights, 0, job.stencil);
        __syncthreads();
      }
      sums.transform([&](float value, int i) { return leaky_relu(value + bias[i], job.slope); });
      sums.write_to(job.out, patch.image, first_result);
    }
  }
}

struct WeightJob {
  Source input, grad;
  Stencil stencil;
  int in_squares;
  float* parts;
};

template <class Math, int C>
__global__ void __launch_bounds__(kThreads, kSummingBlocksAtOnce<Math, C>)
    weight_gradient(const __grid_constant__ WeightJob job, const Grid grid) {
  if constexpr (kCompiled<Math>) {
    WeightSums<Math, C, kMostTaps> sums;
    for (unsigned item = blockIdx.x; item < grid.count(); item += gridDim.x) {
      const Patch patch = grid[item];
      char* memory = shared_memory();
      const Tile<Math, C> in(memory, job.stencil.reach(patch.rect)), grad(memory, patch.rect);
      fill(in, job.input, patch.image, int(blockIdx.y) % job.in_squares * C);
      fill(grad, job.grad, patch.image, int(blockIdx.y) / job.in_squares * C);
      wait_for_copies();
      __syncthreads();
      sums.add(grad, in, patch.rect, job.stencil);
      __syncthreads();
    }
    const int taps = job.stencil.taps();
    sums.write_part(job.parts + (Index{blockIdx.y} * gridDim.x + blockIdx.x) * weight_part_floats(taps, C), taps);
  }
}

int halo_tile_bytes(const Stencil& stencil, int rows, int pixel_bytes) {
  return tile_bytes(stencil.reach({0, 0, rows, kTileWidth}).pixels(), pixel_bytes);
}

void run(const Job& job, const Context& context) {
  const int channels = std::max(job.source.map.channels(), job.out.channels());
  with_format(job.out.type, channels, context.card, context.allow_tf32, [&](auto math, auto width) {
    using Math = decltype(math);
    constexpr int C = decltype(width)::value;
    const auto bytes = [&](int rows) {
      return tile_bytes(job.stencil.taps() * C, C * Math::kBytes) +
             halo_tile_bytes(job.stencil, rows, C * Math::kBytes);
    };
    const Plan plan(convolution<Math, C>, job.out, kWarps * kGroups<C>, bytes, context);
    launch(convolution<Math, C>, {plan.blocks, ceil_div(job.out.channels(), C)}, plan.shared_bytes, context, job,
           plan.grid);
  });
}

}  // namespace

void convolution_backward(const Source& input, const Conv& conv, int dilation, const Source& grad, const Array& grad_x,
                          const Conv& grad_conv, const Context& context) {
  const Stencil stencil = stencil_of(conv.weight, dilation);
  if (grad_x) run({grad, {conv.weight, {}}, stencil, 1.f, grad_x}, context);
  if (!grad_conv.weight && !grad_conv.bias) return;
  const int channels = std::max(input.map.channels(), grad.map.channels());
  with_format(input.map.type, channels, context.card, context.allow_tf32, [&](auto math, auto width) {
    using Math = decltype(math);
    constexpr int C = decltype(width)::value;
    const int part = weight_part_floats(stencil.taps(), C), in_squares = ceil_div(input.map.channels(), C);
    const int squares = in_squares * ceil_div(grad.map.channels(), C);
    const auto bytes = [&](int rows) {
      return std::max(
          halo_tile_bytes(stencil, rows, C * Math::kBytes) + tile_bytes(rows * kTileWidth, C * Math::kBytes),
          part * int(sizeof(float)));
    };
    const Plan plan(weight_gradient<Math, C>, grad.map, kWarps * kGroups<C>, bytes, context);
    const int blocks = ceil_div(plan.blocks, squares);
    float* parts = context.workspace(Index{squares} * blocks * part);
    launch(weight_gradient<Math, C>, {blocks, squares}, plan.shared_bytes, context,
           WeightJob{input, grad, stencil, in_squares, parts}, plan.grid);
    WeightSink{grad_conv, C, stencil.taps(), in_squares, 1.f}.add_up(parts, squares, blocks, context);
  });
}

void forward(const Conv3x3::In& in, const Conv3x3::Out& out, const Context& context) {
  run({{in.x, false, in.skip}, in.conv, stencil_of(in.conv.weight, in.dilation), in.slope, out.y}, context);
}

// The skip's gradient is the input's, so only grad_in.x is written.
void backward(const Conv3x3::In& in, const Conv3x3::Out& out, const Conv3x3::Out& grad_out, const Conv3x3::In& grad_in,
              const Context& context) {
  convolution_backward({in.x, false, in.skip}, in.conv, in.dilation, {grad_out.y, true, {}, out.y, in.slope}, grad_in.x,
                       grad_in.conv, context);
}

}  // namespace pyfuse::cuda
