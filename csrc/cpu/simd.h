// One vector type for every instruction set. Each set is compiled into its own namespace, PYFUSE_ISA.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "common/ops.h"
#include "common/pointwise.h"

#define PYFUSE_INLINE inline __attribute__((always_inline))

namespace pyfuse::PYFUSE_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

PYFUSE_INLINE Vec splat(float value) { return value - Vec{}; }

template <size_t... I>
PYFUSE_INLINE Ints lane_numbers(std::index_sequence<I...>) {
  return Ints{int32_t{I}...};
}
PYFUSE_INLINE Ints lane_numbers() { return lane_numbers(std::make_index_sequence<kLanes>()); }

PYFUSE_INLINE Ints first_lanes(Index count) { return lane_numbers() < int32_t(std::clamp<Index>(count, 0, kLanes)); }

PYFUSE_INLINE Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

PYFUSE_INLINE void store(float* to, Vec v) {
  using Unaligned = float __attribute__((vector_size(sizeof v), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = v;
}

// Writes past the caches, to an aligned place. The thread must end with finish_streaming.
PYFUSE_INLINE void stream(float* to, Vec v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, v);
#else
  store(to, v);
#endif
}

PYFUSE_INLINE void finish_streaming() {
#if defined(__AVX512F__)
  _mm_sfence();
#endif
}

// These two touch only the first `count` floats. The other lanes load as zero.
PYFUSE_INLINE Vec load(const float* from, Index count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(first_lanes(count)));
#else
  Vec v{};
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
#endif
}

PYFUSE_INLINE void store(float* to, Vec v, Index count) {
  if (count >= kLanes) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), v);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, __m256i(first_lanes(count)), v);
#else
  for (int i = 0; i < count; ++i) to[i] = v[i];
#endif
}

PYFUSE_INLINE Vec load_strided(const float* from, Index stride, Index count) {
  if (stride == 1) return load(from, count);
  if (stride == 0) return first_lanes(count) ? splat(*from) : Vec{};
  Vec v{};
  for (int i = 0; i < std::min<Index>(count, kLanes); ++i) v[i] = from[i * stride];
  return v;
}

PYFUSE_INLINE Ints widen(Bytes bytes) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(bytes)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(bytes))));
#else
  return __builtin_convertvector(bytes, Ints);
#endif
}

// Each lane must hold 0-255.
PYFUSE_INLINE Bytes narrow(Ints ints) {
#if defined(__AVX512F__)
  return Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(ints)));
#elif defined(__AVX2__)
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(ints)), _mm256_extracti128_si256(__m256i(ints), 1));
  return Bytes(_mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
#else
  return __builtin_convertvector(ints, Bytes);
#endif
}

// Lane i of the result is lane (First + Step * i) ^ Flip of a and b laid end to end.
template <int First, int Step, int Flip = 0, size_t... I>
PYFUSE_INLINE Vec pick(Vec a, Vec b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((First + Step * I) ^ Flip)...);
#else
  return __builtin_shuffle(a, b, Ints{int32_t{(First + Step * I) ^ Flip}...});
#endif
}
template <int First, int Step>
PYFUSE_INLINE Vec pick(Vec a, Vec b) {
  return pick<First, Step>(a, b, std::make_index_sequence<kLanes>());
}

PYFUSE_INLINE Vec swap_neighbours(Vec v) { return pick<0, 1, 1>(v, v, std::make_index_sequence<kLanes>()); }

PYFUSE_INLINE void transpose(Vec (&rows)[kLanes]) {
  PYFUSE_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    PYFUSE_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = pick<0, 2>(rows[2 * i], rows[2 * i + 1]);
      next[i + kLanes / 2] = pick<1, 2>(rows[2 * i], rows[2 * i + 1]);
    }
    PYFUSE_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

constexpr auto add = [](Vec a, Vec b) { return a + b; };
constexpr auto vector_max = [](Vec a, Vec b) { return a > b ? a : b; };

// Lane i of the result combines all the lanes of rows[i].
template <int Count = kLanes, class Combine>
PYFUSE_INLINE Vec fold_each(const Vec* rows, Combine combine) {
  if constexpr (Count == 1) {
    return rows[0];
  } else {
    const Vec a = fold_each<Count / 2>(rows, combine), b = fold_each<Count / 2>(rows + Count / 2, combine);
    return combine(pick<0, 2>(a, b), pick<1, 2>(a, b));
  }
}

PYFUSE_INLINE float sum_lanes(Vec v) {
  PYFUSE_UNROLL
  for (int round = 1; round < kLanes; round *= 2) v = pick<0, 2>(v, v) + pick<1, 2>(v, v);
  return v[0];
}

PYFUSE_INLINE Vec square_root(Vec v) {
  for (int i = 0; i < kLanes; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

constexpr float kRounder = 12582912.f;  // adding it rounds a small float to a whole number, ties to even

// exp(v) = 2^n * exp(r) with |r| <= ln(2) / 2, where the Taylor series to r^7 is exact in float32.
PYFUSE_INLINE Vec exponential(Vec v) {
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  v = splat(-87.f) > v ? splat(-87.f) : v;
  v = splat(87.f) < v ? splat(87.f) : v;
  const Vec shifted = v * 1.44269504f + kRounder, n = shifted - kRounder, r = (v - n * kLn2High) - n * kLn2Low;
  Vec series = splat(1.f / 5040);
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return series * Vec(((Ints(shifted) + 127) & 255) << 23);
}

PYFUSE_INLINE Vec sigmoid(Vec v) { return 1.f / (1.f + exponential(-v)); }

}  // namespace pyfuse::PYFUSE_ISA
