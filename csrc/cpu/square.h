// A 3x3 convolution by Winograd along both axes: 36 products for 16 outputs, where Filter<3> takes 72.
// The second transform pays for itself only from a whole block of channels on.
#pragma once

#include <optional>

#include "cpu/filter.h"

namespace pyfuse::PYFUSE_ISA {

class WideSquare {
 public:
  static bool suits(const Conv& conv) { return std::min<Index>(conv.weight.batch(), conv.weight.channels()) >= kLanes; }

  WideSquare(Scratch& scratch, const Conv& conv, bool for_backward)
      : in_(conv.weight.channels()),
        out_(int(conv.weight.batch())),
        in_blocks_(blocks_of(in_)),
        out_blocks_(blocks_of(out_)),
        step_(std::max(in_blocks_, out_blocks_) * kPanelPitch),
        panel_count_(for_backward ? 2 * kProducts : kProducts + 1),
        weights_(for_backward ? pack(scratch, conv.weight, 1)
                              : pack(scratch, with_outputs_adjacent(scratch, conv.weight), 0)),
        bias_(load_bias(scratch, conv)) {}

  void take_panels(Scratch& scratch) { panels_ = scratch.zeros(panel_count_ * step_); }

  // Calls `sink(offset, value)` for every output, up to whole squares of four.
  template <class Sink>
  __attribute__((noinline)) void forward(const Tiling& tiling, const Patch& patch, Prefetcher& ahead, const Vec* tile,
                                         const Sink sink) const {
    const int pitch = tiling.pitch, plane = tiling.plane, step = step_;
    // Each product lands where the one before it had its inputs, which is still in cache.
    Vec *const products = panels_, *const inputs = products + step;
    for_each_batch(tiling, patch, [&](const int* corners, int count) {
      transform_inputs(tiling, tile, corners, count, inputs);
      for (int m = 0; m < kProducts; ++m) {
        multiply<1>(inputs + m * step, in_, weights_ + m * out_blocks_ * in_, out_blocks_, count, products + m * step,
                    ahead.stretch());
      }
      for (int block = 0; block < out_blocks_; ++block) {
        for (int t = 0; t < count; ++t) {
          Four columns[kComponents];
          PYFUSE_UNROLL
          for (int x = 0; x < kComponents; ++x) {
            columns[x] =
                transform_output(gather_six(products + x * kComponents * step + block * kPanelPitch + t, step));
          }
          PYFUSE_UNROLL
          for (int y = 0; y < 4; ++y) {
            const Four row = transform_output(gather_six(columns[0].v + y, 4), bias_[block]);
            PYFUSE_UNROLL
            for (int x = 0; x < 4; ++x) sink(block * plane + corners[t] + y * pitch + x, row.v[x]);
          }
        }
      }
    });
  }

  FilterSums new_sums(Scratch& scratch, const Conv& grad) const {
    return {scratch, grad, kProducts * sums_step(), out_blocks_};
  }

  // As Filter's.
  template <class Source>
  __attribute__((noinline)) void backward(const Tiling& tiling, const Patch& patch, Prefetcher& ahead, const Vec* tile,
                                          const Source source, const FilterSums& sums, Vec* grad_tile) const {
    const int pitch = tiling.pitch, plane = tiling.plane, step = step_;
    Vec *const inputs = panels_, *const grads = inputs + kProducts * step;
    for_each_batch(tiling, patch, [&](const int* corners, int count) {
      for (int block = 0; block < out_blocks_; ++block) {
        for (int t = 0; t < count; ++t) {
          Six rows[4];
          PYFUSE_UNROLL
          for (int y = 0; y < 4; ++y) {
            const int at = block * plane + corners[t] + y * pitch;
            rows[y] = transform_output_transposed({source(at), source(at + 1), source(at + 2), source(at + 3)});
          }
          PYFUSE_UNROLL
          for (int x = 0; x < kComponents; ++x) {
            scatter_six(transform_output_transposed({rows[0].v[x], rows[1].v[x], rows[2].v[x], rows[3].v[x]}),
                        grads + x * kComponents * step + block * kPanelPitch + t, step);
          }
        }
      }
      if (sums.weights) {
        sums.include_bias(grads + (kComponents + 1) * step, out_blocks_, count);
        transform_inputs(tiling, tile, corners, count, inputs);
      }
      for (int m = 0; m < kProducts; ++m) {  // each component's gradient takes the place of its inputs
        Vec *input = inputs + m * step, *grad = grads + m * step;
        if (sums.weights)
          correlate<1>(input, in_, grad, out_blocks_, count, sums.weights + m * sums_step(), ahead.stretch());
        if (grad_tile)
          multiply<1>(grad, out_, weights_ + m * in_blocks_ * out_, in_blocks_, count, input, ahead.stretch());
      }
      if (grad_tile) add_input_gradients(tiling, inputs, corners, count, grad_tile);
    });
  }

  void store_gradients(const FilterSums& sums, const Conv& grad) const {
    sums.store_bias(grad.bias);
    for (int i = 0; grad.weight && i < out_blocks_ * in_; ++i) {
      const Vec* first = sums.weights + i / in_ * in_blocks_ * kLanes + i % in_;
      for (int y = 0; y < 3; ++y) {
        Six row;
        for (int x = 0; x < kComponents; ++x)
          row.v[x] = transform_taps_transposed(gather_six(first + x * kComponents * sums_step(), sums_step()), y);
        for (int x = 0; x < 3; ++x) store_tap(grad.weight, i / in_, i % in_, y, x, transform_taps_transposed(row, x));
      }
    }
  }

 private:
  static constexpr int kProducts = kComponents * kComponents;

  int sums_step() const { return out_blocks_ * in_blocks_ * kLanes; }

  // Calls `body(corners, count)` with the tile offsets of a panel's worth of squares.
  template <class Body>
  PYFUSE_INLINE static void for_each_batch(const Tiling& tiling, const Patch& patch, Body body) {
    const int across = ceil_div(patch.width, 4), squares = across * ceil_div(patch.height, 4);
    for (int first = 0; first < squares; first += kSites) {
      const int count = std::min(kSites, squares - first);
      int corners[kSites];
      for (int t = 0; t < count; ++t) corners[t] = tiling.offset((first + t) / across * 4, (first + t) % across * 4);
      body(corners, count);
    }
  }

  void transform_inputs(const Tiling& tiling, const Vec* tile, const int* corners, int count, Vec* panels) const {
    const int pitch = tiling.pitch, plane = tiling.plane, step = step_;
    for (int block = 0; block < in_blocks_; ++block) {
      for (int t = 0; t < count; ++t) {
        Six rows[kComponents];
        PYFUSE_UNROLL
        for (int y = 0; y < kComponents; ++y)
          rows[y] = read_site(tile + block * plane + corners[t] + (y - 1) * pitch, 1);
        PYFUSE_UNROLL
        for (int x = 0; x < kComponents; ++x) {
          scatter_six(transform_input(gather_six(rows[0].v + x, kComponents)),
                      panels + x * kComponents * step + block * kPanelPitch + t, step);
        }
      }
    }
  }

  // The transpose of transform_inputs.
  void add_input_gradients(const Tiling& tiling, const Vec* panels, const int* corners, int count, Vec* tile) const {
    const int pitch = tiling.pitch, plane = tiling.plane, step = step_;
    for (int block = 0; block < in_blocks_; ++block) {
      for (int t = 0; t < count; ++t) {
        Six columns[kComponents];
        PYFUSE_UNROLL
        for (int x = 0; x < kComponents; ++x) {
          columns[x] =
              transform_input_transposed(gather_six(panels + x * kComponents * step + block * kPanelPitch + t, step));
        }
        PYFUSE_UNROLL
        for (int y = 0; y < kComponents; ++y) {
          const Six row = transform_input_transposed(gather_six(columns[0].v + y, kComponents));
          Vec* to = tile + block * plane + corners[t] + (y - 1) * pitch - 1;
          PYFUSE_UNROLL
          for (int x = 0; x < kComponents; ++x) to[x] += row.v[x];
        }
      }
    }
  }

  // Panel weights for each component, with the weight's `lane_axis` in the lanes.
  static Vec* pack(Scratch& scratch, const Array& weight, int lane_axis) {
    const int lanes = int(weight.size[lane_axis]), depth = int(weight.size[1 - lane_axis]);
    const int component_step = blocks_of(lanes) * depth;
    Vec* packed = scratch.take(kProducts * component_step);
    for (int i = 0; i < component_step; ++i) {
      const int first = i / depth * kLanes;
      const Index start = first * weight.stride[lane_axis] + i % depth * weight.stride[1 - lane_axis];
      Six rows[3];
      for (int y = 0; y < 3; ++y) {
        const auto tap = [&](int x) {
          return load_strided(weight.at(0, 0, y, x) + start, weight.stride[lane_axis], lanes - first);
        };
        rows[y] = transform_taps(tap(0), tap(1), tap(2));
      }
      for (int x = 0; x < kComponents; ++x) {
        scatter_six(transform_taps(rows[0].v[x], rows[1].v[x], rows[2].v[x]),
                    packed + x * kComponents * component_step + i, component_step);
      }
    }
    return packed;
  }

  int in_, out_, in_blocks_, out_blocks_, step_, panel_count_;
  Vec *weights_, *bias_, *panels_ = nullptr;
};

// The faster of the two for a 3x3 filter's shape. It serves one direction only.
class Square {
 public:
  Square(Scratch& scratch, const Conv& conv, bool for_backward) {
    if (WideSquare::suits(conv)) {
      wide_.emplace(scratch, conv, for_backward);
    } else {
      narrow_.emplace(scratch, conv, for_backward);
    }
  }

  // A copy that one thread can run, with its own room for transformed values.
  Square with_panels(Scratch& scratch) const {
    Square own = *this;
    if (wide_) own.wide_->take_panels(scratch);
    return own;
  }

  template <class Sink>
  void forward(const Tiling& tiling, const Patch& patch, Sites& sites, const Vec* tile, Sink sink) const {
    if (wide_) return wide_->forward(tiling, patch, sites.ahead, tile, sink);
    narrow_->forward(sites.squares(patch.height, patch.width), tile, sink);
  }

  FilterSums new_sums(Scratch& scratch, const Conv& grad) const {
    return wide_ ? wide_->new_sums(scratch, grad) : narrow_->new_sums(scratch, grad);
  }

  template <class Source>
  void backward(const Tiling& tiling, const Patch& patch, Sites& sites, const Vec* tile, Source source,
                const FilterSums& sums, Vec* grad_tile) const {
    if (wide_) return wide_->backward(tiling, patch, sites.ahead, tile, source, sums, grad_tile);
    narrow_->backward(sites.squares(patch.height, patch.width), tile, source, sums, grad_tile);
  }

  void store_gradients(const FilterSums& sums, const Conv& grad) const {
    wide_ ? wide_->store_gradients(sums, grad) : narrow_->store_gradients(sums, grad);
  }

 private:
  std::optional<WideSquare> wide_;
  std::optional<Filter<3>> narrow_;
};

}  // namespace pyfuse::PYFUSE_ISA
