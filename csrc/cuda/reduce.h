// Sums in a fixed order, without float atomics, so that runs repeat bit for bit.
// Each block writes its part of a sum to workspace, and a second, small launch adds the parts.
// A `Value` is a float, a double, or a struct with `operator+` and `from_lane` whose `Value{}` adds nothing.
#pragma once

#include "cuda/elements.h"

namespace pyfuse::cuda {

PYFUSE_DEVICE float from_lane(float value, int mask) { return __shfl_xor_sync(kAllLanes, value, mask); }
PYFUSE_DEVICE double from_lane(double value, int mask) { return __shfl_xor_sync(kAllLanes, value, mask); }

// Over the lanes whose numbers differ only in the bits from `first` up to, but not including, `last`.
template <class Value>
PYFUSE_DEVICE Value sum_over_lanes(Value value, int first = 1, int last = kWarpSize) {
  for (int mask = first; mask < last; mask *= 2) value = value + from_lane(value, mask);
  return value;
}

// Sums each of a thread's values over its warp, in about N shuffles where one sum at a time takes 5 N: at each step a
// lane keeps half of its sums, and hands the others to its partner. Lane i calls `sink(k, total)` for k = i, i + 32,
// and so on; a total past the last value is zero.
template <int Mask = 1, int N, class Sink>
PYFUSE_DEVICE void sum_each_over_lanes(const float (&values)[N], Sink sink) {
  if constexpr (Mask == kWarpSize) {
    PYFUSE_UNROLL
    for (int i = 0; i < N; ++i) sink(i * kWarpSize + lane_number(), values[i]);
  } else {
    float kept[ceil_div(N, 2)];
    const bool odd = lane_number() & Mask;
    PYFUSE_UNROLL
    for (int i = 0; i < N; i += 2) {
      const float first = values[i], second = i + 1 < N ? values[minimum(i + 1, N - 1)] : 0.f;
      kept[i / 2] = (odd ? second : first) + from_lane(odd ? first : second, Mask);
    }
    sum_each_over_lanes<2 * Mask>(kept, sink);
  }
}

constexpr int kBlockSumBytes = kWarps * sizeof(float);

// Every thread gets the total. `spare` holds kWarps values that no thread is still using.
template <class Value>
PYFUSE_DEVICE Value sum_over_block(Value value, Value* spare) {
  value = sum_over_lanes(value);
  if (lane_number() == 0) spare[warp_number()] = value;
  __syncthreads();
  Value total = spare[0];
  for (int warp = 1; warp < kWarps; ++warp) total = total + spare[warp];
  __syncthreads();
  return total;
}

// The sum of this lane's column, in a table whose rows are kWarpSize values long.
template <int Rows, class Value>
PYFUSE_DEVICE Value sum_of_column(const Value* table) {
  Value total = table[lane_number()];
  PYFUSE_UNROLL
  for (int row = 1; row < Rows; ++row) total = total + table[row * kWarpSize + lane_number()];
  return total;
}

// The sum of `values[i * stride]` for i = first, first + step, ... below `count`, with several loads in flight.
template <class Value>
PYFUSE_DEVICE Value strided_sum(const Value* values, int stride, int first, int step, int count) {
  constexpr int kInFlight = 5;
  Value total{};
  const int hop = step * stride;
  values += Index{first} * stride;
  PYFUSE_KEEP_LOOP
  for (int left = count - first; left > 0; left -= kInFlight * step) {
    Value loaded[kInFlight] = {};
    PYFUSE_UNROLL
    for (int i = 0; i < kInFlight; ++i, values += hop) {
      if (i * step < left) loaded[i] = *values;
    }
    PYFUSE_UNROLL
    for (int i = 0; i < kInFlight; ++i) total = total + loaded[i];
  }
  return total;
}

// Writes totals into a dense array, one row for each group.
struct DenseSink {
  Array array;
  int count;
  float scale;

  PYFUSE_DEVICE void operator()(Index group, int element, float total) const {
    write(array, group * count + element, total * scale);
  }
};

// Four neighbouring sums, which move as one.
struct alignas(16) FourSums {
  float a, b, c, d;

  PYFUSE_DEVICE FourSums operator+(const FourSums& other) const {
    return {a + other.a, b + other.b, c + other.c, d + other.d};
  }
};

struct PartsShape {
  int parts, count;
  int log_width;  // a block adds up 2^log_width neighbouring elements, at most one for each lane
  unsigned blocks_per_group;
  bool in_fours;
};

template <class Value, class Sink>
__global__ void __launch_bounds__(kThreads, 4)
    add_parts_kernel(const Value* values, const PartsShape shape, const __grid_constant__ Sink sink) {
  Value* table = reinterpret_cast<Value*>(shared_memory());
  const int thread = thread_number(), width = 1 << shape.log_width;
  const unsigned group = blockIdx.x / shape.blocks_per_group;
  const int first = int(blockIdx.x % shape.blocks_per_group) * width, element = first + (thread & (width - 1));
  values += Index{group} * shape.parts * shape.count;
  Value total;
  if (std::is_same_v<Value, float> && shape.in_fours) {
    const int column = first / 4 + (thread & (width / 4 - 1)), columns = shape.count / 4;
    reinterpret_cast<FourSums*>(table)[thread] =
        strided_sum(reinterpret_cast<const FourSums*>(values) + column, columns, 4 * thread >> shape.log_width,
                    4 * kThreads >> shape.log_width, column < columns ? shape.parts : 0);
    __syncthreads();
    if (warp_number() > 0) return;
    total = sum_of_column<4 * kWarps>(table);
  } else {
    table[thread] = strided_sum(values + element, shape.count, thread >> shape.log_width, kThreads >> shape.log_width,
                                element < shape.count ? shape.parts : 0);
    __syncthreads();
    if (warp_number() > 0) return;
    total = sum_of_column<kWarps>(table);
  }
  total = sum_over_lanes(total, width);
  if (thread < width && element < shape.count) sink(group, element, total);
}

// `values` is [group][part][element]. Calls `sink(group, element, total)` for each sum over the parts.
// Floats are read 16 bytes at a time where `count` is a multiple of 4.
template <class Value, class Sink>
void add_parts(const Value* values, Index groups, Index parts, int count, const Sink& sink, const Context& context) {
  constexpr int kLongSum = 40;  // values for each thread
  PartsShape shape{int(parts), count, 0, 0, false};
  while (1 << shape.log_width < std::min(count, kWarpSize)) ++shape.log_width;
  // Many parts of few elements are spread over more blocks, down to rows of one sector of floats.
  while (shape.log_width > 3 && parts << shape.log_width > kLongSum * kThreads &&
         groups * count >> shape.log_width < context.card.multiprocessors)
    --shape.log_width;
  shape.blocks_per_group = ceil_div(count, 1 << shape.log_width);
  shape.in_fours = std::is_same_v<Value, float> && count >= kWarpSize && count % 4 == 0 && uintptr_t(values) % 16 == 0;
  launch(add_parts_kernel<Value, Sink>, {groups * shape.blocks_per_group},
         kThreads * int(shape.in_fours ? sizeof(FourSums) : sizeof(Value)), context, values, shape, sink);
}

}  // namespace pyfuse::cuda
