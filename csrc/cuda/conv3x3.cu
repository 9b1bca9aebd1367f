// A convolution of up to 3x3 taps, for any channel count, with the skip, a batch norm and the activation fused.
// Backward is one kernel for both gradients. Past 32 channels both run in 32x32 slices of the weights.
// Tile   16 pixels wide; up to 32 tall forward, and 16 backward, or up to 32 on a small map.
// Bytes  per pixel and channel: forward 2 values, backward 4, and in each 1 more for a skip.
// Flops  18 C^2 per pixel forward: 72 per byte at 16 channels in bfloat16. Backward twice that.
// Limit  forward memory bandwidth; backward that, instruction issue and shared-memory bandwidth about alike.
#include "cuda/conv3x3.h"

#include "cuda/weight_sums.h"

namespace pyfuse::cuda {
namespace {

constexpr int kForwardRows = 4;  // of a tile, for each warp

// How many of G groups hold any of the channels from `first` on.
template <int G>
PYFUSE_DEVICE int groups_from(int first, Index channels) {
  return G == 1 ? 1 : min(G, ceil_div(int(channels) - first, kGroup));
}

template <class Math, int Pixels>
PYFUSE_DEVICE void fill_features(const Tile& tile, int groups, const TilePlace& place, const Features& x, int first) {
  constexpr Padding kPad = Padding::kReplicate;
  if (x.picture) return fill_from<Math, kPad>(tile, place, x.picture);
  PYFUSE_KEEP_LOOP
  for (int group = 0; group < groups; ++group, first += kGroup) {
    x.skip ? fill_from<Math, kPad, Pixels>(tile, group, place, x.map, x.skip, first,
                                           [](float a, float b) { return a + b; })
           : fill_from<Math, kPad, Pixels>(tile, group, place, x.map, first);
  }
}

template <class Math, int Pixels>
PYFUSE_DEVICE void fill_upstream(const Tile& tile, int groups, const TilePlace& place, const Upstream& grad,
                                 int first) {
  constexpr Padding kPad = Padding::kZeros;
  if (grad.picture) return fill_from<Math, kPad>(tile, place, grad.picture);
  const auto passed = [&](float value, float result) { return leaky_relu_gradient(result, value, grad.slope); };
  PYFUSE_KEEP_LOOP
  for (int group = 0; group < groups; ++group, first += kGroup) {
    if (grad.active) {
      fill_masked<Math, Pixels>(tile, group, place, grad.map, grad.active, 0, first);
    } else if (grad.activated) {
      fill_from<Math, kPad, Pixels>(tile, group, place, grad.map, grad.activated, first, passed);
    } else {
      fill_from<Math, kPad, Pixels>(tile, group, place, grad.map, first);
    }
  }
}

struct ForwardJob {
  NormedConv3x3::In in;  // the norm may be unused
  Features x;
  Map y;  // with any number of channels
  Tile tile = {};
  Stencil stencil = {};
  int weights = 0;
  ChannelValues scale = {}, shift = {};
  Tiling tiling = {};
};

// The scale and the shift that the bias and any norm give each of `count` results.
PYFUSE_DEVICE void stage_affine(const ForwardJob& job, int first, int count) {
  const NormedConv3x3::In& in = job.in;
  if (thread_number() >= count) return;
  const int c = first + thread_number();
  float scale = 1, shift = read_or_zero(in.conv.bias, c);
  if (in.mean) {
    scale = read_or_zero(in.norm.weight, c) * rsqrtf(read_or_zero(in.variance, c) + in.eps);
    shift = (shift - read_or_zero(in.mean, c)) * scale + read_or_zero(in.norm.bias, c);
  }
  job.scale.set(thread_number(), scale), job.shift.set(thread_number(), shift);
}

template <class Math, int G>
__global__ void __launch_bounds__(kThreads) convolution(const __grid_constant__ ForwardJob job) {
  if constexpr (kCompiled<Math>) {
    constexpr int kWidth = G * kGroup;
    const Array& weight = job.in.conv.weight;
    const int first_out = job.tiling.slice() * kWidth, depth = weight.channels(), top = warp_number() * kForwardRows;
    stage_affine(job, first_out, kWidth);
    bool staged = false;
    job.tiling.for_each_tile([&](const TilePlace& place) {
      Sums sums[kForwardRows][G] = {};
      PYFUSE_KEEP_LOOP
      for (int first = 0; first < (G == 1 ? 1 : depth); first += kWidth) {
        if (first > 0) __syncthreads();
        const int groups = groups_from<G>(first, depth);
        fill_features<Math, tile_pixels(kWarps * kForwardRows, {1, 1})>(job.tile, groups, place, job.x, first);
        unsigned turn = 0;
        if (!staged) stage<Math, G, false>({weight, job.weights}, first_out, first, turn, Unscaled());
        staged = depth <= kWidth;
        __syncthreads();
        if (job.tiling.has_row(top))
          convolve_rows(sums, job.tile, top, job.stencil, Squares<Math, G>{job.weights, job.stencil.taps}, groups);
      }
      if (!job.tiling.has_row(top)) return;
      PYFUSE_UNROLL
      for (int n = 0; n < G; ++n) {
        const int c = first_out + n * kGroup + Sums::first_channel();
        const Sums scale = job.scale.as_sums(n), shift = job.shift.as_sums(n);
        const Channels<Owned<Math>> y(job.y, place.image, c, Math::kBytes);
        const auto result = [&](int m, int half, int i) {
          return leaky_relu(sums[m][n].value[half][i] * scale.value[0][i] + shift.value[0][i], job.in.slope);
        };
        if (job.y.channels % kOwned == 0) {
          store_rows<Owned<Math>, kForwardRows, 1>(
              job.y, place, top, first_out + n * kGroup, [&](int m, int, int half) {
                return to_packet<Math>(
                    {result(m, half, 0), result(m, half, 1), result(m, half, 2), result(m, half, 3)});
              });
          continue;
        }
        PYFUSE_UNROLL
        for (int i = 0; i < kOwned; ++i) {
          if (c + i >= job.y.channels) break;
          for_each_owned_pixel<kForwardRows>(place, top, [&](int m, int half, int row, int x) {
            char* to = reinterpret_cast<char*>(&y[row * place.width + x]) + i * Math::kBytes;
            if (place.holds(row, x)) store_element<Math>(to, result(m, half, i));
          });
        }
      }
    });
  }
}

struct BackwardJob {
  Features x;
  Upstream grad;
  PaddedGradient grad_x;
  Filter filter;
  int first_out = 0;
  float* parts = nullptr;  // of the weights' gradients, if those are wanted
  Tile x_tile = {}, grad_tile = {};
  Stencil stencil = {};
  Tiling tiling = {};
};

// Two blocks on a multiprocessor hide each other's loads. Only this kernel needs to be told, and 0 leaves ptxas free.
template <class Math, int G>
constexpr int kBlocksAtOnce = Math::kBytes == 2 && G == 1 ? 2 : 0;

// A block takes one slice of input channels. Launches for later slices of the outputs add to the input's gradient.
template <class Math, int G>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<Math, G>)
    convolution_gradient(const __grid_constant__ BackwardJob job) {
  if constexpr (kCompiled<Math>) {
    const Array& weight = job.filter.weight;
    const int first_in = job.tiling.slice() * G * kGroup;
    const int out_groups = groups_from<G>(job.first_out, weight.batch());
    unsigned turn = 0;
    if (job.grad_x.map) stage<Math, G, true>(job.filter, job.first_out, first_in, turn, Unscaled());
    WeightSums<Math, G, Stencil::kMaxTaps> weight_sums;
    job.tiling.for_each_tile([&](const TilePlace& place) {
      fill_upstream<Math, tile_pixels(kWarps * kBackwardRows, {1, 1})>(job.grad_tile, out_groups, place, job.grad,
                                                                       job.first_out);
      const int in_groups = groups_from<G>(first_in, weight.channels());
      if (job.parts)
        fill_features<Math, tile_pixels(kWarps * kBackwardRows)>(job.x_tile, in_groups, place, job.x, first_in);
      __syncthreads();
      if (job.parts && weight_sums.lies_within(out_groups, in_groups))
        weight_sums.add(job.grad_tile, 0, job.stencil, job.x_tile, 0, job.tiling.rows);
      const Squares<Math, G> weights{job.filter.start, job.stencil.taps};
      job.grad_x.write_convolution(job.grad_tile, job.stencil, weights, out_groups, job.tiling, place, first_in,
                                   job.first_out > 0);
    });
    if (job.parts) weight_sums.write_part(job.parts, job.tiling.block(), job.stencil);
  }
}

int widest(const Array& weight) { return std::max(int(weight.batch()), weight.channels()); }

Features features(const Array& x, const Array& skip, const Dense& dense) {
  return x.channels() < kChunk && !skip ? Features{{}, {}, x} : Features{dense.input(x), dense.input(skip)};
}

void run(const NormedConv3x3::In& in, int dilation, const Array& y, const Context& context) {
  const Array& weight = in.conv.weight;
  with_format(y.type, widest(weight), context.card, context.allow_tf32, [&](auto math, auto groups) {
    using Math = decltype(math);
    constexpr int G = decltype(groups)::value;
    Dense dense(Math::kType, context);
    ForwardJob job{in, features(in.x, in.skip, dense), y.type == Math::kType ? as_map(y) : dense.output(y)};
    const auto lay_out = [&](int rows) {
      SharedLayout<Math> layout;
      job.tile = layout.tile(rows, halo_of(weight, dilation), G);
      job.weights = layout.take(Squares<Math, G>::bytes(int(weight.pixels())));
      job.scale = layout.channel_values(G), job.shift = layout.channel_values(G);
      return layout.bytes;
    };
    const int slices = ceil_div(y.channels(), G * kGroup);
    job.tiling = Tiling::plan(convolution<Math, G>, Extent::of(y), 0, {kForwardRows}, lay_out, context, slices);
    job.stencil = Stencil::over(job.tile, weight, dilation, false);
    launch(convolution<Math, G>, job.tiling.blocks(), job.tiling.shared_bytes, context, job);
    dense.finish();
  });
}

}  // namespace

void convolution_backward(Type type, const Features& x, const Array& weight, int dilation, const Upstream& grad,
                          const PaddedGradient& grad_x, const Conv& grad_conv, const Context& context) {
  if (!grad_x.map && !grad_conv.weight && !grad_conv.bias) return;
  with_format(type, widest(weight), context.card, context.allow_tf32, [&](auto math, auto groups) {
    using Math = decltype(math);
    constexpr int G = decltype(groups)::value;
    const int taps = int(weight.pixels()), slices = ceil_div(weight.channels(), G * kGroup);
    BackwardJob job{x, grad, grad_x, {weight, 0}};
    const auto lay_out = [&](int rows) {
      SharedLayout<Math> layout;
      job.x_tile = layout.tile(rows, {0, 0}, G);
      job.grad_tile = layout.tile(rows, halo_of(weight, dilation), G);
      job.filter.start = layout.take(Squares<Math, G>::bytes(taps));
      return std::max(layout.bytes, kWeightSumsBytes);
    };
    job.tiling = Tiling::plan(convolution_gradient<Math, G>, grad_x.extent, grad_x.margin, kBackwardHeights, lay_out,
                              context, slices);
    job.stencil = Stencil::over(job.grad_tile, weight, dilation, true);
    const Index blocks = job.tiling.blocks_per_slice();
    const PartShape shape = PartShape::of<Math, G>(taps);
    if (grad_conv.weight || grad_conv.bias) job.parts = context.workspace(slices * blocks * shape.floats());
    for (; job.first_out < weight.batch(); job.first_out += G * kGroup) {
      launch(convolution_gradient<Math, G>, job.tiling.blocks(), job.tiling.shared_bytes, context, job);
      if (job.parts) WeightSink<1>{{grad_conv}, shape, job.first_out, slices}.add_up(job.parts, blocks, context);
    }
  });
}

void forward(const Conv3x3::In& in, const Conv3x3::Out& out, const Context& context) {
  run({in.x, in.conv, {}, {}, {}, in.skip, in.slope, 0}, in.dilation, out.y, context);
}

void forward(const NormedConv3x3::In& in, const Conv3x3::Out& out, const Context& context) {
  run(in, 1, out.y, context);
}

void backward(const Conv3x3::In& in, const Conv3x3::Out& out, const Conv3x3::Out& grad_out, const Conv3x3::In& grad_in,
              const Context& context) {
  const Type type = product_type(grad_out.y.type, context.card);
  Dense dense(type, context);
  const Upstream grad = grad_out.y.channels() < kChunk && !out.y
                            ? Upstream{{}, grad_out.y}
                            : Upstream{dense.input(grad_out.y), {}, dense.input(out.y), in.slope};
  const Halo halo = halo_of(in.conv.weight, in.dilation);
  const auto grad_x = PaddedGradient::of(in.x, grad_in.x, std::max(halo.rows, halo.columns), dense);
  convolution_backward(type, features(in.x, in.skip, dense), in.conv.weight, in.dilation, grad, grad_x, grad_in.conv,
                       context);
  grad_x.fold(type, context);
  dense.finish();
}

}  // namespace pyfuse::cuda
