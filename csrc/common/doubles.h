// Elementary functions of a T that is a double or a vector of doubles, good to 1e-8 or better.
// They are written out so that they vectorise, and so that every backend computes the same thing.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "common/pointwise.h"

namespace pyfuse {

constexpr double kPi = 3.14159265358979323846, kLn2 = 0.69314718055994530942, kEpsilon = 0x1p-52;

template <class T>
struct Words {
#ifndef __CUDACC__
  typedef uint64_t type __attribute__((vector_size(sizeof(T))));
#endif
};
template <>
struct Words<double> {
  using type = uint64_t;
};

template <class To, class From>
PYFUSE_SHARED To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
PYFUSE_SHARED T constant(double value) {
  return value - T{};
}

template <class T>
PYFUSE_SHARED T root(T v) {
  if constexpr (std::is_same_v<T, double>) {
    return sqrt(v);
  } else {
    for (size_t i = 0; i < sizeof(T) / sizeof(double); ++i) v[i] = sqrt(v[i]);
    return v;
  }
}

template <class M>
PYFUSE_SHARED bool every_lane(M mask) {
  if constexpr (std::is_arithmetic_v<M>) {
    return mask;
  } else {
    int64_t all = -1;
    for (size_t i = 0; i < sizeof(M) / sizeof all; ++i) all &= mask[i];
    return all;
  }
}

// v * v, rounded by itself and never fused into an addition.
template <class T>
PYFUSE_SHARED T rounded_square(T v) {
#ifdef __CUDA_ARCH__
  return __dmul_rn(v, v);
#else
  T square = v * v;
  asm("" : "+m"(square));
  return square;
#endif
}

// Two terms at a time, which halves the chain of operations that wait on each other.
template <class T, class... Rest>
PYFUSE_SHARED T polynomial(T v, double first, double second, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return v * second + first;
  } else {
    return polynomial(v, rest...) * (v * v) + (v * second + first);
  }
}

// For |v| < 700.
template <class T>
PYFUSE_SHARED T exp_of(T v) {
  const T shifted = v * (1 / kLn2) + 0x1.8p52, r = v - (shifted - 0x1.8p52) * kLn2;  // the sum keeps no fraction
  const T series = polynomial(r, 1., 1., 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
  return series * same_bits<T>((same_bits<typename Words<T>::type>(shifted) + 1023) << 52);
}

// |v| = mantissa * 2^exponent, with the mantissa between 0.7 and 1.5. Both are finite at 0.
template <class T>
PYFUSE_SHARED void split(T v, T& mantissa, T& exponent) {
  constexpr uint64_t kOne = 0x3ff0000000000000, kRootHalf = 0x3fe6a09e667f3bcd, kTwoTo52 = 0x4330000000000000;
  const auto bits = same_bits<typename Words<T>::type>(v) & (~uint64_t{0} >> 1),
             biased = (bits + (kOne - kRootHalf)) >> 52;
  mantissa = same_bits<T>(bits - (biased << 52) + kOne), exponent = same_bits<T>(biased | kTwoTo52) - (0x1p52 + 1023);
}

// ln |v|. It is finite at 0, so that 0 * log_of(0) is 0.
template <class T>
PYFUSE_SHARED T log_of(T v) {
  T mantissa, exponent;
  split(v, mantissa, exponent);
  const T s = (mantissa - 1.) / (mantissa + 1.);
  return exponent * kLn2 + s * polynomial(s * s, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11);
}

// For 0 <= v <= pi / 2.
template <class T>
PYFUSE_SHARED T sin_of(T v) {
  return v * polynomial(v * v, 1., -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800,
                        -1. / 1307674368000);
}

// The angle of (x, y), for x and y at least 0 and not both 0.
template <class T>
PYFUSE_SHARED T quadrant_angle(T x, T y) {
  constexpr double kTan1 = 0.19891236737965800691, kTan2 = 0.41421356237309504880,
                   kTan3 = 0.66817863791929891999;  // of k pi / 16
  const T high = maximum(x, y), low = minimum(x, y);
  // Turning back by 0, pi / 8 or pi / 4 leaves at most pi / 16, where the series is short.
  const T turn = low > kTan3 * high ? constant<T>(1) : low > kTan1 * high ? constant<T>(kTan2) : T{};
  const T turned = low > kTan3 * high ? constant<T>(kPi / 4) : low > kTan1 * high ? constant<T>(kPi / 8) : T{};
  const T t = (low - turn * high) / (high + turn * low);
  const T angle = turned + t * polynomial(t * t, 1., -1. / 3, 1. / 5, -1. / 7, 1. / 9, -1. / 11);
  return y > x ? kPi / 2 - angle : angle;
}

}  // namespace pyfuse
