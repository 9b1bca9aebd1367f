// Both modalities' 7x7 gates and their softmax over positions, which needs a second pass to divide by the mean.
// Tile   32x32 pixels with a halo of 3. Two warps filter each map, and a thread takes a square of 4x4 pixels, which
//        share their loads. Forward a block has all four maps, in 25 KiB; backward one modality's two, in 34 KiB.
// Bytes  per pixel, for G groups and without the halo: forward 4 + 5 G values, backward 8 + 10 G.
// Flops  per pixel: forward 392, backward 784.
// Limit  instruction issue: about half of the instructions are the filters' multiply-adds.
#include "cuda/spatial_attention.h"

#include "cuda/patches.h"

namespace pyfuse::cuda {
namespace {

constexpr int kSources = 2, kMaps = 2;  // the modalities, and each one's mean and maximum over channels
constexpr int kTaps = SpatialAttention::kTaps, kHalo = kTaps / 2, kSide = kWarpSize;
constexpr int kSquare = 4, kSquaresAcross = kSide / kSquare, kThreadsPerMap = kSquaresAcross * kSquaresAcross;
constexpr int kWarpRows = kSide * kWarpSize / kThreadsPerMap;
static_assert(kSources * kMaps * kThreadsPerMap == kThreads);

// One map's filter. The bias counts with the first map of its group.
struct alignas(16) Filter {
  float tap[kTaps * kTaps], bias;
};

// A patch with its halo, which is a column wider than it need be on both sides, to keep each square aligned.
struct alignas(16) Tile {
  static constexpr int kPitch = kSide + 2 * kSquare, kRows = kSide + 2 * kHalo;
  static constexpr int kRounds = ceil_div(kRows * kPitch, kThreads);  // of one value for each thread

  float value[kRounds * kThreads];

  PYFUSE_DEVICE const float* at(int y, int x) const { return value + (y + kHalo) * kPitch + x + kSquare; }
};

// A patch's results, on their way from threads that own squares to threads that store whole rows.
struct alignas(16) Results {
  float value[kSide][kSide + kSquare];  // the extra columns spread a column over the banks
};

// This thread's share of filling tiles.
class Stager {
 public:
  template <class T>
  struct Fetched {
    std::conditional_t<T::kBytes == 4, float, uint32_t> value[Tile::kRounds];  // a register each

    PYFUSE_DEVICE float operator[](int round) const { return to_float<T>(value[round]); }
  };

  PYFUSE_DEVICE Stager(const Grid& grid, const Rect& patch) {
    const int left = patch.left - kSquare;
    int y = patch.top - kHalo + thread_number() / Tile::kPitch, x = left + thread_number() % Tile::kPitch;
    PYFUSE_UNROLL
    for (int round = 0; round < Tile::kRounds; ++round) {
      pixel_[round] = min(max(y, 0), grid.height - 1) * grid.width + min(max(x, 0), grid.width - 1);
      inside_[round] = grid.holds(y, x);
      y += kThreads / Tile::kPitch, x += kThreads % Tile::kPitch;
      if (x >= left + Tile::kPitch) ++y, x -= Tile::kPitch;
    }
  }

  // With replicate padding.
  template <class T>
  PYFUSE_DEVICE Fetched<T> fetch(const Array& planes, Index number) const {
    const Element<T>* from = plane<T>(planes, number);
    Fetched<T> fetched;
    PYFUSE_UNROLL
    for (int round = 0; round < Tile::kRounds; ++round) fetched.value[round] = from[pixel_[round]];
    return fetched;
  }

  PYFUSE_DEVICE bool is_inside(int round) const { return inside_[round]; }

  template <class Value>
  PYFUSE_DEVICE static void fill(Tile& tile, Value value) {
    PYFUSE_UNROLL
    for (int round = 0; round < Tile::kRounds; ++round) tile.value[round * kThreads + thread_number()] = value(round);
  }

 private:
  unsigned pixel_[Tile::kRounds];
  bool inside_[Tile::kRounds];
};

// The pixels of a patch that this thread stores: `Rows` of its lane's column, from row `top`.
template <int Rows>
class Column {
 public:
  PYFUSE_DEVICE Column(const Grid& grid, const Rect& patch, int top)
      : first_pixel_((patch.top + top) * grid.width + patch.left + lane_number()),
        width_(grid.width),
        rows_inside_(patch.left + lane_number() < grid.width ? grid.height - patch.top - top : 0) {}

  PYFUSE_DEVICE bool is_inside(int row) const { return row < rows_inside_; }

  template <class T>
  PYFUSE_DEVICE void store(const Array& planes, Index number, const float (&values)[Rows]) const {
    Element<T>* first = kept_in_registers(plane<T>(planes, number) + first_pixel_);
    PYFUSE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      if (is_inside(row)) first[Index{row} * width_] = to_element<T>(values[row]);
    }
  }

 private:
  int first_pixel_, width_, rows_inside_;
};

// The 4x4 pixels of a patch that this thread filters.
struct Square {
  float value[kSquare][kSquare];

  PYFUSE_DEVICE static int top() { return thread_number() % kThreadsPerMap / kSquaresAcross * kSquare; }
  PYFUSE_DEVICE static int left() { return thread_number() % kSquaresAcross * kSquare; }

  PYFUSE_DEVICE explicit Square(float everywhere) {
    PYFUSE_UNROLL
    for (int i = 0; i < kSquare * kSquare; ++i) value[i / kSquare][i % kSquare] = everywhere;
  }

  PYFUSE_DEVICE explicit Square(const Tile& tile) {
    PYFUSE_UNROLL
    for (int y = 0; y < kSquare; ++y) load_row(value[y], tile.at(top() + y, left()));
  }

  PYFUSE_DEVICE void store(Results& results) const {
    PYFUSE_UNROLL
    for (int y = 0; y < kSquare; ++y) {
      *reinterpret_cast<float4*>(&results.value[top() + y][left()]) = {value[y][0], value[y][1], value[y][2],
                                                                       value[y][3]};
    }
  }

  // Calls `body(own, tap, seen)` for each of the square's values and each tap, with what that tap sees of `tile`.
  template <class Body>
  PYFUSE_DEVICE void for_each_tap(const Tile& tile, Body body) {
    PYFUSE_UNROLL
    for (int r = 0; r < kSquare + 2 * kHalo; ++r) {
      float row[3 * kSquare];
      load_row(row, tile.at(top() + r - kHalo, left() - kSquare));
      PYFUSE_UNROLL
      for (int j = 0; j < kTaps; ++j) {
        PYFUSE_UNROLL
        for (int own = 0; own < kSquare * kSquare; ++own) {
          const int y = own / kSquare, x = own % kSquare, i = r - y;
          if (i >= 0 && i < kTaps) body(value[y][x], i * kTaps + j, row[kSquare + x + j - kHalo]);
        }
      }
    }
  }

 private:
  template <int N>
  PYFUSE_DEVICE static void load_row(float (&row)[N], const float* from) {
    PYFUSE_UNROLL
    for (int x = 0; x < N; x += 4) {
      const float4 four = *reinterpret_cast<const float4*>(from + x);
      row[x] = four.x, row[x + 1] = four.y, row[x + 2] = four.z, row[x + 3] = four.w;
    }
  }
};

// This thread's entry of a map's Filter.
PYFUSE_DEVICE float fetch_filter(const Conv& conv, int map) {
  const int tap = thread_number() % kThreadsPerMap;
  const bool grouped = conv.weight.batch() > 1;
  if (tap < kTaps * kTaps)
    return read(conv.weight, conv.weight.offset(grouped ? map : 0, grouped ? 0 : map, tap / kTaps, tap % kTaps));
  return grouped || map == 0 ? read(conv.bias, conv.bias.offset(map)) : 0.f;
}

PYFUSE_DEVICE void stage_filter(Filter& filter, float entry) {
  const int tap = thread_number() % kThreadsPerMap;
  if (tap <= kTaps * kTaps) reinterpret_cast<float*>(&filter)[tap] = entry;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    gates(const __grid_constant__ SpatialAttention::In in, const __grid_constant__ SpatialAttention::Out out,
          const Grid grid, PerGroup* parts) {
  __shared__ Filter filters[kSources * kMaps];
  __shared__ union {
    Tile maps[kSources * kMaps];
    Results logits[kSources * kMaps];
  } shared;
  __shared__ PerGroup spare[kWarps];
  const Patch patch = grid[blockIdx.x];
  const int own_map = thread_number() / kThreadsPerMap;

  const Stager stager(grid, patch.rect);
  Stager::Fetched<T> maps[kSources * kMaps];
  PYFUSE_UNROLL
  for (int i = 0; i < kSources * kMaps; ++i)
    maps[i] = stager.fetch<T>(in.source[i / kMaps].maps, patch.image * kMaps + i % kMaps);
  stage_filter(filters[own_map], fetch_filter(in.source[own_map / kMaps].conv, own_map % kMaps));
  PYFUSE_UNROLL
  for (int i = 0; i < kSources * kMaps; ++i) stager.fill(shared.maps[i], [&](int round) { return maps[i][round]; });
  __syncthreads();

  const Filter& filter = filters[own_map];
  Square logits(filter.bias);
  logits.for_each_tap(shared.maps[own_map],
                      [&](float& logit, int tap, float seen) { logit = fmaf(filter.tap[tap], seen, logit); });
  __syncthreads();
  logits.store(shared.logits[own_map]);
  __syncthreads();

  constexpr int kRowsPerWarp = kSide / kWarps;
  const int top = warp_number() * kRowsPerWarp, x = lane_number(), groups = out.shared.channels();
  const Column<kRowsPerWarp> column(grid, patch.rect, top);
  const auto finish_group = [&](int group, auto logit) {
    float gate[kSources][kRowsPerWarp], numerator[kRowsPerWarp], sum = 0;
    PYFUSE_UNROLL
    for (int y = 0; y < kRowsPerWarp; ++y) {
      gate[0][y] = fast_sigmoid(logit(0, top + y)), gate[1][y] = fast_sigmoid(logit(1, top + y));
      numerator[y] = fast_exp(gate[0][y] + gate[1][y]);
      if (column.is_inside(y)) sum += numerator[y];
    }
    const Index number = patch.image * groups + group;
    column.store<T>(out.shared, number, numerator);
    if (out.gate[0]) column.store<T>(out.gate[0], number, gate[0]), column.store<T>(out.gate[1], number, gate[1]);
    return sum;
  };
  const auto of_map = [&](int source, int map, int y) { return shared.logits[source * kMaps + map].value[y][x]; };
  PerGroup sums{};
  if (groups == 1) {
    sums.first = finish_group(0, [&](int source, int y) { return of_map(source, 0, y) + of_map(source, 1, y); });
  } else {
    sums.first = finish_group(0, [&](int source, int y) { return of_map(source, 0, y); });
    sums.second = finish_group(1, [&](int source, int y) { return of_map(source, 1, y); });
  }
  sums = sum_over_block(sums, spare);
  if (thread_number() == 0) parts[blockIdx.x] = sums;
}

// Divides the softmax's numerators by their mean, in place. blockIdx.y is the group.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    normalise(const __grid_constant__ Array softmax, const Strips strips, const PositionSums sums) {
  const float scale = sums.one_over_mean(strips.image())[int(blockIdx.y)];
  Element<T>* values = plane<T>(softmax, strips.image() * softmax.channels() + blockIdx.y);
  strips.for_each_position([&](int pixel) { return to_float<T>(values[pixel]); },
                           [&](int pixel, float numerator) { values[pixel] = to_element<T>(numerator * scale); });
}

// Sums the softmax times its gradient, whose mean is what the denominator sends back.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    sum_products(const __grid_constant__ Array softmax, const __grid_constant__ Array grad, const Strips strips,
                 PerGroup* parts) {
  __shared__ PerGroup spare[kWarps];
  const auto of_group = [&](int group) {
    const Index number = strips.image() * softmax.channels() + group;
    const Element<T>*values = plane<T>(softmax, number), *grads = plane<T>(grad, number);
    float sum = 0;
    strips.for_each_position([&](int pixel) { return to_float<T>(values[pixel]) * to_float<T>(grads[pixel]); },
                             [&](int, float product) { sum += product; });
    return sum;
  };
  const PerGroup sums = sum_over_block(PerGroup{of_group(0), softmax.channels() > 1 ? of_group(1) : 0.f}, spare);
  if (thread_number() == 0) parts[blockIdx.x] = sums;
}

// Replicate padding repeats a border pixel, which so also gets the gradients of the padding beside it. A tap that
// lies i steps from the filter's outer edge sees that padding from the first kHalo - i pixels inward.
// `grad` points at the border pixel, and the template's arguments are the step inward.
template <int Down, int Across>
PYFUSE_DEVICE float from_side_padding(const float* grad, const Filter& filter) {
  float sum = 0;
  PYFUSE_UNROLL
  for (int along = -kHalo; along <= kHalo; ++along) {
    float grads = -0.f;
    PYFUSE_UNROLL
    for (int inward = 0; inward < kHalo; ++inward) {
      const int y = Down ? inward * Down : along, x = Across ? inward * Across : along;
      grads += grad[y * Tile::kPitch + x];
      sum = fmaf(filter.tap[(kHalo - y - Down) * kTaps + kHalo - x - Across], grads, sum);
    }
  }
  return sum;
}

// The same for the padding that lies diagonally beyond a corner pixel.
template <int Down, int Across>
PYFUSE_DEVICE float from_corner_padding(const float* grad, const Filter& filter) {
  float sum = 0, grads[kHalo] = {};
  PYFUSE_UNROLL
  for (int i = 0; i < kHalo; ++i) {
    float in_row = -0.f;
    PYFUSE_UNROLL
    for (int j = 0; j < kHalo; ++j) {
      grads[j] += in_row += grad[i * Down * Tile::kPitch + j * Across];
      sum = fmaf(filter.tap[(kHalo - (i + 1) * Down) * kTaps + kHalo - (j + 1) * Across], grads[j], sum);
    }
  }
  return sum;
}

// Adds the padding's gradients to this warp's rows of `results`, which start at `top`.
PYFUSE_DEVICE void fold_padding(const Tile& grad, const Filter& filter, const Grid& grid, const Rect& patch, int top,
                                Results& results) {
  const int lane = lane_number();
  const auto column_of = [&](int across) { return (across > 0 ? 0 : grid.width - 1) - patch.left; };
  const auto fold_column = [&](auto across) {
    const int y = top + lane, x = column_of(across);
    if (unsigned(x) >= kSide) return;
    if (lane < kWarpRows) results.value[y][x] += from_side_padding<0, across>(grad.at(y, x), filter);
    __syncwarp();
  };
  const auto fold_row = [&](auto down) {
    const int y = (down > 0 ? 0 : grid.height - 1) - patch.top;
    if (unsigned(y - top) >= kWarpRows) return;
    float sum = from_side_padding<down, 0>(grad.at(y, lane), filter);
    if (lane == column_of(1)) sum += from_corner_padding<down, 1>(grad.at(y, lane), filter);
    if (lane == column_of(-1)) sum += from_corner_padding<down, -1>(grad.at(y, lane), filter);
    results.value[y][lane] += sum;
  };
  constexpr std::integral_constant<int, 1> kFromStart;
  constexpr std::integral_constant<int, -1> kFromEnd;
  fold_column(kFromStart), fold_column(kFromEnd), fold_row(kFromStart), fold_row(kFromEnd);
}

// Two warps write one map's gradient, which is plane `number` of `grad_maps`.
template <class T>
PYFUSE_DEVICE void write_map_gradient(const Tile& grad, const Filter& filter, const Grid& grid, const Rect& patch,
                                      Results& results, const Array& grad_maps, Index number) {
  Square sums(0.f);
  sums.for_each_tap(
      grad, [&](float& sum, int tap, float seen) { sum = fmaf(filter.tap[kTaps * kTaps - 1 - tap], seen, sum); });
  sums.store(results);
  __syncwarp();
  const int top = Square::top() / kWarpRows * kWarpRows;
  fold_padding(grad, filter, grid, patch, top, results);
  float values[kWarpRows];
  PYFUSE_UNROLL
  for (int y = 0; y < kWarpRows; ++y) values[y] = results.value[top + y][lane_number()];
  Column<kWarpRows>(grid, patch, top).store<T>(grad_maps, number, values);
}

constexpr int kFilterSums = round_up(kTaps * kTaps + 1, kChunk);  // the taps and the bias, in whole sectors
constexpr int kPartFloats = kSources * kMaps * kFilterSums;

// A warp sums the gradient of one map's filter over its rows.
PYFUSE_DEVICE void write_filter_part(const Tile& grad, const Tile& map, float* part) {
  float sums[kTaps * kTaps + 1] = {};
  Square(grad).for_each_tap(map, [&](float own, int tap, float seen) {
    sums[tap] = fmaf(own, seen, sums[tap]);
    if (tap == 0) sums[kTaps * kTaps] += own;
  });
  sum_each_over_lanes(sums, [&](int i, float total) {
    if (i < kFilterSums) part[i] = total;
  });
}

// Its planes are contiguous, and have one type.
struct GradientJob {
  SpatialAttention::In in;
  SpatialAttention::Out out, grad;
  Array grad_maps[kSources];
  PositionSums products;
  float* parts;  // [patch][half of it][source][map][kFilterSums], or null if no filter's gradient is wanted
};

// blockIdx.y is the source. Half of the warps work on its maps' gradients, and half on its filters'.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    gates_gradient(const __grid_constant__ GradientJob job, const Grid grid) {
  __shared__ Filter filters[kMaps];
  __shared__ Tile maps[kMaps], grad_logits[kMaps];
  __shared__ Results results[kMaps];
  const Patch patch = grid[blockIdx.x];
  const int source = int(blockIdx.y), groups = job.out.shared.channels();
  const int own_map = thread_number() / kThreadsPerMap % kMaps;
  const bool for_maps = thread_number() < kMaps * kThreadsPerMap;

  const Stager stager(grid, patch.rect);
  Stager::Fetched<T> inputs[kMaps];
  PYFUSE_UNROLL
  for (int i = 0; i < kMaps; ++i) inputs[i] = stager.fetch<T>(job.in.source[source].maps, patch.image * kMaps + i);
  if (for_maps) stage_filter(filters[own_map], fetch_filter(job.in.source[source].conv, own_map));
  const PerGroup mean_product = job.products.mean(patch.image);
  PYFUSE_UNROLL
  for (int i = 0; i < kMaps; ++i) stager.fill(maps[i], [&](int round) { return inputs[i][round]; });
  PYFUSE_UNROLL
  for (int group = 0; group < kMaps; ++group) {
    if (group == groups) break;
    const auto fetch = [&](const Array& planes) { return stager.fetch<T>(planes, patch.image * groups + group); };
    const auto gate = fetch(job.out.gate[source]), softmax = fetch(job.out.shared),
               grad_softmax = fetch(job.grad.shared);
    const auto grad_gate = job.grad.gate[source] ? fetch(job.grad.gate[source]) : Stager::Fetched<T>{};
    stager.fill(grad_logits[group], [&](int round) {
      const float grad = fmaf(softmax[round], grad_softmax[round] - mean_product[group], grad_gate[round]);
      const float derivative = fmaf(-gate[round], gate[round], gate[round]);
      return stager.is_inside(round) ? grad * derivative : 0.f;
    });
  }
  __syncthreads();

  const Tile& grad = grad_logits[groups > 1 ? own_map : 0];
  if (for_maps && job.grad_maps[source]) {
    write_map_gradient<T>(grad, filters[own_map], grid, patch.rect, results[own_map], job.grad_maps[source],
                          patch.image * kMaps + own_map);
  } else if (!for_maps && job.parts) {
    const Index part = Index{blockIdx.x} * (kSide / kWarpRows) + Square::top() / kWarpRows;
    write_filter_part(grad, maps[own_map], job.parts + part * kPartFloats + (source * kMaps + own_map) * kFilterSums);
  }
}

struct FilterSink {
  Conv grad[kSources];
  int groups;

  PYFUSE_DEVICE void operator()(Index, int element, float total) const {
    const Conv& conv = grad[element / (kMaps * kFilterSums)];
    const int map = element / kFilterSums % kMaps, tap = element % kFilterSums;
    if (tap < kTaps * kTaps && conv.weight) write(conv.weight, map * kTaps * kTaps + tap, total);
    if (tap == kTaps * kTaps && conv.bias && map < groups) write(conv.bias, map, total);
  }
};

Grid patches_of(const Array& planes) {
  return {planes.batch(), int(planes.height()), int(planes.width()), kSide, kSide};
}

SpatialAttention::In with_dense_maps(SpatialAttention::In in, const Dense& dense) {
  if (in.source[0].maps.channels() != kMaps) throw std::runtime_error("CUDA: the 7x7 gates take two maps");
  for (auto& source : in.source) source.maps = dense.planes(source.maps);
  return in;
}

SpatialAttention::Out dense_planes(const SpatialAttention::Out& out, const Dense& dense) {
  return {{dense.planes(out.gate[0]), dense.planes(out.gate[1])}, dense.planes(out.shared)};
}

}  // namespace

PositionSums write_numerators(const SpatialAttention::In& in, const SpatialAttention::Out& out,
                              const Context& context) {
  const Grid grid = patches_of(out.shared);
  auto* parts = context.workspace<PerGroup>(grid.count());
  with_type(out.shared.type, [&](auto type) {
    launch(gates<decltype(type)>, {grid.count()}, 0, context, with_dense_maps(in, Dense(out.shared.type, context)), out,
           grid, parts);
  });
  return {parts, grid.per_image(), 1 / float(out.shared.pixels())};
}

void forward(const SpatialAttention::In& in, const SpatialAttention::Out& out, const Context& context) {
  const PositionSums sums = write_numerators(in, out, context);
  const Strips strips(out.shared, context.card);
  with_type(out.shared.type, [&](auto type) {
    launch(normalise<decltype(type)>, {strips.blocks(out.shared.batch()).x, out.shared.channels()}, 0, context,
           out.shared, strips, sums);
  });
}

void backward(const SpatialAttention::In& in, const SpatialAttention::Out& out, const SpatialAttention::Out& grad_out,
              const SpatialAttention::In& grad_in, const Context& context) {
  Dense dense(out.shared.type, context);
  const Grid grid = patches_of(out.shared);
  const Strips strips(out.shared, context.card);
  const FilterSink sink{{grad_in.source[0].conv, grad_in.source[1].conv}, out.shared.channels()};
  const bool for_filters = sink.grad[0].weight || sink.grad[0].bias || sink.grad[1].weight || sink.grad[1].bias;
  const Index parts = grid.count() * (kSide / kWarpRows);
  auto* products = context.workspace<PerGroup>(strips.blocks(grid.images).x);
  const GradientJob job{with_dense_maps(in, dense),
                        dense_planes(out, dense),
                        dense_planes(grad_out, dense),
                        {dense.output_planes(grad_in.source[0].maps), dense.output_planes(grad_in.source[1].maps)},
                        {products, strips.blocks_per_image, 1 / float(strips.pixels)},
                        for_filters ? context.workspace(parts * kPartFloats) : nullptr};
  with_type(out.shared.type, [&](auto type) {
    using T = decltype(type);
    launch(sum_products<T>, strips.blocks(grid.images), 0, context, job.out.shared, job.grad.shared, strips, products);
    launch(gates_gradient<T>, {grid.count(), kSources}, 0, context, job, grid);
  });
  dense.finish();
  if (for_filters) add_parts(job.parts, 1, parts, kPartFloats, sink, context);
}

}  // namespace pyfuse::cuda
