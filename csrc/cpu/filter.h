// A 1x3, 3x1 or 3x3 convolution over a tile. A 3x3 filter (Taps = 3) runs Winograd down the columns, and adds
// three neighbouring columns directly. The backward pass is the same chain transposed.
#pragma once

#include "cpu/tile.h"
#include "cpu/winograd.h"

namespace pyfuse::PYFUSE_ISA {

// The tile offsets of each site's first output, and a thread's panels for working through them.
class alignas(64) Sites {
 public:
  const int plane;
  Vec *const inputs, *const products;
  int* const offsets;
  int count = 0, step = 0;
  Prefetcher ahead;

  Sites(Scratch& scratch, const Tiling& tiling, int channels)
      : plane(tiling.plane),
        inputs(scratch.zeros(kComponents * blocks_of(channels) * kPanelPitch)),
        products(scratch.zeros(kComponents * blocks_of(channels) * kPanelPitch)),
        offsets(scratch.take<int>(tiling.plane + 2) + 1),
        tiling_(tiling) {}

  // For a 1x3 filter that feeds `columns(height, width, dilation)`.
  Sites& rows(int height, int width, int dilation) {
    count = 0, step = dilation;
    for (int y = -dilation; y < round_up(height, 4 * dilation) + dilation; ++y) {
      for_each_start(width, dilation, [&](int x) { offsets[count++] = tiling_.offset(y, x); });
    }
    return *this;
  }

  Sites& columns(int height, int width, int dilation, int margin = 0) {
    count = 0, step = dilation * tiling_.pitch;
    for_each_start(height, dilation, [&](int y) {
      const int start = tiling_.offset(y, -margin), length = width + 2 * margin;
      int* to = offsets + count;
      for (int x = 0; x < length; ++x) to[x] = start + x;
      count += length;
    });
    return *this;
  }

  // For a 3x3 filter. The list runs on from row to row, so outputs in the halo's first columns are garbage,
  // and their gradients must be zero.
  Sites& squares(int height, int width) {
    columns(height, width, 1, 1);
    offsets[-1] = offsets[0], offsets[count] = offsets[count - 1];
    return *this;
  }

 private:
  template <class Body>
  static void for_each_start(int length, int dilation, Body body) {
    for (int group = 0; group < length; group += 4 * dilation) {
      for (int start = group; start < std::min(group + dilation, length); ++start) body(start);
    }
  }

  const Tiling& tiling_;
};

// A copy of dense weights whose output channels lie side by side. Transposing is quicker than gathering them.
inline Array with_outputs_adjacent(Scratch& scratch, const Array& weight) {
  const int blocks = blocks_of(int(weight.batch()));
  const Index span = weight.offset(0, weight.channels() - 1, weight.height() - 1, weight.width() - 1) + 1;
  if (span > weight.channels() * weight.pixels()) return weight;
  const Array row{weight.data, {1, weight.batch(), 1, span}, {0, weight.stride[0], 0, 1}, weight.type};
  Vec *to = scratch.take(blocks * span), taps[kRun];
  for_each_run(Patch{0, 0, 0, 1, int(span)}, [&](const Run& run) {
    for (int block = 0; block < blocks; ++block) {
      load_run(row, run, block, taps);
      for (int i = 0; i < run.count; ++i) to[(run.x + i) * blocks + block] = taps[i];
    }
  });
  Array copy = weight;
  copy.data = to, copy.stride[0] = 1;
  for (int axis = 1; axis < 4; ++axis) copy.stride[axis] *= blocks * kLanes;
  return copy;
}

// Gives each thread transformed weights from `make`. Few are quicker made again than fetched from another core.
template <class Make>
auto weights_maker(int channels, Make make) {
  constexpr int kMaxOwnChannels = 64;
  return [make, shared = channels > kMaxOwnChannels ? std::optional(make()) : std::nullopt] {
    return shared ? *shared : make();
  };
}

// One thread's running sums of a filter's gradients, in the transformed space. Null if neither gradient is wanted.
struct FilterSums {
  Vec *weights = nullptr, *bias = nullptr;
  int size = 0;

  FilterSums() = default;
  FilterSums(Scratch& scratch, const Conv& grad, int weight_count, int blocks) {
    if (!grad.weight && !grad.bias) return;
    size = weight_count + blocks, weights = scratch.zeros(size), bias = weights + weight_count;
  }

  void include(const FilterSums& other) const {
    for (int i = 0; i < size; ++i) weights[i] += other.weights[i];
  }

  // From a panel that holds the sum of each site's gradients.
  void include_bias(const Vec* panel, int blocks, int count) const {
    for (int block = 0; block < blocks; ++block, panel += kPanelPitch) {
      Vec even{}, odd{};
      for (int t = 0; t + 1 < count; t += 2) even += panel[t], odd += panel[t + 1];
      bias[block] += count % 2 ? even + odd + panel[count - 1] : even + odd;
    }
  }

  void store_bias(const Array& grad) const {
    if (grad) std::memcpy(grad.data, bias, sizeof(float) * grad.batch());
  }
};

// Writes one tap of a block of output channels.
inline void store_tap(const Array& weight, int block, int channel, int y, int x, Vec tap) {
  for (int out = block * kLanes; out < std::min<Index>(weight.batch(), (block + 1) * kLanes); ++out)
    *weight.at(out, channel, y, x) = tap[out % kLanes];
}

template <int Taps>
class Filter {
 public:
  // `with_transpose` prepares for the input's gradient.
  Filter(Scratch& scratch, const Conv& conv, bool with_transpose)
      : in_(conv.weight.channels()),
        out_(int(conv.weight.batch())),
        in_blocks_(blocks_of(in_)),
        out_blocks_(blocks_of(out_)),
        axis_(conv.weight.height() == 3 ? 2 : 3),
        weights_(pack(scratch, with_outputs_adjacent(scratch, conv.weight), 0)),
        transposed_(with_transpose ? pack(scratch, conv.weight, 1) : nullptr),
        bias_(load_bias(scratch, conv)) {}

  // Calls `sink(offset, value)` for every output.
  template <class Sink>
  __attribute__((noinline)) void forward(Sites& sites, const Vec* tile, const Sink sink) const {
    const int step = sites.step, plane = sites.plane;
    const Vec* bias = bias_;
    for (int first = 0; first < sites.count; first += kSites) {
      const int* offsets = sites.offsets + first;
      const auto read = [=](int block, int t) { return read_site(tile + block * plane + offsets[t - Taps / 2], step); };
      const auto write = [=](int block, int t, const Six& products) {
        const Four y = transform_output(products, bias[block]);
        const int at = block * plane + offsets[t];
        PYFUSE_UNROLL
        for (int j = 0; j < 4; ++j) sink(at + j * step, y.v[j]);
      };
      multiply_sites<Taps>({sites.inputs, in_}, weights_, {sites.products, out_}, std::min(kSites, sites.count - first),
                           sites.ahead, read, write);
    }
  }

  FilterSums new_sums(Scratch& scratch, const Conv& grad) const {
    return {scratch, grad, kComponents * sums_step(), out_blocks_};
  }

  // Reads each output's gradient from `source(offset)`, and adds into `sums` and `grad_tile` unless they are null.
  template <class Source>
  __attribute__((noinline)) void backward(Sites& sites, const Vec* tile, const Source source, const FilterSums& sums,
                                          Vec* grad_tile) const {
    const int step = sites.step, plane = sites.plane;
    const Panels inputs{sites.inputs, in_}, grads{sites.products, out_};
    for (int first = 0; first < sites.count; first += kSites) {
      const int count = std::min(kSites, sites.count - first), *offsets = sites.offsets + first;
      const auto read = [=](int block, int t) {
        const int at = block * plane + offsets[t - Taps / 2];
        return transform_output_transposed(
            {source(at), source(at + step), source(at + 2 * step), source(at + 3 * step)});
      };
      const auto write = [=](int block, int t, const Six& products) {
        const Six grad = transform_input_transposed(products);
        Vec* to = grad_tile + block * plane + offsets[t] - step;
        PYFUSE_UNROLL
        for (int j = 0; j < kComponents; ++j) to[j * step] += grad.v[j];
      };
      if (grad_tile) {
        multiply_sites<Taps>(grads, transposed_, inputs, count, sites.ahead, read, write);
      } else {
        grads.fill(0, count + Taps - 1, read);
      }
      if (!sums.weights) continue;
      inputs.fill(0, count, [=](int block, int t) { return read_site(tile + block * plane + offsets[t], step); });
      for (int m = 0; m < kComponents; ++m) {
        correlate<Taps>(inputs.component(m), in_, grads.component(m), out_blocks_, count,
                        sums.weights + m * sums_step(), sites.ahead.stretch());
      }
      sums.include_bias(grads.component(1) + Taps / 2, out_blocks_, count);
    }
  }

  void store_gradients(const FilterSums& sums, const Conv& grad) const {
    sums.store_bias(grad.bias);
    for (int block = 0; grad.weight && block < out_blocks_; ++block) {
      for (int i = 0; i < in_ * Taps; ++i) {
        const Six six = gather_six(sums.weights + block * in_blocks_ * kLanes * Taps + i, sums_step());
        for (int j = 0; j < 3; ++j) {
          store_tap(grad.weight, block, i / Taps, axis_ == 2 ? j : 0, axis_ == 2 ? i % Taps : j,
                    transform_taps_transposed(six, j));
        }
      }
    }
  }

 private:
  int sums_step() const { return out_blocks_ * in_blocks_ * kLanes * Taps; }

  // Panel weights for each component, with the weight's `lane_axis` in the lanes.
  Vec* pack(Scratch& scratch, const Array& weight, int lane_axis) const {
    const int lanes = int(weight.size[lane_axis]), depth = int(weight.size[1 - lane_axis]);
    const int component_step = blocks_of(lanes) * depth * Taps;
    Vec* packed = scratch.take(kComponents * component_step);
    for (int i = 0; i < component_step; ++i) {
      const int tap = lane_axis ? Taps - 1 - i % Taps : i % Taps, first = i / Taps / depth * kLanes;
      const float* from =
          weight.at(0, 0, 0, tap) + first * weight.stride[lane_axis] + i / Taps % depth * weight.stride[1 - lane_axis];
      Vec taps[3];
      for (int j = 0; j < 3; ++j)
        taps[j] = load_strided(from + j * weight.stride[axis_], weight.stride[lane_axis], lanes - first);
      scatter_six(transform_taps(taps[0], taps[1], taps[2]), packed + i, component_step);
    }
    if (pairs_channels(Taps, depth, lanes)) interleave_pairs(packed);
    return packed;
  }

  int in_, out_, in_blocks_, out_blocks_, axis_;
  Vec *weights_, *transposed_, *bias_;
};

}  // namespace pyfuse::PYFUSE_ISA
