// HPDCB up to 32 channels. Forward is one launch: all 27 taps' weights, the input tile and each 1x3 result stay in
// shared memory, and the sum of the branches in registers. Backward is one launch for each dilated branch, which
// recomputes its 1x3 result and gives both weight gradients, beside the plain convolution's kernels for the 3x3.
// Tile   16 pixels wide; forward up to 24 tall (16 past 16 channels) and backward up to 16, with a halo of 3.
// Bytes  per pixel and channel: forward 2 values, and 1 byte of ReLU bits in training; backward 16 values, 5 bytes.
// Flops  forward 54 C^2 per pixel: 216 per byte at 16 channels in bfloat16. Backward 126 C^2.
// Limit  shared-memory bandwidth: each tap reads the tile again, 27 C values per pixel for 2 C of global traffic.
#include "cuda/conv3x3.h"
#include "cuda/weight_sums.h"

namespace pyfuse::cuda {
namespace {

constexpr int kBranches = Hpdcb::kBranches, kHalo = kBranches, kConvs = 1 + 2 * kBranches, kTaps = 9 + 6 * kBranches;
constexpr int kBackwardRows = 16;
template <int C>
constexpr int kGroups = C == 16 ? 3 : 2;

PYFUSE_SHARED Stencil row_stencil(int dilation) { return {1, 3, dilation}; }
PYFUSE_SHARED Stencil column_stencil(int dilation) { return {3, 1, dilation}; }

int forward_bytes(int rows, int channels, int pixel_bytes) {
  const Rect rect{0, 0, rows, kTileWidth};
  return kConvs * channels * int(sizeof(float)) + tile_bytes(kTaps * channels, pixel_bytes) +
         tile_bytes(rect.grown(kHalo, kHalo).pixels(), pixel_bytes) +
         tile_bytes(rect.grown(kHalo, 0).pixels(), pixel_bytes);
}

int backward_bytes(int rows, int dilation, int channels, int pixel_bytes) {
  const Rect around = Rect{0, 0, rows, kTileWidth}.grown(dilation, dilation);
  return channels * int(sizeof(float)) + tile_bytes(9 * channels, pixel_bytes) +
         tile_bytes(around.grown(0, dilation).pixels(), pixel_bytes) + 2 * tile_bytes(around.pixels(), pixel_bytes);
}

template <int C>
PYFUSE_DEVICE void fill_bias(float* to, const Array& bias) {
  const int c = thread_number();
  if (c < C) to[c] = c < bias.batch() ? read(bias, bias.offset(c)) : 0.f;
}

// middle = relu(1x3 convolution of x), over a rectangle.
template <int M, class Math, int C>
PYFUSE_DEVICE void fill_middle(const Tile<Math, C>& middle, const Rect& rect, const Tile<Math, C>& x,
                               const Tile<Math, C>& weights, int first_tap, const float* bias, int dilation) {
  Sums<Math, C, M> sums(rect);
  sums.start_from(bias);
  sums.convolve(x, weights, first_tap, row_stencil(dilation));
  sums.transform([](float value, int) { return relu(value); });
  sums.for_each_pixel([&](int m, int half, int y, int at) {
    middle.store(middle.pixel(y, at), sums.first_channel(), sums.values[m][half]);
  });
}

struct ForwardJob {
  Source x;
  Conv convs[kConvs];  // the 3x3, and then each branch's 1x3 and 3x1
  Hpdcb::Out out;
};

PYFUSE_DEVICE int first_tap_of(int conv) { return conv ? 6 + 3 * conv : 0; }

template <class Math, int C>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<Math, C>)
    pyramid(const __grid_constant__ ForwardJob job, const Grid grid) {
  if constexpr (kCompiled<Math>) {
    constexpr int M = kGroups<C>, kOwned = C / 4;
    float* biases = reinterpret_cast<float*>(shared_memory());
    char* memory = reinterpret_cast<char*>(biases + kConvs * C);
    const Tile<Math, C> weights(memory, weights_rect(kTaps, C));
    PYFUSE_KEEP_LOOP
    for (int conv = 0; conv < kConvs; ++conv) {
      fill_weights(weights, first_tap_of(conv), job.convs[conv].weight);
      fill_bias<C>(biases + conv * C, job.convs[conv].bias);
    }
    for (unsigned item = blockIdx.x; item < grid.count(); item += gridDim.x) {
      const Patch patch = grid[item];
      char* rest = memory;
      const Tile<Math, C> x(rest, patch.rect.grown(kHalo, kHalo));
      fill(x, job.x, patch.image);
      wait_for_copies();
      Sums<Math, C, M> total(patch.rect);
      Packet<kOwned / 4> active[M][2] = {};
      PYFUSE_KEEP_LOOP
      for (int dilation = 0; dilation <= kBranches; ++dilation) {  // 0 stands for the 3x3
        const int conv = 2 * dilation;
        char* spare = rest;
        const Tile<Math, C> middle(spare, patch.rect.grown(dilation, 0));
        if (dilation > 1) __syncthreads();
        if (dilation > 0)
          fill_middle<M + 1>(middle, middle.rect, x, weights, first_tap_of(conv - 1), biases + (conv - 1) * C,
                             dilation);
        __syncthreads();
        Sums<Math, C, M> branch(patch.rect);
        branch.start_from(biases + conv * C);
        dilation ? branch.convolve(middle, weights, first_tap_of(conv), column_stencil(dilation))
                 : branch.convolve(x, weights, 0, {3, 3, 1});
        PYFUSE_UNROLL
        for (int k = 0; k < M * 2 * kOwned; ++k) {
          const int m = k / kOwned / 2, half = k / kOwned % 2, i = k % kOwned;
          const float value = branch.values[m][half][i];
          total.values[m][half][i] += relu(value);
          active[m][half].word[i / 4] |= value <= 0.f ? 0u : 1u << (i % 4 * 8 + dilation);
        }
      }
      total.write_to(job.out.y, patch.image);
      if (!job.out.active) continue;
      total.for_each_pixel([&](int m, int half, int y, int at) {
        if (grid.holds(y, at))
          write_bytes<kOwned>(job.out.active, job.out.active.offset(patch.image, 0, y, at), total.first_channel(),
                              active[m][half]);
      });
    }
  }
}

struct BranchJob {
  Source x, grad;
  Conv row, column;
  int dilation;
  Array grad_x;     // added to
  float* parts[2];  // of the 1x3's and the 3x1's gradients
};

template <class Math, int C>
__global__ void __launch_bounds__(kThreads, kSummingBlocksAtOnce<Math, C>)
    branch_gradient(const __grid_constant__ BranchJob job, const Grid grid) {
  if constexpr (kCompiled<Math>) {
    constexpr int kRow = 0, kColumnBack = 3, kRowBack = 6;  // first taps
    const int d = job.dilation;
    float* bias = reinterpret_cast<float*>(shared_memory());
    char* memory = reinterpret_cast<char*>(bias + C);
    const Tile<Math, C> weights(memory, weights_rect(9, C));
    fill_bias<C>(bias, job.row.bias);
    PYFUSE_KEEP_LOOP
    for (int tap = 0; tap < 9; tap += 3)
      fill_weights(weights, tap, tap == kColumnBack ? job.column.weight : job.row.weight, {0, 0, tap != kRow});
    WeightSums<Math, C, 3> row_sums, column_sums;
    for (unsigned item = blockIdx.x; item < grid.count(); item += gridDim.x) {
      const Patch patch = grid[item];
      const Rect around = patch.rect.grown(d, d);
      char* rest = memory;
      const Tile<Math, C> x(rest, around.grown(0, d)), grad(rest, around), middle(rest, around);
      fill(x, job.x, patch.image);
      fill(grad, job.grad, patch.image);
      middle.clear_zero_pixel();
      wait_for_copies();
      __syncthreads();
      PYFUSE_KEEP_LOOP
      for (int half = 0, rows = around.height / 2; half < 2; ++half) {  // which spares registers
        fill_middle<2>(middle, {around.top + half * rows, around.left, rows, around.width}, x, weights, kRow, bias, d);
      }
      __syncthreads();
      column_sums.add(grad, middle, patch.rect, column_stencil(d));
      Sums<Math, C, 3> grad_middle(patch.rect.grown(0, d));
      grad_middle.convolve_transposed(grad, weights, kColumnBack, column_stencil(d), grid);
      __syncthreads();
      grad_middle.for_each_pixel([&](int m, int half, int y, int at) {  // the middle makes way for its gradient
        float values[C / 4];
        middle.load(middle.pixel(y, at), grad_middle.first_channel(), values);
        PYFUSE_UNROLL
        for (int i = 0; i < C / 4; ++i) values[i] = values[i] <= 0.f ? 0.f : grad_middle.values[m][half][i];
        middle.store(middle.pixel(y, at), grad_middle.first_channel(), values);
      });
      __syncthreads();
      row_sums.add(middle, x, patch.rect, row_stencil(d));
      if (job.grad_x) {
        Sums<Math, C, 2> grad_x(patch.rect);
        grad_x.convolve_transposed(middle, weights, kRowBack, row_stencil(d), grid);
        grad_x.write_to(job.grad_x, patch.image, 0, true);
      }
      __syncthreads();
    }
    row_sums.write_part(job.parts[0] + blockIdx.x * weight_part_floats(3, C), 3);
    column_sums.write_part(job.parts[1] + blockIdx.x * weight_part_floats(3, C), 3);
  }
}

}  // namespace

bool hpdcb_fits(const Card& card, Type type, int channels) {
  bool fits = false;
  with_format(type, channels, card, false, [&](auto math, auto width) {
    const int pixel_bytes = width * decltype(math)::kBytes;
    fits =
        rows_that_fit(kWarps * kGroups<decltype(width)::value>, card,
                      [&](int rows) { return forward_bytes(rows, width, pixel_bytes); }) &&
        rows_that_fit(kBackwardRows, card, [&](int rows) { return backward_bytes(rows, kHalo, width, pixel_bytes); });
  });
  return fits && channels <= 32;
}

void forward(const Hpdcb::In& in, const Hpdcb::Out& out, const Context& context) {
  ForwardJob job{{in.x}, {in.square}, out};
  for (int i = 0; i < kBranches; ++i)
    job.convs[1 + 2 * i] = in.branch[i].row, job.convs[2 + 2 * i] = in.branch[i].column;
  with_format(in.x.type, std::max(in.x.channels(), out.y.channels()), context.card, context.allow_tf32,
              [&](auto math, auto width) {
                using Math = decltype(math);
                constexpr int C = decltype(width)::value;
                const Plan plan(
                    pyramid<Math, C>, in.x, kWarps * kGroups<C>,
                    [](int rows) { return forward_bytes(rows, C, C * Math::kBytes); }, context);
                launch(pyramid<Math, C>, {plan.blocks}, plan.shared_bytes, context, job, plan.grid);
              });
}

void backward(const Hpdcb::In& in, const Hpdcb::Out& out, const Hpdcb::Out& grad_out, const Hpdcb::In& grad_in,
              const Context& context) {
  const auto grad_of_branch = [&](int bit) { return Source{grad_out.y, true, {}, {}, 0, out.active, bit}; };
  convolution_backward({in.x}, in.square, 1, grad_of_branch(0), grad_in.x, grad_in.square, context);
  with_format(
      in.x.type, std::max(in.x.channels(), grad_out.y.channels()), context.card, context.allow_tf32,
      [&](auto math, auto width) {
        using Math = decltype(math);
        constexpr int C = decltype(width)::value;
        for (int i = 0, dilation = 1; i < kBranches; ++i, ++dilation) {
          const auto bytes = [dilation](int rows) { return backward_bytes(rows, dilation, C, C * Math::kBytes); };
          const Plan plan(branch_gradient<Math, C>, in.x, kBackwardRows, bytes, context);
          const Index floats = Index{plan.blocks} * weight_part_floats(3, C);
          float* parts = context.workspace(2 * floats);
          const BranchJob job{{in.x},    grad_of_branch(dilation), in.branch[i].row, in.branch[i].column, dilation,
                              grad_in.x, {parts, parts + floats}};
          launch(branch_gradient<Math, C>, {plan.blocks}, plan.shared_bytes, context, job, plan.grid);
          WeightSink{grad_in.branch[i].row, C, 3, 1, 1.f}.add_up(job.parts[0], 1, plan.blocks, context);
          WeightSink{grad_in.branch[i].column, C, 3, 1, 1.f}.add_up(job.parts[1], 1, plan.blocks, context);
        }
      });
}

}  // namespace pyfuse::cuda
