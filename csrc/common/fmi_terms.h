// Feature mutual information at one 3x3 window. pyfuse/ops/fmi.py has the definition.
//
// Of the 81 cells of the joint distribution, the Frechet bound puts mass in at most 17: a staircase that a merge
// of the two marginals walks. The entropy of the rest, a scaled product of the marginals, has a closed form.
#pragma once

#include "common/gradient_terms.h"

namespace pyfuse {

template <class T>
struct Marginal {
  static constexpr int kBins = 9;
  T mass[kBins], entropy{}, spread, scatter{}, total{};  // a flat window's total is 0

  PYFUSE_SHARED explicit Marginal(const Window<T>& v) : mass{v.nw, v.w, v.sw, v.n, v.centre, v.s, v.ne, v.e, v.se} {
    T low = mass[0], mean{}, square{};
    PYFUSE_UNROLL
    for (int i = 1; i < kBins; ++i) low = minimum(low, mass[i]);
    PYFUSE_UNROLL
    for (int i = 0; i < kBins; ++i) mass[i] -= low, total += mass[i];
    const T per_total = 1. / total, whole = total == 0. ? constant<T>(1. / kBins) : constant<T>(1);
    PYFUSE_UNROLL
    for (int i = 0; i < kBins; ++i) {
      mass[i] = mass[i] == total ? whole : mass[i] * per_total;  // a lone maximum must be exactly 1

      entropy -= mass[i] * log_of(mass[i]);
      mean += (i + 1.) * mass[i], square += (i + 1.) * (i + 1.) * mass[i];
      scatter += (mass[i] - 1. / kBins) * (mass[i] - 1. / kBins);
    }
    spread = root(maximum(square - mean * mean, T{}));
  }

  template <class M>
  PYFUSE_SHARED void reverse_if(M wanted) {
    const auto swap = [&](T& a, T& b) {
      const T first = a;
      a = wanted ? b : a, b = wanted ? first : b;
    };
    PYFUSE_UNROLL
    for (int i = 0; i < kBins / 2; ++i) swap(mass[i], mass[kBins - 1 - i]);
  }

  template <class M>
  PYFUSE_SHARED void drop_first_if(M wanted, int steps_left) {
    PYFUSE_UNROLL
    for (int i = 0; i + 1 < kBins; ++i) {
      if (i < steps_left) mass[i] = wanted ? mass[i + 1] : mass[i];
    }
  }
};

// The covariance of the bins' numbers under the upper Frechet bound.
template <class T>
PYFUSE_SHARED T bound_covariance(const Marginal<T>& p, const Marginal<T>& q) {
  T running_p{}, running_q[8], sum_q{}, sum{};
  PYFUSE_UNROLL
  for (int j = 0; j < 8; ++j) running_q[j] = j ? running_q[j - 1] + q.mass[j] : q.mass[0], sum_q += running_q[j];
  PYFUSE_UNROLL
  for (int i = 0; i < 8; ++i) {
    running_p += p.mass[i];
    T row = -running_p * sum_q;
    PYFUSE_UNROLL
    for (int j = 0; j < 8; ++j) row += minimum(running_p, running_q[j]);
    sum += row;
  }
  return sum;
}

template <class T>
PYFUSE_SHARED T shared_information(Marginal<T> p, Marginal<T> q) {
  constexpr int kCells = 17;
  T together{};
  PYFUSE_UNROLL
  for (int i = 0; i < 9; ++i) together += (p.mass[i] - 1. / 9) * (q.mass[i] - 1. / 9);
  q.reverse_if(together < 0.);  // the lower bound is the upper one against q reversed
  const T covariance = magnitude(together) * p.spread * q.spread;
  const T weight = covariance > 0. ? covariance / (root(p.scatter * q.scatter) * bound_covariance(p, q)) : T{};

  // The walk is a chain of dependent steps, so the logarithms wait until it ends and then overlap.
  T bound[kCells], product[kCells], left_p = p.mass[0], left_q = q.mass[0], row{};
  PYFUSE_UNROLL
  for (int step = 0; step < kCells; ++step) {
    bound[step] = minimum(left_p, left_q), product[step] = p.mass[0] * q.mass[0];
    const auto down = ((left_p <= left_q) & (row < 8.)) | (row <= step - 8.);
    p.drop_first_if(down, kCells - 1 - step), q.drop_first_if(!down, kCells - 1 - step);
    left_p = down ? p.mass[0] : left_p - bound[step], left_q = down ? left_q - bound[step] : q.mass[0];
    row = down ? row + 1. : row;
  }
  const T rest = 1. - weight, both = p.entropy + q.entropy;
  T joint = rest * (both - log_of(rest));
  PYFUSE_UNROLL
  for (int step = 0; step < kCells; ++step) {
    const T independent = rest * product[step], cell = weight * bound[step] + independent;
    joint += independent * log_of(independent) - cell * log_of(cell);
  }
  return both == 0. ? T{} : 2. * (both - joint) / both;
}

template <class T, class M>
PYFUSE_SHARED void local_terms(const FmiSum::In&, const Window<T>* image, const Overhang<M>& over, T* sums) {
  if (over.top || over.bottom) return;
  const auto equal_to_fused = [&f = image[2]](const Window<T>& v) {
    return (v.nw == f.nw) & (v.n == f.n) & (v.ne == f.ne) & (v.w == f.w) & (v.centre == f.centre) & (v.e == f.e) &
           (v.sw == f.sw) & (v.s == f.s) & (v.se == f.se);
  };
  T total = constant<T>(2);
  if (!every_lane(equal_to_fused(image[0]) & equal_to_fused(image[1]))) {  // most of an edge map is empty
    const Marginal<T> q(image[2]);
    PYFUSE_UNROLL
    for (int s = 0; s < 2; ++s) {
      if (every_lane(equal_to_fused(image[s]))) continue;
      const Marginal<T> p(image[s]);
      total += equal_to_fused(image[s]) | (p.total + q.total == 0.) ? T{} : shared_information(p, q) - 1.;
    }
  }
  sums[0] = over.left | over.right ? T{} : 0.5 * total;
}

}  // namespace pyfuse
