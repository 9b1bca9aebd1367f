// Conversions between float32 and the two 16-bit formats.
#pragma once

#include "step.h"

inline bool is_bfloat(const Step& step) { return step.has("BF16") || step.has("BF16_V2"); }

// The low (0) or high (1) halves of `words`.
inline Lanes<float> widen(const Words& words, int half, bool bfloat) {
  if (bfloat) return each([=](uint32_t word) { return std::bit_cast<float>(word >> 16 * half << 16); }, words);
  const Lanes<uint16_t> bits = each([=](uint32_t word) { return uint16_t(word >> 16 * half); }, words);
  Lanes<float> values;
  for (int i = 0; i < kWarpSize; i += 8) {
    _mm256_storeu_ps(&values[i], _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(&bits[i]))));
  }
  return values;
}

// Rounds to the nearest, and on a tie to even.
inline Words narrow(const Lanes<float>& values, bool bfloat) {
  Lanes<uint16_t> bits;
  if (bfloat) {
    bits = each([](uint32_t x) { return uint16_t((x + 0x7fff + (x >> 16 & 1)) >> 16); }, std::bit_cast<Words>(values));
  } else {
    for (int i = 0; i < kWarpSize; i += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(&bits[i]),
                       _mm256_cvtps_ph(_mm256_loadu_ps(&values[i]), _MM_FROUND_TO_NEAREST_INT));
    }
  }
  return each([](float x, uint32_t bits) { return x != x ? 0x7fff : bits; }, values, bits);
}

// Rounding to odd on the way to 16 bits makes two roundings give the result of one.
inline float round_to_odd(double x) {
  const float near = x;
  const uint32_t beyond = std::abs(near) > std::abs(x), inexact = beyond | (std::abs(near) < std::abs(x));
  return std::bit_cast<float>((std::bit_cast<uint32_t>(near) - beyond) | inexact);
}
