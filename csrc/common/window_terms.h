// VIF, SSIM and MEF-SSIM at one window. pyfuse/ops/window_sums.py has the definitions.
//
// An op names products of the three images' pixels. The first kWeighted are averaged under the window's taps,
// and any others are summed plainly. Both sources share the fused image's moments. With kLogarithms, what is summed
// is the logarithm of each score, so a kernel may multiply several scores first.
#pragma once

#include "common/doubles.h"
#include "common/ops.h"

namespace pyfuse {

// One axis of a separable Gaussian window that sums to 1.
struct WindowTaps {
  static constexpr int kMax = 17;
  int count;
  double at[kMax];

  WindowTaps(int side, double sigma) : count(side), at{} {
    double sum = 0;
    for (int i = 0; i < count; ++i) sum += at[i] = std::exp(-(i - count / 2) * (i - count / 2) / (2 * sigma * sigma));
    for (int i = 0; i < count; ++i) at[i] /= sum;
  }
};

// a, b, f, aa, bb, ff, af, bf
template <class T>
PYFUSE_SHARED void pair_products(const T* pixel, T* product) {
  PYFUSE_UNROLL
  for (int i = 0; i < 3; ++i) product[i] = pixel[i], product[3 + i] = pixel[i] * pixel[i];
  product[6] = pixel[0] * pixel[2], product[7] = pixel[1] * pixel[2];
}

template <class T>
PYFUSE_SHARED T variance_of(const T* moment, int image) {
  return moment[3 + image] - moment[image] * moment[image];
}

template <class T>
PYFUSE_SHARED T covariance_with_fused(const T* moment, int source) {
  return moment[6 + source] - moment[source] * moment[2];
}

// `Capped` saturates the products, as 8-bit arithmetic does.
template <bool Capped>
struct VifTerms {
  using In = VifSums::In;
  static constexpr int kMoments = 8, kWeighted = 8, kSums = VifSums::kSums;
  static constexpr bool kLogarithms = true;

  static WindowTaps taps(const In& in) { return {in.side, in.side / 5.}; }

  template <class T>
  static PYFUSE_SHARED void products(const T* pixel, T* product) {
    pair_products(pixel, product);
    PYFUSE_UNROLL
    for (int i = 3; i < kMoments; ++i) {
      if (Capped) product[i] = minimum(constant<T>(255), product[i]);
    }
  }

  template <class T>
  static PYFUSE_SHARED void score(const T* moment, const In&, T* sums) {
    const T fused = relu(variance_of(moment, 2));
    PYFUSE_UNROLL
    for (int s = 0; s < 2; ++s) {
      const T source = variance_of(moment, s) < 1e-10 ? T{} : variance_of(moment, s),
              both = covariance_with_fused(moment, s);
      const T gain = (source > 0.) & (fused >= 1e-10) & (both > 0.) ? both / (source + 1e-10) : T{};
      const T noise = maximum(fused - gain * both, constant<T>(1e-10));
      sums[s] = 1. + gain * gain * source / (noise + 2.) + 0. * both;  // a NaN must show
      sums[2 + s] = 1. + 0.5 * source;
    }
  }
};

struct SourceSsimTerms {
  using In = SsimSums::In;
  static constexpr int kMoments = 8, kWeighted = 8, kSums = SsimSums::kSums;
  static constexpr bool kLogarithms = false;

  static WindowTaps taps(const In& in) { return in.box ? WindowTaps(7, INFINITY) : WindowTaps(11, 1.5); }

  template <class T>
  static PYFUSE_SHARED void products(const T* pixel, T* product) {
    pair_products(pixel, product);
  }

  template <class T>
  static PYFUSE_SHARED void score(const T* moment, const In& in, T* sums) {
    const double range = in.data_range, c1 = 1e-4 * range * range, c2 = 9e-4 * range * range,
                 unbias = in.box ? 49. / 48 : 1.;
    PYFUSE_UNROLL
    for (int s = 0; s < 2; ++s) {
      const T structure = (2 * unbias * covariance_with_fused(moment, s) + c2) /
                          (unbias * (variance_of(moment, s) + variance_of(moment, 2)) + c2);
      sums[s] = structure * (2. * moment[s] * moment[2] + c1) / (moment[s] * moment[s] + moment[2] * moment[2] + c1);
      sums[2 + s] = structure;
    }
  }
};

struct MefSsimTerms {
  using In = MefSsimSum::In;
  static constexpr int kMoments = 14, kWeighted = 9, kSums = MefSsimSum::kSums;
  static constexpr bool kLogarithms = false;

  static WindowTaps taps(const In&) { return {11, 1.5}; }

  template <class T>
  static PYFUSE_SHARED void products(const T* pixel, T* product) {
    pair_products(pixel, product);
    product[8] = product[13] = pixel[0] * pixel[1];
    product[9] = product[0], product[10] = product[1], product[11] = product[3], product[12] = product[4];
  }

  template <class T>
  static PYFUSE_SHARED void score(const T* moment, const In&, T* sums) {
    const T* box = moment + kWeighted;  // exact for whole levels, so a flat window's length is exactly 0
    const T aa = 121. * box[2] - box[0] * box[0], bb = 121. * box[3] - box[1] * box[1],
            ab = 121. * box[4] - box[0] * box[1];
    const auto length = [](T square) { return root(relu(square)) * (1. / 11); };
    const T a = length(aa), b = length(bb);
    const T angle =
        minimum((length(aa + bb + 2. * ab) + kEpsilon) / (a + b + kEpsilon), constant<T>(1 - kEpsilon)) * (kPi / 2);
    const T power = minimum(sin_of(angle) / sin_of(kPi / 2 - angle), constant<T>(10));
    const auto share = [&](T energy) { return (exp_of(power * log_of(energy * (1. / 11))) + kEpsilon) / energy; };
    const T of_a = share(a + 0.001), of_b = share(b + 0.001);
    const T blend = length(of_a * of_a * aa + of_b * of_b * bb + 2. * of_a * of_b * ab);
    const T scale = blend > 0. ? (maximum(a, b) + 0.001) / blend : T{}, alpha = of_a * scale, beta = of_b * scale;
    const T ideal = alpha * alpha * variance_of(moment, 0) + beta * beta * variance_of(moment, 1) +
                    2. * alpha * beta * (moment[8] - moment[0] * moment[1]);
    const T both = alpha * covariance_with_fused(moment, 0) + beta * covariance_with_fused(moment, 1);
    sums[0] = (2. * both + 58.5225) / (ideal + variance_of(moment, 2) + 58.5225);
  }
};

}  // namespace pyfuse
