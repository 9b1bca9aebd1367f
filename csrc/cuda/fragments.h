// A warp's product of two 16x16 matrices on tensor cores, with operands in the fragment layouts of PTX's mma.m16n8.
//
// In a convolution the rows are 16 pixels and the columns 16 channels. Lane 4 g + t holds the sums of rows g and g + 8.
#pragma once

#include "cuda/elements.h"

namespace pyfuse::cuda {

constexpr int kGroup = 16;  // pixels or channels on one side of a product
constexpr int kOwned = 4;   // columns of which a lane holds the sums
constexpr uint32_t kTf32Bits = 0xffffe000;

// Before sm_80 only float32 is compiled, and its products are FMAs.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define PYFUSE_TENSOR_CORES 1
#else
#define PYFUSE_TENSOR_CORES 0
#endif

template <class Math>
constexpr bool kCompiled = PYFUSE_TENSOR_CORES || std::is_same_v<Math, Fp32>;

// An instruction sums over 32 bytes of its operands, so float32 takes two steps.
template <class Math>
struct Fragment {
  static constexpr int kSteps = Math::kBytes / 2;
  uint32_t word[kSteps][4];
};

struct Sums {
  float value[2][kOwned];  // [row / 8]; value i is column 8 (i / 2) + 2 t + i % 2

  static PYFUSE_DEVICE int row() { return lane_number() / 4; }
  // Weights are staged in an order that makes a lane's columns the neighbouring channels from this one on.
  static PYFUSE_DEVICE int first_channel() { return lane_number() % 4 * kOwned; }
};

// Calls `body(m, group, half, i)` for each of a lane's values in M by G sums.
template <int M, int G, class Body>
PYFUSE_DEVICE void for_each_value(Body body) {
  PYFUSE_UNROLL
  for (int k = 0; k < G * M * 2 * kOwned; ++k)
    body(k / (2 * kOwned) % M, k / (2 * kOwned * M), k / kOwned % 2, k % kOwned);
}

// A value for each channel in shared memory, such as a bias. Each is there twice, so that it loads as the four
// neighbouring registers that a product starts from.
struct ChannelValues {
  int start;

  PYFUSE_SHARED static constexpr int bytes(int channels) { return 2 * channels * sizeof(float); }

  PYFUSE_DEVICE float* floats() const { return reinterpret_cast<float*>(shared_memory() + start); }
  static PYFUSE_DEVICE int place_of(int c) {
    return c / kGroup * 2 * kGroup + c % 4 / 2 * kGroup + c % kGroup / 4 * 4 + c % 2;
  }

  PYFUSE_DEVICE void set(int c, float value) const { floats()[place_of(c)] = floats()[place_of(c) + 2] = value; }
  PYFUSE_DEVICE float operator[](int c) const { return floats()[place_of(c)]; }

  PYFUSE_DEVICE Sums as_sums(int group) const {
    const float4* own = reinterpret_cast<const float4*>(floats() + group * 2 * kGroup) + lane_number() % 4;
    const float4 a = own[0], b = own[4];
    return {{{a.x, a.y, b.x, b.y}, {a.z, a.w, b.z, b.w}}};
  }
};

// A lane's share of a pixel's sums, as it is stored in a map.
template <class Math>
using Owned = Packet<kOwned * Math::kBytes / 4>;

// Rounds to nearest once the tensor cores have dropped the last 13 bits. Adding to the bits instead would lose a NaN.
PYFUSE_DEVICE float nudged_for_tf32(float value) {
  return fmaf(as_float(as_bits(value) & 0xff800000), 0x1p-11f, value);
}

// Values as a product reads them from a tile.
template <class Math, int N>
PYFUSE_DEVICE Packet<N * Math::kBytes / 4> as_operands(const float (&values)[N]) {
  float nudged[N];
  PYFUSE_UNROLL
  for (int i = 0; i < N; ++i) nudged[i] = std::is_same_v<Math, Tf32> ? nudged_for_tf32(values[i]) : values[i];
  return to_packet<Math>(nudged);
}

template <class Math>
PYFUSE_DEVICE void store_operand(char* to, float value) {
  store_element<Math>(to, std::is_same_v<Math, Tf32> ? nudged_for_tf32(value) : value);
}

// The values that a product would read there.
template <class Math>
PYFUSE_DEVICE void load_operands(const char* from, float (&values)[kOwned]) {
  Owned<Math> own = *reinterpret_cast<const Owned<Math>*>(from);
  PYFUSE_UNROLL
  for (uint32_t& word : own.word) word &= std::is_same_v<Math, Tf32> ? kTf32Bits : ~0u;
  from_packet<Math>(own, values);
}

// Four 8x8 matrices of 16-bit values. Lane i gives row i % 8 of matrix i / 8: 16 aligned bytes of shared memory.
// A constant `offset` becomes part of the instruction.
template <bool Transposed = false>
PYFUSE_DEVICE void load_matrices(uint32_t (&to)[4], const char* row, int offset = 0) {
  const uint32_t address = uint32_t(__cvta_generic_to_shared(row)) + offset;
#if PYFUSE_TENSOR_CORES
#define PYFUSE_LDMATRIX(form)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8." form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                     \
               : "r"(address)                                                           \
               : "memory")
  if constexpr (Transposed) {
    PYFUSE_LDMATRIX("x4.trans");
  } else {
    PYFUSE_LDMATRIX("x4");
  }
#undef PYFUSE_LDMATRIX
#else
  PYFUSE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t start = __shfl_sync(kAllLanes, address, 8 * i + lane_number() / 4);
    to[i] = static_cast<const uint32_t*>(__cvta_shared_to_generic(start))[lane_number() % 4];
  }
#endif
}

// Adds one step of a * b to the columns from 8 j to 8 j + 7.
#define PYFUSE_MMA(Math, instruction)                                                                           \
  PYFUSE_DEVICE void mma(Math, Sums& sums, int j, const uint32_t (&a)[4], const uint32_t (&b)[4]) {             \
    float *upper = sums.value[0] + 2 * j, *lower = sums.value[1] + 2 * j;                                       \
    asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"             \
                 : "=f"(upper[0]), "=f"(upper[1]), "=f"(lower[0]), "=f"(lower[1])                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * j]), "r"(b[2 * j + 1]), "f"(upper[0]), \
                   "f"(upper[1]), "f"(lower[0]), "f"(lower[1]));                                                \
  }
PYFUSE_MMA(Fp16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
PYFUSE_MMA(Bf16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
PYFUSE_MMA(Tf32, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")
#undef PYFUSE_MMA

#if PYFUSE_TENSOR_CORES
// 3xTF32 (Ootomo and Yokota 2022): each value is the sum of two TF32 ones, which keeps 22 of its 24 bits.
PYFUSE_DEVICE void mma(Fp32, Sums& sums, int j, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
  uint32_t high[2][4], low[2][4];
  PYFUSE_UNROLL
  for (int k = 0; k < 8; ++k) {
    const uint32_t bits = k < 4 ? a[k % 4] : b[k % 4];
    high[k / 4][k % 4] = (bits + 0x1000) & kTf32Bits;  // a NaN lives on in the low part
    low[k / 4][k % 4] = as_bits(as_float(bits) - as_float(high[k / 4][k % 4]));
  }
  Sums step{};  // added apart, since tensor cores round their sums towards zero
  mma(Tf32{}, step, j, low[0], high[1]), mma(Tf32{}, step, j, high[0], low[1]), mma(Tf32{}, step, j, high[0], high[1]);
  PYFUSE_UNROLL
  for (int k = 0; k < 4; ++k) sums.value[k / 2][2 * j + k % 2] += step.value[k / 2][2 * j + k % 2];
}
#else
PYFUSE_DEVICE void mma(Fp32, Sums& sums, int j, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
  const auto from = [](uint32_t word, int lane) { return as_float(__shfl_sync(kAllLanes, word, lane)); };
  PYFUSE_KEEP_LOOP
  for (int k = 0; k < 8; ++k) {
    const int left = lane_number() / 4 * 4 + k % 4, right = lane_number() % 4 * 8 + k % 4;
    const float rows[2] = {from(k < 4 ? a[0] : a[2], left), from(k < 4 ? a[1] : a[3], left)};
    const uint32_t column = k < 4 ? b[2 * j] : b[2 * j + 1];
    const float columns[2] = {from(column, right), from(column, right + 4)};
    PYFUSE_UNROLL
    for (int i = 0; i < 4; ++i) sums.value[i / 2][2 * j + i % 2] += rows[i / 2] * columns[i % 2];
  }
}
#endif

// sums += a * b, in the first `Columns` columns.
template <int Columns, class Math>
PYFUSE_DEVICE void multiply_in_line(Sums& sums, const Fragment<Math>& a, const Fragment<Math>& b) {
  PYFUSE_UNROLL
  for (int step = 0; step < Fragment<Math>::kSteps; ++step) {
    PYFUSE_UNROLL
    for (int j = 0; j < Columns / 8; ++j) mma(Math{}, sums, j, a.word[step], b.word[step]);
  }
}

// A float32 product is so long that inlining hundreds would overflow the registers and the instruction cache.
inline __device__ __noinline__ Sums multiplied(Sums sums, Fragment<Fp32> a, Fragment<Fp32> b) {
  multiply_in_line<kGroup>(sums, a, b);
  return sums;
}

template <int Columns = kGroup, class Math>
PYFUSE_DEVICE void multiply(Sums& sums, const Fragment<Math>& a, const Fragment<Math>& b) {
  if constexpr (std::is_same_v<Math, Fp32>) {
    sums = multiplied(sums, a, b);
  } else {
    multiply_in_line<Columns>(sums, a, b);
  }
}

// The maximum, or a NaN if either is one.
PYFUSE_DEVICE float max_nan(float a, float b) {
#if PYFUSE_TENSOR_CORES
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// `relu` for two values, rounded and packed in the same instruction.
PYFUSE_DEVICE uint32_t pack_rectified(Fp16, float first, float second) {
  uint32_t word;
  asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  return word;
}
PYFUSE_DEVICE uint32_t pack_rectified(Bf16, float first, float second) {
  uint32_t word;
  asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  return word;
}

// `as_operands` of a lane's sums for one pixel, after a ReLU.
template <class Math>
PYFUSE_DEVICE Owned<Math> rectified(const float (&v)[kOwned]) {
  if constexpr (Math::kBytes == 2) {
    return {{pack_rectified(Math{}, v[0], v[1]), pack_rectified(Math{}, v[2], v[3])}};
  } else {
    return as_operands<Math>({max_nan(v[0], 0.f), max_nan(v[1], 0.f), max_nan(v[2], 0.f), max_nan(v[3], 0.f)});
  }
}

// One product's sums, after a ReLU, as the left operand of the next. They stay in their lanes, so the weights that
// multiply them must be staged as `chained`.
template <class Math>
PYFUSE_DEVICE Fragment<Math> rectified_operand(const Sums& sums) {
  Fragment<Math> a;
  PYFUSE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Owned<Math> own = rectified<Math>(sums.value[half]);
    PYFUSE_UNROLL
    for (int i = 0; i < Math::kBytes; ++i) a.word[i / 2][i % 2 * 2 + half] = own.word[i];
  }
  return a;
}

}  // namespace pyfuse::cuda
