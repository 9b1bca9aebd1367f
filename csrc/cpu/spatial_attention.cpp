// Both modalities' 7x7 gates and their softmax: one pass over tiles, and one that divides by the mean.
#include "cpu/planes.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

constexpr int kTaps = SpatialAttention::kTaps, kHalo = kTaps / 2;
constexpr int kHeight = 32, kWidth = 128, kRowsAtOnce = 8;
// Room for two halos, as the backward pass needs, and for rounding up to whole vectors and groups of rows.
constexpr int kPitch = kWidth + 32, kTileSize = (kHeight + 2 * kRowsAtOnce) * kPitch;

struct Taps {
  float at[kTaps][kTaps];

  Taps(const Array& weight, Index group, int channel, bool flipped) {
    for (int y = 0; y < kTaps; ++y) {
      for (int x = 0; x < kTaps; ++x)
        at[flipped ? kTaps - 1 - y : y][flipped ? kTaps - 1 - x : x] = *weight.at(group, channel, y, x);
    }
  }
};

// out(y, x) += sum of taps(i, j) * in(y + i, x + j). Each load serves up to seven rows of outputs.
void add_filtered(const float* in, const Taps& taps, int height, int width, float* out) {
  for (int y = 0; y < height; y += kRowsAtOnce) {
    for (int x = 0; x < width; x += kLanes) {
      Vec sums[kRowsAtOnce];
      for (int row = 0; row < kRowsAtOnce; ++row) sums[row] = load(out + (y + row) * kPitch + x);
      PYFUSE_KEEP_LOOP
      for (int j = 0; j < kTaps; ++j) {
        PYFUSE_UNROLL
        for (int row = 0; row < kRowsAtOnce + kTaps - 1; ++row) {
          const Vec value = load(in + (y + row) * kPitch + x + j);
          PYFUSE_UNROLL
          for (int i = 0; i < kTaps; ++i) {
            if (row - i >= 0 && row - i < kRowsAtOnce) sums[row - i] += taps.at[i][j] * value;
          }
        }
      }
      for (int row = 0; row < kRowsAtOnce; ++row) store(out + (y + row) * kPitch + x, sums[row]);
    }
  }
}

// sums(i, j) += sum of grad(y, x) * in(y + i, x + j), where `grad` is zero from `width` on.
void add_tap_gradients(const float* in, const float* grad, int height, int width, double* sums) {
  for (int j = 0; j < kTaps; ++j) {
    Vec partial[kTaps] = {};
    for (int x = 0; x < width; x += kLanes) {
      for (int y = 0; y < height; ++y) {
        const Vec value = load(grad + y * kPitch + x);
        PYFUSE_UNROLL
        for (int i = 0; i < kTaps; ++i) partial[i] += value * load(in + (y + i) * kPitch + x + j);
      }
    }
    for (int i = 0; i < kTaps; ++i) sums[i * kTaps + j] += sum_lanes(partial[i]);
  }
}

void load_tile(const Plane& plane, const Patch& patch, float* tile) {
  for (int y = 0; y < patch.height + 2 * kHalo; ++y) {
    plane.read_padded(patch.top + y - kHalo, patch.left - kHalo, round_up(patch.width, kLanes) + 2 * kHalo,
                      tile + y * kPitch);
  }
}

// A tile's rows are too short for the hardware to see them coming.
void prefetch_tile(const Plane& plane, const Patch& patch) {
  for (Index y = patch.top; y < std::min(patch.top + patch.height + kHalo, plane.height); ++y) {
    for (int x = 0; x < patch.width + 16; x += 16)
      __builtin_prefetch(plane.row(y) + (patch.left + x) * plane.step, 0, 2);
  }
}

// The transpose of load_tile.
void add_tile(const Plane& plane, const Patch& patch, const float* tile) {
  const Index left = patch.left - kHalo, count = patch.width + 2 * kHalo;
  const Index first = std::max<Index>(-left, 0), last = std::min(plane.width - left, count);
  for (int y = 0; y < patch.height + 2 * kHalo; ++y, tile += kPitch) {
    float* row = plane.data + nearest(patch.top + y - kHalo, plane.height) * plane.row_step;
    for (Index i = first; i < last; i += kLanes)
      store(row + left + i, load(row + left + i, last - i) + load(tile + i), last - i);
    for (Index i = 0; i < first; ++i) row[0] += tile[i];
    for (Index i = last; i < count; ++i) row[plane.width - 1] += tile[i];
  }
}

// Calls `body(y, x, offset in a tile)` for each vector of the patch.
template <class Body>
PYFUSE_INLINE void for_each_vector(const Patch& patch, Body body) {
  for (int y = 0; y < patch.height; ++y) {
    for (int x = 0; x < patch.width; x += kLanes) body(patch.top + y, patch.left + x, y * kPitch + x);
  }
}

Grid tiles(const Array& gate) { return {plane_count(gate), gate.height(), gate.width(), kHeight, kWidth}; }

float* plane_means(Scratch& scratch, const Grid& grid, const double* sums) {
  float* means = scratch.take<float>(grid.images);
  for (Index plane = 0; plane < grid.images; ++plane)
    means[plane] = float(image_total(grid, sums, plane) / double(grid.height * grid.width));
  return means;
}

// Writes exp(z) to `out.shared`, and the gates if they are wanted. Returns each plane's mean of exp(z).
const float* raise_gates(Scratch& scratch, const SpatialAttention::In& in, const SpatialAttention::Out& out,
                         const Context& context) {
  const Grid grid = tiles(out.shared);
  const int groups = out.shared.channels(), depth = in.source[0].conv.weight.channels();
  double* sums = scratch.take<double>(grid.count());
  const auto buffers = scratch.per_thread(context.threads, [&] { return scratch.zeros<float>(3 * kTileSize); });
  parallel_for(context.threads, grid.count(), [&](Index item, int thread) {
    const Patch patch = grid[item], next = item + 1 < grid.count() ? grid[item + 1] : Patch{};
    const Index group = patch.image % groups;
    float *input = buffers[thread], *logits[2] = {input + kTileSize, input + 2 * kTileSize};
    for (int s = 0; s < 2; ++s) {
      std::fill_n(logits[s], kHeight * kPitch, *in.source[s].conv.bias.at(group));
      for (int c = 0; c < depth; ++c) {
        load_tile(Plane(in.source[s].maps, patch.image * depth + c), patch, input);
        prefetch_tile(Plane(in.source[s].maps, next.image * depth + c), next);
        add_filtered(input, Taps(in.source[s].conv.weight, group, c, false), patch.height, patch.width, logits[s]);
      }
    }
    const Plane shared(out.shared, patch.image);
    const auto gate = [&](int s) { return out.gate[s] ? Plane(out.gate[s], patch.image) : shared; };
    const Plane first = gate(0), second = gate(1);
    Vec sum{};
    for_each_vector(patch, [&](Index y, Index x, int at) {
      const Vec a = sigmoid(load(logits[0] + at)), b = sigmoid(load(logits[1] + at)), raised = exponential(a + b);
      if (out.gate[0]) first.write(y, x, a), second.write(y, x, b);
      shared.write(y, x, raised);
      sum += first_lanes(grid.width - x) ? raised : Vec{};
    });
    sums[item] = sum_lanes(sum);
  });
  return plane_means(scratch, grid, sums);
}

}  // namespace

void forward(const SpatialAttention::In& in, const SpatialAttention::Out& out, const Context& context) {
  Scratch scratch;
  const Grid grid = tiles(out.shared);
  const float* means = raise_gates(scratch, in, out, context);
  parallel_for(context.threads, grid.count(), [&](Index item, int) {
    const Patch patch = grid[item];
    const Plane shared(out.shared, patch.image);
    const float scale = 1 / means[patch.image];
    for_each_vector(patch, [&](Index y, Index x, int) { shared.write(y, x, shared.read(y, x) * scale); });
  });
}

PYFUSE_DECLARE_FORWARD(channel_gates, ChannelGates)

void forward(const AttentionGates::In& in, const AttentionGates::Out& out, const Context& context) {
  forward(in.channel, ChannelGates::Out{{out.channel[0], out.channel[1]}}, context);
  Scratch scratch;
  const bool own = bool(out.spatial[1]);
  Array all_raised = out.spatial[0];
  all_raised.size[1] = own ? 1 : 2;
  all_raised.stride[1] = all_raised.pixels(), all_raised.stride[0] = all_raised.channels() * all_raised.pixels();
  all_raised.data = scratch.take<float>(all_raised.batch() * all_raised.stride[0]);
  const float* means =
      raise_gates(scratch, in.spatial, {{own ? out.spatial[0] : Array{}, out.spatial[1]}, all_raised}, context);
  const Grid grid = bands(all_raised.batch(), all_raised);
  parallel_for(context.threads, grid.count(), [&](Index item, int) {
    const Patch patch = grid[item];
    const Index plane = patch.image * all_raised.channels(), last = own ? plane : plane + 1;
    const Plane raised(all_raised, plane), other(all_raised, last), first(out.spatial[0], patch.image),
        second(out.spatial[own], patch.image);
    const float scale = 1 / means[plane], other_scale = 1 / means[last];
    for_each_vector(patch, [&](Index y, Index x, int) {
      const Vec shared = raised.read(y, x) * scale;
      if (!own) return first.write(y, x, (shared + other.read(y, x) * other_scale) / 4.f);
      first.write(y, x, first.read(y, x) + shared), second.write(y, x, second.read(y, x) + shared);
    });
  });
}

void backward(const SpatialAttention::In& in, const SpatialAttention::Out& out, const SpatialAttention::Out& grad_out,
              const SpatialAttention::In& grad_in, const Context& context) {
  constexpr int kSums = kTaps * kTaps + 1;  // for each source and map; the last is for the bias
  struct Worker {
    float *input, *grad_logits;
    double* sums;
  };
  Scratch scratch;
  const Grid grid = tiles(out.shared);
  const int groups = out.shared.channels(), depth = in.source[0].conv.weight.channels(), maps = groups * depth;
  double* products = scratch.take<double>(grid.count());
  const auto workers = scratch.per_thread(context.threads, [&] {
    return Worker{scratch.take<float>(kTileSize), scratch.take<float>(kTileSize),
                  scratch.zeros<double>(2 * maps * kSums)};
  });
  parallel_for(context.threads, grid.count(), [&](Index item, int) {
    const Patch patch = grid[item];
    const Plane shared(out.shared, patch.image), grad(grad_out.shared, patch.image);
    Vec sum{};
    for_each_vector(patch, [&](Index y, Index x, int) { sum += shared.read(y, x) * grad.read(y, x); });
    products[item] = sum_lanes(sum);
  });
  const float* mean_products = plane_means(scratch, grid, products);
  for (const auto& source : grad_in.source) fill_zero(context.threads, source.maps);
  for_each_patch_apart(context.threads, grid, [&](const Patch& patch, const Patch&, int thread) {
    const Worker& worker = workers[thread];
    const Index group = patch.image % groups;
    const Plane shared(out.shared, patch.image), grad_shared(grad_out.shared, patch.image);
    const float mean_product = mean_products[patch.image];
    float* grad_logits = worker.grad_logits + 2 * kHalo * (kPitch + 1);
    for (int s = 0; s < 2; ++s) {
      const bool used = bool(grad_out.gate[s]);
      const Plane gate(out.gate[s], patch.image), grad_gate = used ? Plane(grad_out.gate[s], patch.image) : gate;
      std::fill_n(worker.grad_logits, kTileSize, 0.f);
      Vec bias{};
      for_each_vector(patch, [&](Index y, Index x, int at) {
        const Vec value = gate.read(y, x),
                  through_softmax = shared.read(y, x) * (grad_shared.read(y, x) - mean_product);
        const Vec grad = ((used ? grad_gate.read(y, x) : Vec{}) + through_softmax) * value * (1.f - value);
        store(grad_logits + at, grad), bias += grad;
      });
      double* sums = worker.sums + (s * maps + group * depth) * kSums;
      sums[kSums - 1] += sum_lanes(bias);
      for (int c = 0; c < depth; ++c) {
        if (grad_in.source[s].conv.weight) {
          load_tile(Plane(in.source[s].maps, patch.image * depth + c), patch, worker.input);
          add_tap_gradients(worker.input, grad_logits, patch.height, patch.width, sums + c * kSums);
        }
        if (!grad_in.source[s].maps) continue;
        std::fill_n(worker.input, kTileSize, 0.f);
        add_filtered(worker.grad_logits, Taps(in.source[s].conv.weight, group, c, true), patch.height + 2 * kHalo,
                     patch.width + 2 * kHalo, worker.input);
        add_tile(Plane(grad_in.source[s].maps, patch.image * depth + c), patch, worker.input);
      }
    }
  });
  for (int i = 0; i < 2 * maps * kSums; ++i) {
    double total = 0;
    for (const Worker& worker : workers) total += worker.sums[i];
    const Conv& grad = grad_in.source[i / kSums / maps].conv;
    const int map = i / kSums % maps, tap = i % kSums;
    if (tap < kSums - 1 && grad.weight)
      *grad.weight.at(map / depth, map % depth, tap / kTaps, tap % kTaps) = float(total);
    if (tap == kSums - 1 && map % depth == 0 && grad.bias) *grad.bias.at(map / depth) = float(total);
  }
}

}  // namespace pyfuse::PYFUSE_ISA
