// Batch norm at one element, and at one channel's totals. T is a float or a vector of floats.
#pragma once

#include "common/pointwise.h"

namespace pyfuse {

// Both directions go through this, so that they agree on which side of the ReLU a value lies.
template <class T>
struct Affine {
  T mean, scale, bias;

  PYFUSE_SHARED T operator()(T x) const { return (x - mean) * scale + bias; }

  PYFUSE_SHARED T output(T x, bool rectified) const { return rectified ? relu((*this)(x)) : (*this)(x); }

  // The part of the output's gradient that gets past the ReLU.
  PYFUSE_SHARED T passed(T x, T grad, bool rectified) const {
    return rectified ? ((*this)(x) <= 0.f ? T{} : grad) : grad;
  }

  PYFUSE_SHARED T input_gradient(T x, T passed, T through_mean, T through_variance) const {
    return passed * scale + (through_mean + through_variance * (x - mean));
  }
};

// Sums of x - origin and of its square. The origin is near the values, since x^2 - mean^2 would cancel.
struct Moments {
  double origin, count, sum, squares;

  PYFUSE_SHARED void include(const Moments& part) {
    const double shift = part.origin - origin;
    count += part.count, sum += part.sum + part.count * shift;
    squares += part.squares + shift * (2 * part.sum + part.count * shift);
  }

  PYFUSE_SHARED float mean() const { return float(origin + sum / count); }
  PYFUSE_SHARED float variance() const { return float(relu(squares / count - sum / count * (sum / count))); }
};

struct NormGradients {
  float weight, bias;
  // What reaches each input through the mean, and through the variance for each unit that it lies from the mean.
  float through_mean, through_variance;
};

// From a channel's sums of the passed gradient, of its product with x - mean, and of x - mean itself, which is what
// rounding the mean left over.
PYFUSE_SHARED NormGradients norm_gradients(double sum, double product, double residual, double count,
                                           double inverse_deviation, double scale) {
  product -= residual * (sum / count);
  return {float(product * inverse_deviation), float(sum), float(-scale * sum / count),
          float(-scale * inverse_deviation * inverse_deviation * product / count)};
}

}  // namespace pyfuse
