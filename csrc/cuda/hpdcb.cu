// HPDCB's forward pass, up to 32 channels, in one launch. All 27 taps' weights and the input tile are in shared memory.
// A warp takes a few rows. It feeds each row of a 1x3's result to the 3x1 straight from its registers, so nothing is
// written back, and no warp waits for another. The price is that it computes the 1x3s of its halo rows too.
// Tile   16 pixels wide and 8 to 32 tall, 24 in half precision, with a halo of 3.
// Bytes  per pixel and channel: 2 values, and 1 byte of ReLU bits in training.
// Flops  54 C^2 per pixel, and up to half as much again for the halo rows: 310 per byte at 16 channels in bfloat16.
// Limit  shared-memory bandwidth by the counts: 11 wavefronts to 21 instructions a pixel at 16 channels.
#include "cuda/hpdcb.h"

#include "cuda/pool.h"

namespace pyfuse::cuda {
namespace {

constexpr int kConvs = 1 + 2 * kBranches, kPitch = kTileWidth + 2 * kHpdcbHalo;

// Of a tile, for each warp: as many as the registers hold.
template <class Math, int G>
constexpr int kRows = Math::kBytes == 2 ? 3 : (std::is_same_v<Math, Tf32> ? 4 : 2) / G;

// Shared memory starts with the biases and the weights: the 3x3's, and then each branch's 1x3 and 3x1.
template <int G>
constexpr int kBiasBytes = ChannelValues::bytes(kConvs * G * kGroup);

template <class Math, int G>
PYFUSE_SHARED constexpr Squares<Math, G> weights_of(int conv) {
  return {kBiasBytes<G> + Squares<Math, G>::bytes(conv ? 6 + 3 * conv : 0), conv ? 3 : 9};
}

template <int G>
PYFUSE_DEVICE Sums bias_of(int conv, int group) {
  return ChannelValues{0}.as_sums(conv * G + group);
}

struct Job {
  Filter filters[kConvs];
  Array biases[kConvs];
  Map x, y, active;
  Array maps;  // the poolings over channels, if poolings are wanted
  SumAndMax* parts;
  int channels, totals_start;
  float per_channel;
  Tile tile;
  Tiling tiling;
};

template <class Math, int G>
int lay_out(int rows, Job& job) {
  SharedLayout<Math> layout{weights_of<Math, G>(kConvs).start};
  job.tile = layout.tile(rows, {kHpdcbHalo, kHpdcbHalo}, G);
  job.totals_start = layout.take(kThreads * sizeof(SumAndMax[G]));
  return layout.bytes;
}

// One warp's R rows of the result.
template <class Math, int G, int R, bool WithBits>
struct Pyramid {
  const Tile& tile;
  Sums total[R][G];
  uint32_t active[R][G] = {};  // byte i is for value i, with the two halves' ReLU bits in its two nibbles

  PYFUSE_DEVICE Fragment<Math> input(int y, int x, int group) const {
    const int corner = warp_number() * R * kPitch + lane_number() % kGroup;
    return tile.operand<Math>(corner, group, ((y + kHpdcbHalo) * kPitch + x + kHpdcbHalo) * kSlotBytes);
  }

  static PYFUSE_DEVICE void start_from_bias(Sums (&sums)[R][G], int conv) {
    PYFUSE_UNROLL
    for (int k = 0; k < R * G; ++k) sums[k / G][k % G] = k < G ? bias_of<G>(conv, k) : sums[0][k % G];
  }

  // Adds the last ReLU of a branch's sums to the total. Branch 0, the 3x3, comes first.
  template <int Branch>
  PYFUSE_DEVICE void include(const Sums (&sums)[R][G]) {
    for_each_value<R, G>([&](int row, int group, int half, int i) {
      const float value = sums[row][group].value[half][i];
      if (WithBits && !(value <= 0.f)) active[row][group] |= 1u << (8 * i + 4 * half + Branch);
      float& sum = total[row][group].value[half][i];
      sum = Branch ? sum + max_nan(value, 0.f) : max_nan(value, 0.f);
      // Or the compiler shares the additions among the branches, which then hold all rows' sums at once.
      asm volatile("// %1" : "+f"(sum) : "n"(Branch));
    });
  }

  // Each row of the input is loaded once for the three rows of results that a column of taps takes it to.
  PYFUSE_DEVICE void start_with_square() {
    start_from_bias(total, 0);
    PYFUSE_KEEP_LOOP
    for (int group = 0; group < G; ++group) {
      PYFUSE_UNROLL
      for (int x = 0; x < 3; ++x) {
        Fragment<Math> column[3][G];
        PYFUSE_UNROLL
        for (int k = 0; k < 3 * G; ++k)
          column[k / G][k % G] = weights_of<Math, G>(0).operand(k / G * 3 + x, group, k % G);
        PYFUSE_UNROLL
        for (int y = -1; y <= R; ++y) {
          const Fragment<Math> a = input(y, x - 1, group);
          PYFUSE_UNROLL
          for (int k = 0; k < 3 * G; ++k) {
            if (const int row = y + 1 - k / G; row >= 0 && row < R)
              multiply(total[row][k % G], a, column[k / G][k % G]);
          }
        }
      }
    }
    include<0>(total);
  }

  // The taps of a 1x3 or 3x1, from K groups of channels to N.
  template <int K, int N>
  struct Taps {
    Fragment<Math> squares[3 * K][N];

    PYFUSE_DEVICE Taps(int conv, int first_summed, int first_result) {
      PYFUSE_UNROLL
      for (int i = 0; i < 3 * K * N; ++i) {
        const int k = i / N, n = i % N;
        squares[k][n] = weights_of<Math, G>(conv).operand(k / K, first_summed + k % K, first_result + n);
      }
    }

    // Adds one row's products with `operand(tap, group)` to N sums.
    template <class Operand>
    PYFUSE_DEVICE void apply(Sums* sums, Operand operand) const {
      PYFUSE_UNROLL
      for (int k = 0; k < 3 * K; ++k) {
        const Fragment<Math> a = operand(k / K, k % K);
        PYFUSE_UNROLL
        for (int n = 0; n < N; ++n) multiply(sums[n], a, squares[k][n]);
      }
    }
  };

  template <int Dilation>
  PYFUSE_DEVICE void add_branch() {
    constexpr int kRow = 2 * Dilation - 1, kColumn = 2 * Dilation;
    constexpr int kAtOnce = Math::kBytes == 2 ? G : 1;  // groups of the 1x3's results that the registers hold
    Sums sums[R][G];
    PYFUSE_KEEP_LOOP
    for (int first = 0; first < G; first += kAtOnce) {
      Fragment<Math> middle[R + 2 * Dilation][kAtOnce];
      const Taps<G, kAtOnce> row(kRow, 0, first);
      Sums bias[kAtOnce], results[kAtOnce];
      PYFUSE_UNROLL
      for (int n = 0; n < kAtOnce; ++n) bias[n] = bias_of<G>(kRow, first + n);
      PYFUSE_UNROLL
      for (int y = 0; y < R + 2 * Dilation; ++y) {
        if (y % Dilation >= R) continue;  // no tap of the 3x1 reaches it
        PYFUSE_UNROLL
        for (int n = 0; n < kAtOnce; ++n) results[n] = bias[n];
        row.apply(results, [&](int tap, int group) { return input(y - Dilation, (tap - 1) * Dilation, group); });
        PYFUSE_UNROLL
        for (int n = 0; n < kAtOnce; ++n) middle[y][n] = rectified_operand<Math>(results[n]);
      }
      if (first == 0) start_from_bias(sums, kColumn);
      PYFUSE_UNROLL
      for (int n = 0; n < G; ++n) {
        const Taps<kAtOnce, 1> column(kColumn, first, n);
        PYFUSE_UNROLL
        for (int y = 0; y < R; ++y)
          column.apply(&sums[y][n], [&](int tap, int group) { return middle[y + tap * Dilation][group]; });
      }
    }
    include<Dilation>(sums);
  }

  PYFUSE_DEVICE void compute() {
    start_with_square();
    // Unrolled, the compiler interleaves the branches and runs out of registers.
    PYFUSE_KEEP_LOOP
    for (int dilation = 1; dilation <= kBranches; ++dilation)
      dilation == 1 ? add_branch<1>() : dilation == 2 ? add_branch<2>() : add_branch<3>();
  }
};

// The poolings of the results, which are never negative, so that channels of padding leave the maxima alone.
template <int G>
struct Poolings {
  SumAndMax (&by_channel)[G];  // the thread's own, as `total_over_rows` leaves them; they would crowd the registers

  PYFUSE_DEVICE explicit Poolings(const Job& job)
      : by_channel(reinterpret_cast<SumAndMax (*)[G]>(shared_memory() + job.totals_start)[thread_number()]) {}

  template <int R>
  PYFUSE_DEVICE void add(const Sums (&sums)[R][G], const Job& job, const TilePlace& place, int top) {
    SumAndMax by_pixel[round_up(R, 2)][2], in_tile[G][kOwned];
    for_each_owned_pixel<R>(place, top, [&](int row, int half, int y, int x) {
      PYFUSE_UNROLL
      for (int k = 0; k < G * kOwned; ++k) {
        const SumAndMax own = SumAndMax::of(sums[row][k / kOwned].value[half][k % kOwned]);
        by_pixel[row][half] = k ? by_pixel[row][half] + own : own;
        if (place.holds(y, x)) in_tile[k / kOwned][k % kOwned] = in_tile[k / kOwned][k % kOwned] + own;
      }
    });
    PYFUSE_UNROLL
    for (int n = 0; n < G; ++n) by_channel[n] = by_channel[n] + total_over_rows(in_tile[n]);
    PYFUSE_UNROLL
    for (int row = 0; row < R; row += 2) {
      const SumAndMax total = total_over_channels(by_pixel[row], by_pixel[row + 1]);
      const int own = row + totalled_row(), y = place.top + top + own, x = place.left + totalled_column();
      if (own >= R || !place.holds(y, x)) continue;
      const Index offset = place.image * job.maps.stride[0] + (y * place.width + x);
      write(job.maps, offset, total.sum * job.per_channel);
      write(job.maps, offset + job.maps.stride[1], total.max_or_nan());
    }
  }
};

// Training needs the ReLU bits and inference the poolings, and one kernel for both would run out of registers.
template <class Math, int G, bool Training>
__global__ void __launch_bounds__(kThreads) pyramid(const __grid_constant__ Job job) {
  if constexpr (kCompiled<Math>) {
    constexpr int R = kRows<Math, G>;
    if (const int conv = thread_number() / (G * kGroup); conv < kConvs)
      ChannelValues{0}.set(thread_number(), read_or_zero(job.biases[conv], thread_number() % (G * kGroup)));
    unsigned turn = 0;
    PYFUSE_KEEP_LOOP
    for (int conv = 0; conv < kConvs; ++conv) stage<Math, G, false>(job.filters[conv], 0, 0, turn, Unscaled());
    PYFUSE_UNROLL
    for (int n = 0; n < G; ++n) Poolings<G>(job).by_channel[n] = {};
    job.tiling.for_each_tile([&](const TilePlace& place) {
      PYFUSE_KEEP_LOOP
      for (int group = 0; group < G; ++group)
        fill_from<Math, Padding::kReplicate, tile_pixels(kWarps * R, {kHpdcbHalo, kHpdcbHalo})>(job.tile, group, place,
                                                                                                job.x, group * kGroup);
      __syncthreads();
      const int top = warp_number() * R;
      if (!job.tiling.has_row(top)) return;
      Pyramid<Math, G, R, Training> rows{job.tile};
      rows.compute();
      store_rows<Owned<Math>, R, G>(job.y, place, top, 0, [&](int row, int n, int half) {
        return to_packet<Math>(rows.total[row][n].value[half]);
      });
      if constexpr (Training)
        store_rows<uint32_t, R, G>(job.active, place, top, 0, [&](int row, int n, int half) {
          return rows.active[row][n] >> 4 * half & 0x0f0f0f0f;
        });
      if (!Training && job.parts) Poolings<G>(job).add(rows.total, job, place, top);
    });
    if (!Training && job.parts)
      write_warp_parts(Poolings<G>(job).by_channel, job.parts + job.tiling.block() * kWarps * job.channels,
                       job.channels);
  }
}

void run(const Hpdcb::In& in, const Hpdcb::Out& out, const Pool::Out& poolings, const Context& context) {
  Conv convs[kConvs] = {in.square};
  for (int i = 0; i < kBranches; ++i) convs[1 + 2 * i] = in.branch[i].row, convs[2 + 2 * i] = in.branch[i].column;
  const int channels = std::max(in.x.channels(), out.y.channels());
  with_format(out.y.type, channels, context.card, context.allow_tf32, [&](auto math, auto groups) {
    using Math = decltype(math);
    constexpr int G = decltype(groups)::value;
    const auto kernel = out.active ? pyramid<Math, G, true> : pyramid<Math, G, false>;
    Dense dense(Math::kType, context);
    Job job{};
    for (int conv = 0; conv < kConvs; ++conv) {
      job.filters[conv] = {convs[conv].weight, weights_of<Math, G>(conv).start, conv > 0 && conv % 2 == 0};
      job.biases[conv] = convs[conv].bias;
    }
    job.x = dense.input(in.x), job.y = dense.output(out.y), job.active = as_map(out.active);
    job.maps = poolings.maps, job.channels = out.y.channels(), job.per_channel = 1.f / float(job.channels);
    job.tiling = Tiling::plan(
        kernel, Extent::of(in.x), 0, {kRows<Math, G>}, [&](int rows) { return lay_out<Math, G>(rows, job); }, context);
    if (poolings.maps) job.parts = context.workspace<SumAndMax>(job.tiling.blocks_per_slice() * kWarps * job.channels);
    launch(kernel, job.tiling.blocks(), job.tiling.shared_bytes, context, job);
    if (poolings.maps) finish_pooling(job.parts, job.tiling.blocks_per_image * kWarps, poolings, context);
    dense.finish();
  });
}

}  // namespace

bool hpdcb_fits(const Card& card, Type type, int channels) {
  int bytes = min_hpdcb_backward_bytes(card, type, channels);
  with_format(type, channels, card, false, [&](auto math, auto groups) {
    Job job{};
    bytes = std::max(bytes, lay_out<decltype(math), decltype(groups)::value>(kMinRows, job));
  });
  return channels <= 2 * kGroup && bytes <= card.shared_bytes;
}

void forward(const Hpdcb::In& in, const Hpdcb::Out& out, const Context& context) { run(in, out, {}, context); }

void forward(const Hpdcb::In& in, const Pooled<Hpdcb>::Out& out, const Context& context) {
  run(in, {out.y, {}}, out.poolings, context);
}

}  // namespace pyfuse::cuda
