// Winograd's F(4, 3), which gives four outputs of a three-tap filter from six products instead of twelve.
//
// A site is four outputs spaced by the dilation along the filter's axis. Its six inputs are transformed, each
// component is multiplied over channels with its own weights, and the six results are transformed back.
#pragma once

#include "cpu/panel.h"

namespace pyfuse::PYFUSE_ISA {

constexpr int kComponents = 6;

struct Six {
  Vec v[kComponents];
};
struct Four {
  Vec v[4];
};

PYFUSE_INLINE Six gather_six(const Vec* from, int step) {
  return {from[0], from[step], from[2 * step], from[3 * step], from[4 * step], from[5 * step]};
}

PYFUSE_INLINE void scatter_six(const Six& six, Vec* to, int step) {
  PYFUSE_UNROLL
  for (int m = 0; m < kComponents; ++m) to[m * step] = six.v[m];
}

PYFUSE_INLINE Six transform_input(const Six& input) {
  const Vec* d = input.v;
  const Vec a = d[4] - 4.f * d[2], b = d[3] - 4.f * d[1], c = d[4] - d[2], e = d[3] - d[1];
  return {4.f * (d[0] - d[2]) + c, a + b, a - b, c + 2.f * e, c - 2.f * e, (d[5] - d[3]) - 4.f * e};
}

PYFUSE_INLINE Six transform_input_transposed(const Six& grad) {
  const Vec* v = grad.v;
  const Vec a = v[1] + v[2], b = v[1] - v[2], c = v[3] + v[4], e = v[3] - v[4];
  return {4.f * v[0], 4.f * (v[5] - b) - 2.f * e, -5.f * v[0] - (4.f * a + c), (b + 2.f * e) - 5.f * v[5], v[0] + a + c,
          v[5]};
}

PYFUSE_INLINE Four transform_output(const Six& products, Vec bias = -Vec{}) {
  const Vec* m = products.v;
  const Vec first = m[1] + bias, a = first + m[2], b = first - m[2], c = m[3] + m[4], e = m[3] - m[4];
  return {m[0] + a + c, b + 2.f * e, a + 4.f * c, b + 8.f * e + m[5]};
}

PYFUSE_INLINE Six transform_output_transposed(const Four& grad) {
  const Vec* y = grad.v;
  const Vec a = y[0] + y[2], b = y[1] + y[3], c = y[0] + 4.f * y[2], e = y[1] + 4.f * y[3];
  return {y[0], a + b, a - b, c + 2.f * e, c - 2.f * e, y[3]};
}

constexpr float kTapTransform[kComponents][3] = {{1.f / 4, 0, 0},
                                                 {-1.f / 6, -1.f / 6, -1.f / 6},
                                                 {-1.f / 6, 1.f / 6, -1.f / 6},
                                                 {1.f / 24, 1.f / 12, 1.f / 6},
                                                 {1.f / 24, -1.f / 12, 1.f / 6},
                                                 {0, 0, 1}};

PYFUSE_INLINE Six transform_taps(Vec first, Vec second, Vec third) {
  Six taps;
  for (int m = 0; m < kComponents; ++m)
    taps.v[m] = kTapTransform[m][0] * first + kTapTransform[m][1] * second + kTapTransform[m][2] * third;
  return taps;
}

PYFUSE_INLINE Vec transform_taps_transposed(const Six& grad, int tap) {
  Vec sum{};
  for (int m = 0; m < kComponents; ++m) sum += kTapTransform[m][tap] * grad.v[m];
  return sum;
}

PYFUSE_INLINE Six read_site(const Vec* first_output, int step) {
  return transform_input(gather_six(first_output - step, step));
}

// One panel for each component.
struct Panels {
  Vec* data;
  int channels;

  int step() const { return blocks_of(channels) * kPanelPitch; }
  Vec* component(int m) const { return data + m * step(); }

  template <class Read>
  PYFUSE_INLINE void fill(int first, int last, const Read& read) const {
    for (int block = 0; block < blocks_of(channels); ++block) {
      for (int t = first; t < last; ++t) scatter_six(read(block, t), data + block * kPanelPitch + t, step());
    }
  }
};

// A one-tap product over one block has a load for every multiplication, and loads are the scarcer. So some components
// load channels in pairs, to alternate lanes, and swap them in a register. Their weights are interleaved to match.
constexpr int kPairedComponents = 4;

constexpr bool pairs_channels(int taps, int in, int out) {
  return kLanes == 16 && taps == 1 && in == kLanes && out <= kLanes;
}

inline void interleave_pairs(Vec* weights) {
  const Ints odd = lane_numbers() & 1;
  for (Vec* w = weights; w != weights + kPairedComponents * kLanes; w += 2) {
    const Vec first = w[0], second = w[1];
    w[0] = odd ? second : first, w[1] = odd ? first : second;
  }
}

template <int Group>
PYFUSE_INLINE void multiply_pairs(const float* x, const Vec* weights, Six (&sums)[Group], Stretch& ahead) {
  using Pairs = int64_t __attribute__((vector_size(sizeof(Vec))));
  PYFUSE_KEEP_LOOP
  for (const Vec* w = weights; w != weights + kLanes; w += 2, x += 2) {
    ahead.fetch<4>();
    PYFUSE_UNROLL
    for (int k = 0; k < kComponents * Group; ++k) {
      const int m = k / Group, site = k % Group;
      const float* from = x + (m * kPanelPitch + site) * kLanes;
      int64_t pair;
      std::memcpy(&pair, from, sizeof pair);
      const Vec both = Vec(pair - Pairs{});
      sums[site].v[m] += w[m * kLanes] * (m < kPairedComponents ? both : splat(from[0]));
      sums[site].v[m] += w[m * kLanes + 1] * (m < kPairedComponents ? swap_neighbours(both) : splat(from[1]));
    }
  }
}

// With one block of channels, all six products of a few sites fit in registers. That spares the results a trip
// through memory, and reading the next sites overlaps the arithmetic.
template <int Taps, bool Paired, class Read, class Write>
PYFUSE_INLINE void multiply_sites_in_registers(const Panels& in, const Vec* weights, int count, Prefetcher& prefetcher,
                                               const Read& read, const Write& write) {
  constexpr int kGroup = kAccumulators / kComponents, kSpan = kGroup + Taps - 1;
  const int channels = in.channels;
  Vec* const panels = in.data;
  for (int first = -kGroup, filled = 0; first < count; first += kGroup) {
    for (; filled < std::min(first + kGroup + kSpan, count + Taps - 1); ++filled)
      scatter_six(read(0, filled), panels + filled, kPanelPitch);
    if (first < 0) continue;
    Stretch& to_fetch = prefetcher.stretch();
    Stretch ahead = to_fetch;
    Six sums[kGroup] = {};
    const float* x = reinterpret_cast<const float*>(panels + first);
    if constexpr (Paired) multiply_pairs(x, weights, sums, ahead);
    for (const Vec *w = weights, *end = w + channels * Taps; !Paired && w != end; w += Taps, ++x) {
      ahead.fetch<Taps + 1>();
      PYFUSE_UNROLL
      for (int m = 0; m < kComponents; ++m) {
        PYFUSE_UNROLL
        for (int k = 0; k < kSpan * Taps; ++k) {
          const int site = k / Taps, tap = k % Taps, row = site - tap;
          if (row >= 0 && row < kGroup)
            sums[row].v[m] += w[m * channels * Taps + tap] * x[(m * kPanelPitch + site) * kLanes];
        }
      }
    }
    to_fetch = ahead;
    PYFUSE_UNROLL
    for (int t = 0; t < kGroup; ++t) {
      if (first + t < count) write(0, first + t, sums[t]);
    }
  }
}

// Fills `in` from `read(block, site)`, and passes each site's six products to `write(block, site, products)`.
template <int Taps, class Read, class Write>
PYFUSE_INLINE void multiply_sites(const Panels& in, const Vec* weights, const Panels& out, int count,
                                  Prefetcher& prefetcher, const Read& read, const Write& write) {
  const int out_blocks = blocks_of(out.channels);
  if (pairs_channels(Taps, in.channels, out.channels))
    return multiply_sites_in_registers<Taps, true>(in, weights, count, prefetcher, read, write);
  if (kRegisters == 32 && in.channels <= kLanes && out_blocks == 1)
    return multiply_sites_in_registers<Taps, false>(in, weights, count, prefetcher, read, write);
  in.fill(0, count + Taps - 1, read);
  for (int m = 0; m < kComponents; ++m) {
    multiply<Taps>(in.component(m), in.channels, weights + m * out_blocks * in.channels * Taps, out_blocks, count,
                   out.component(m), prefetcher.stretch());
  }
  for (int block = 0; block < out_blocks; ++block) {
    for (int t = 0; t < count; ++t) write(block, t, gather_six(out.data + block * kPanelPitch + t, out.step()));
  }
}

}  // namespace pyfuse::PYFUSE_ISA
