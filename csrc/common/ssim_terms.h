// SSIM at one window. pyfuse/ops/ssim.py has the definitions.
//
// Images come with an offset taken off, so that float32 variances keep their digits. An op names the products
// to be averaged over each window, turns those moments into a score and its gradients in four of them, and
// assembles each pixel's gradient once those four have been averaged back over the windows that hold the pixel.
#pragma once

#include "common/ops.h"

namespace pyfuse {

constexpr int kSsimTaps = 11, kSsimHalo = kSsimTaps - 1, kSsimGrads = 4;

// A Gaussian of sigma 1.5 that sums to 1.
PYFUSE_SHARED constexpr float ssim_tap(int index) {
  constexpr float half[] = {0.00102838008f, 0.00759875814f, 0.0360007721f, 0.10936069f, 0.213005538f, 0.266011725f};
  return half[index < 6 ? index : kSsimHalo - index];
}

template <class T>
struct Similarity {
  T value, by_mean_x, by_mean_y, by_squares, by_product;
};

template <class T>
PYFUSE_SHARED Similarity<T> similarity(T x, T y, T offset_x, T offset_y, T squares, T product, float range,
                                       bool with_luminance) {
  const float c1 = 1e-4f * range * range, c2 = 9e-4f * range * range;
  const T per_variance = 1.f / ((squares - x * x - y * y) + c2);
  const T structure = (2.f * (product - x * y) + c2) * per_variance;
  T luminance = T{} + 1.f, by_x{}, by_y{};
  if (with_luminance) {
    const T mean_x = x + offset_x, mean_y = y + offset_y;
    const T per_energy = 1.f / (mean_x * mean_x + mean_y * mean_y + c1);
    luminance = (2.f * mean_x * mean_y + c1) * per_energy;
    by_x = 2.f * structure * per_energy * (mean_y - luminance * mean_x);
    by_y = 2.f * structure * per_energy * (mean_x - luminance * mean_y);
  }
  const T by_product = 2.f * luminance * per_variance, by_squares = -luminance * structure * per_variance;
  return {luminance * structure, by_x - 2.f * x * by_squares - y * by_product,
          by_y - 2.f * y * by_squares - x * by_product, by_squares, by_product};
}

template <class Op>
struct SsimTerms;

template <>
struct SsimTerms<Ssim> {
  static constexpr int kMoments = 4;

  template <class T>
  static PYFUSE_SHARED void products(const T* pixel, T* product) {
    const T x = pixel[0], y = pixel[1];
    product[0] = x, product[1] = y, product[2] = x * x + y * y, product[3] = x * y;
  }

  template <class T>
  static PYFUSE_SHARED T score(const T* moment, const T* offset, const Ssim::In& in, T* grad) {
    const auto s =
        similarity(moment[0], moment[1], offset[0], offset[1], moment[2], moment[3], in.data_range, in.luminance);
    grad[0] = s.by_mean_x, grad[1] = s.by_mean_y, grad[2] = s.by_squares, grad[3] = s.by_product;
    return s.value;
  }

  template <class T>
  static PYFUSE_SHARED T pixel_grad(int image, const T* pixel, const T* grad) {
    return grad[image] + 2.f * pixel[image] * grad[2] + pixel[1 - image] * grad[3];
  }
};

template <>
struct SsimTerms<SelectedSsim> {
  static constexpr int kMoments = 8;

  template <class T>
  static PYFUSE_SHARED void products(const T* pixel, T* product) {
    for (int i = 0; i < 3; ++i) product[i] = pixel[i], product[3 + i] = pixel[i] * pixel[i];
    product[6] = pixel[0] * pixel[1], product[7] = pixel[0] * pixel[2];
  }

  template <class T>
  static PYFUSE_SHARED T score(const T* moment, const T* offset, const SelectedSsim::In& in, T* grad) {
    const T lead = (moment[5] - moment[2] * moment[2]) - (moment[4] - moment[1] * moment[1]);
    const auto vi = lead > in.tie;
    const auto s = similarity<T>(moment[0], vi ? moment[2] : moment[1], offset[0], vi ? offset[2] : offset[1],
                                 moment[3] + (vi ? moment[5] : moment[4]), vi ? moment[7] : moment[6], 1.f, true);
    grad[0] = s.by_mean_x, grad[1] = s.by_squares;
    grad[2] = vi ? T{} : s.by_product, grad[3] = vi ? s.by_product : T{};
    return s.value + 0.f * lead;  // a NaN in either source must show
  }

  template <class T>
  static PYFUSE_SHARED T pixel_grad(int, const T* pixel, const T* grad) {
    return grad[0] + 2.f * pixel[0] * grad[1] + pixel[1] * grad[2] + pixel[2] * grad[3];
  }
};

}  // namespace pyfuse
