// FFB's gates and its two 1x1 convolutions, up to 32 channels. No gated copy of a map exists: a block stays within one
// image, so its channel gates fold into the weights, and the spatial gates multiply the products.
// Tile   16 pixels wide and up to 32 tall forward, 16 backward.
// Bytes  per pixel and channel: forward 3 values; backward 6, since the two sources' blocks each read the gradient.
// Flops  forward 8 C^2 per pixel: 21 per byte at 16 channels in bfloat16. Backward twice that.
// Limit  memory bandwidth, which backward shares with instruction issue in half precision.
#include "cuda/weight_sums.h"

namespace pyfuse::cuda {
namespace {

constexpr int kBackwardPixels = tile_pixels(kWarps * kBackwardRows);
template <class Math, int G>
constexpr int kForwardRows = Math::kBytes == 2 && G == 1 ? 4 : 2;  // of a tile, for each warp

// One modality's map, its gates, and its half of each convolution: the one by channel, and the one by position.
struct Source {
  Map x, spatial;  // the gate as a map of one channel
  Array channel;
  Filter filters[2];
  Tile tile;

  Source() = default;
  Source(const Merge::In& in, int number, const Dense& dense)
      : x(dense.input(in.source[number].x)),
        spatial(as_map(dense.planes(in.source[number].spatial))),
        channel(in.source[number].channel) {
    for (int conv = 0; conv < 2; ++conv) {
      Array& half = filters[conv].weight = in.conv[conv].weight;
      half.size[1] /= 2, half.data = address(half, half.offset(0, number * half.size[1]));
    }
  }

  template <int G, class Math>
  void lay_out(int rows, SharedLayout<Math>& layout) {
    tile = layout.tile(rows, {0, 0}, G);
    for (Filter& filter : filters) filter.start = layout.take(Squares<Math, G>::bytes(1));
  }

  PYFUSE_DEVICE float channel_gate(Index image, int c) const {
    return c < channel.channels() ? read(channel, channel.offset(image, c)) : 0.f;
  }

  // A function from a pixel's number to its spatial gate.
  template <class Math>
  PYFUSE_DEVICE auto spatial_gates(Index image) const {
    const Channels<char> bytes(spatial, image, 0, Math::kBytes);
    return [=](int pixel) { return load_element<Math>(&bytes[pixel]); };
  }

  // The spatial gates of the pixels whose sums this lane holds.
  template <class Math, int M>
  PYFUSE_DEVICE void load_spatial_gates(const TilePlace& place, int top, float (&gates)[M][2]) const {
    const auto gate_at = spatial_gates<Math>(place.image);
    for_each_owned_pixel<M>(place, top, [&](int m, int half, int y, int x) {
      gates[m][half] = gate_at(min(y, place.height - 1) * place.width + min(x, place.width - 1));
    });
  }
};

// Adds M rows of a tile times each of a source's two filters to the sums for that filter.
template <class Math, int M, int G>
PYFUSE_DEVICE void multiply_by_both(const Source& source, const Tile& tile, int top, Sums (&by_channel)[M][G],
                                    Sums (&by_position)[M][G]) {
  PYFUSE_UNROLL
  for (int group = 0; group < G; ++group) {
    Fragment<Math> b[2][G];
    PYFUSE_UNROLL
    for (int k = 0; k < 2 * G; ++k)
      b[k / G][k % G] = Squares<Math, G>{source.filters[k / G].start, 1}.operand(0, group, k % G);
    PYFUSE_UNROLL
    for (int m = 0; m < M; ++m) {
      const auto a = tile.operand<Math>(top * kTileWidth + lane_number() % kGroup, group, m * kTileWidth * kSlotBytes);
      PYFUSE_UNROLL
      for (int n = 0; n < G; ++n) multiply(by_channel[m][n], a, b[0][n]), multiply(by_position[m][n], a, b[1][n]);
    }
  }
}

struct ForwardJob {
  Source sources[2];
  Array biases[2];
  Map y;
  ChannelValues bias;
  Tiling tiling;
};

template <class Math, int G>
__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ ForwardJob job) {
  if constexpr (kCompiled<Math>) {
    constexpr int M = kForwardRows<Math, G>;
    if (const int c = thread_number(); c < G * kGroup)
      job.bias.set(c, (read_or_zero(job.biases[0], c) + read_or_zero(job.biases[1], c)) / 2);
    unsigned turn = 0;
    PYFUSE_KEEP_LOOP
    for (int k = 0; k < 4; ++k) {
      const Source& source = job.sources[k / 2];
      const auto scale = [&](int c) { return k % 2 ? 0.5f : source.channel_gate(job.tiling.image(), c) / 2; };
      stage<Math, G, false>(source.filters[k % 2], 0, 0, turn, scale);
    }
    const int top = warp_number() * M;
    job.tiling.for_each_tile([&](const TilePlace& place) {
      float gates[2][M][2];
      PYFUSE_UNROLL
      for (int s = 0; s < 2; ++s) {
        job.sources[s].template load_spatial_gates<Math>(place, top, gates[s]);
        PYFUSE_KEEP_LOOP
        for (int group = 0; group < G; ++group)
          fill_from<Math, Padding::kZeros, tile_pixels(kWarps * M)>(job.sources[s].tile, group, place, job.sources[s].x,
                                                                    group * kGroup);
      }
      __syncthreads();
      if (!job.tiling.has_row(top)) return;
      Sums sums[M][G];
      PYFUSE_UNROLL
      for (int k = 0; k < M * G; ++k) sums[k / G][k % G] = k < G ? job.bias.as_sums(k) : sums[0][k % G];
      PYFUSE_UNROLL
      for (int s = 0; s < 2; ++s) {
        Sums by_position[M][G] = {};
        multiply_by_both<Math>(job.sources[s], job.sources[s].tile, top, sums, by_position);
        for_each_value<M, G>([&](int m, int n, int half, int i) {
          sums[m][n].value[half][i] += gates[s][m][half] * by_position[m][n].value[half][i];
        });
      }
      store_rows<Owned<Math>, M, G>(job.y, place, top, 0,
                                    [&](int m, int n, int half) { return to_packet<Math>(sums[m][n].value[half]); });
    });
  }
}

struct BackwardJob {
  Source sources[2];
  Map grad, grad_x[2];
  Array grad_spatial[2];
  Tile grad_tile, gated_grad_tile;
  ChannelValues channel_gates;
  Stencil both_tiles;                   // two taps: the gradient, and the gradient times the spatial gate
  float *weight_parts, *channel_parts;  // [source][block] and [source][block][warp]
  Tiling tiling;
};

// The gradient times a source's spatial gate, against which the source gives the gradient of its weights by position.
template <class Math>
PYFUSE_DEVICE void fill_gated(const Tile& tile, int group, const TilePlace& place, const Map& grad,
                              const Source& source) {
  const auto reader = [&](int c) {
    const Channels<Slot> slots(grad, place.image, c, Math::kBytes);
    const auto gate_at = source.spatial_gates<Math>(place.image);
    return [=](int pixel) { return SlotAnd<float>{slots[pixel], gate_at(pixel)}; };
  };
  fill<Math, Padding::kZeros, kBackwardPixels>(tile, group, place, grad, group * kGroup, reader,
                                               [](const SlotAnd<float>& both) {
                                                 float values[kPerSlot<Math>];
                                                 from_packet<Math>(both.slot, values);
                                                 PYFUSE_UNROLL
                                                 for (float& value : values) value *= both.other;
                                                 return as_operands<Math>(values);
                                               });
}

// A block takes one source.
template <class Math, int G>
__global__ void __launch_bounds__(kThreads) merge_gradient(const __grid_constant__ BackwardJob job) {
  if constexpr (kCompiled<Math>) {
    constexpr int M = kBackwardRows;
    const int s = job.tiling.slice(), top = warp_number() * M;
    const Source& source = job.sources[s];
    const Index image = job.tiling.image();
    unsigned turn = 0;
    PYFUSE_KEEP_LOOP
    for (int i = 0; i < 2; ++i) stage<Math, G, true>(source.filters[i], 0, 0, turn, [](int) { return 0.5f; });
    if (thread_number() < G * kGroup)
      job.channel_gates.set(thread_number(), source.channel_gate(image, thread_number()));
    float by_channel[G][kOwned] = {};
    WeightSums<Math, G, 2> weight_sums;
    job.tiling.for_each_tile([&](const TilePlace& place) {
      float gates[M][2];
      source.load_spatial_gates<Math>(place, top, gates);
      PYFUSE_KEEP_LOOP
      for (int group = 0; group < G; ++group) {
        fill_from<Math, Padding::kZeros, kBackwardPixels>(source.tile, group, place, source.x, group * kGroup);
        fill_from<Math, Padding::kZeros, kBackwardPixels>(job.grad_tile, group, place, job.grad, group * kGroup);
        fill_gated<Math>(job.gated_grad_tile, group, place, job.grad, source);
      }
      __syncthreads();
      weight_sums.add(job.grad_tile, 0, job.both_tiles, source.tile, 0, job.tiling.rows);
      if (!job.tiling.has_row(top)) return;
      Sums first[M][G] = {}, second[M][G] = {};  // the gradients of the map as each gate left it
      multiply_by_both<Math>(source, job.grad_tile, top, first, second);
      float by_pixel[M][2] = {};
      PYFUSE_UNROLL
      for (int k = 0; k < G * M * 2; ++k) {
        const int n = k / (2 * M), m = k / 2 % M, half = k % 2, c = n * kGroup + Sums::first_channel();
        float x[kOwned];
        load_operands<Math>(source.tile.at<Math>(top * kTileWidth + Sums::row(), c) + (2 * m + half) * 8 * kSlotBytes,
                            x);
        const Sums channel = job.channel_gates.as_sums(n);
        PYFUSE_UNROLL
        for (int i = 0; i < kOwned; ++i) {
          float& grad = first[m][n].value[half][i];
          by_channel[n][i] += grad * x[i], by_pixel[m][half] += second[m][n].value[half][i] * x[i];
          grad = grad * channel.value[0][i] + second[m][n].value[half][i] * gates[m][half];
        }
      }
      if (job.grad_x[s])
        store_rows<Owned<Math>, M, G>(job.grad_x[s], place, top, 0,
                                      [&](int m, int n, int half) { return to_packet<Math>(first[m][n].value[half]); });
      const float total = total_over_channels(by_pixel[0], by_pixel[1]);
      const int y = place.top + top + totalled_row(), x = place.left + totalled_column();
      if (const Array& wanted = job.grad_spatial[s]; wanted && place.holds(y, x))
        write(wanted, image * wanted.stride[0] + (y * place.width + x), total);
    });
    const Index part = job.tiling.block();
    weight_sums.write_part(job.weight_parts, part, job.both_tiles,
                           [&](int tap, int c) { return tap ? 0.5f : job.channel_gates[c] / 2; });
    const int channels = source.channel.channels();
    float totals[G];
    PYFUSE_UNROLL
    for (int n = 0; n < G; ++n) totals[n] = total_over_rows(by_channel[n]);
    write_warp_parts(totals, job.channel_parts + part * kWarps * channels, channels);
  }
}

// A source's part has a tap for each convolution. Both biases have the same gradient, which the first source gives.
struct MergeSink {
  Conv grads[2];
  PartShape shape;
  int channels;

  PYFUSE_DEVICE void operator()(Index source, int element, float total) const {
    const auto [tap, out, in] = shape.place_of(element);
    if (out >= channels || in >= channels) return;
    if (tap < 2 && grads[tap].weight) write(grads[tap].weight, (2 * out + source) * channels + in, total);
    for (int conv = 0; conv < 2; ++conv) {
      if (tap == 2 && source == 0 && grads[conv].bias) write(grads[conv].bias, out, total);
    }
  }
};

struct ChannelSink {
  Array grads[2];
  Index images;

  PYFUSE_DEVICE void operator()(Index group, int c, float total) const {
    const Array& grad = grads[group >= images];
    if (grad) write(grad, grad.offset(group >= images ? group - images : group, c), total);
  }
};

}  // namespace

void forward(const Merge::In& in, const Merge::Out& out, const Context& context) {
  with_format(out.y.type, out.y.channels(), context.card, context.allow_tf32, [&](auto math, auto groups) {
    using Math = decltype(math);
    constexpr int G = decltype(groups)::value;
    Dense dense(Math::kType, context);
    ForwardJob job{{{in, 0, dense}, {in, 1, dense}}, {in.conv[0].bias, in.conv[1].bias}, dense.output(out.y), {}, {}};
    const auto lay_out = [&](int rows) {
      SharedLayout<Math> layout;
      for (Source& source : job.sources) source.lay_out<G>(rows, layout);
      job.bias = layout.channel_values(G);
      return layout.bytes;
    };
    job.tiling = Tiling::plan(merge<Math, G>, Extent::of(out.y), 0, {kForwardRows<Math, G>}, lay_out, context);
    launch(merge<Math, G>, job.tiling.blocks(), job.tiling.shared_bytes, context, job);
    dense.finish();
  });
}

void backward(const Merge::In& in, const Merge::Out&, const Merge::Out& grad_out, const Merge::In& grad_in,
              const Context& context) {
  const Array& grad = grad_out.y;
  with_format(grad.type, grad.channels(), context.card, context.allow_tf32, [&](auto math, auto groups) {
    using Math = decltype(math);
    constexpr int G = decltype(groups)::value;
    Dense dense(Math::kType, context);
    BackwardJob job{};
    job.grad = dense.input(grad);
    for (int s = 0; s < 2; ++s) {
      job.sources[s] = {in, s, dense};
      job.grad_x[s] = dense.output(grad_in.source[s].x), job.grad_spatial[s] = grad_in.source[s].spatial;
    }
    const auto lay_out = [&](int rows) {
      SharedLayout<Math> layout;
      job.grad_tile = layout.tile(rows, {0, 0}, G), job.gated_grad_tile = layout.tile(rows, {0, 0}, G);
      const SharedLayout<Math> shared_by_both = layout;
      for (Source& source : job.sources) source.lay_out<G>(rows, layout = shared_by_both);
      layout.bytes = std::max(layout.bytes, kWeightSumsBytes);  // `write_part` must leave the channel gates alone
      job.channel_gates = layout.channel_values(G);
      return layout.bytes;
    };
    job.tiling = Tiling::plan(merge_gradient<Math, G>, Extent::of(grad), 0, {kBackwardRows}, lay_out, context, 2);
    job.both_tiles = {2, Stencil::kCentre, {}};
    job.both_tiles.offsets[Stencil::kCentre + 1] = job.gated_grad_tile.start - job.grad_tile.start;
    const Index blocks = job.tiling.blocks_per_slice();
    const PartShape shape = PartShape::of<Math, G>(2);
    const int channels = grad.channels(), floats = shape.floats();
    job.weight_parts = context.workspace(2 * blocks * floats);
    job.channel_parts = context.workspace(2 * blocks * kWarps * channels);
    launch(merge_gradient<Math, G>, job.tiling.blocks(), job.tiling.shared_bytes, context, job);
    add_parts(job.weight_parts, 2, blocks, floats, MergeSink{{grad_in.conv[0], grad_in.conv[1]}, shape, channels},
              context);
    add_parts(job.channel_parts, 2 * grad.batch(), job.tiling.blocks_per_image * kWarps, channels,
              ChannelSink{{grad_in.source[0].channel, grad_in.source[1].channel}, grad.batch()}, context);
    dense.finish();
  });
}

}  // namespace pyfuse::cuda
