// SF, AG, EI, Qabf and Nabf at one pixel. pyfuse/ops/gradient_sums.py has the definitions.
#pragma once

#include "common/doubles.h"
#include "common/edge_terms.h"

namespace pyfuse {

// Where a window hangs over the image. Its values there are zero. M is a bool, or a mask of lanes.
template <class M>
struct Overhang {
  bool top, bottom;
  M left, right;
};

// Fills what hangs over from the window's middle (replicate padding) or from its other side (mirror padding).
template <bool Mirror, class T, class M>
PYFUSE_SHARED Window<T> padded(Window<T> v, const Overhang<M>& over) {
  if (over.top) v.nw = Mirror ? v.sw : v.w, v.n = Mirror ? v.s : v.centre, v.ne = Mirror ? v.se : v.e;
  if (over.bottom) v.sw = Mirror ? v.nw : v.w, v.s = Mirror ? v.n : v.centre, v.se = Mirror ? v.ne : v.e;
  const auto pad_row = [&](T& west, T middle, T& east) {
    west = over.left ? (Mirror ? east : middle) : west;
    east = over.right ? (Mirror ? west : middle) : east;
  };
  pad_row(v.nw, v.n, v.ne), pad_row(v.w, v.centre, v.e), pad_row(v.sw, v.s, v.se);
  return v;
}

// An edge's strength, and its direction in the right half-plane, taken as vertical where x is 0.
// The order of operations is part of the `matlab` definitions, whose ties rounding decides.
template <class T>
struct Edge {
  T strength, x, y;

  PYFUSE_SHARED Edge(T across, T down)
      : strength(root(rounded_square(across) + rounded_square(down))),
        x(magnitude(across)),
        y(across == 0.  ? constant<T>(1)
          : across < 0. ? -down
                        : down) {}

  // 1 - angle / (pi / 2), from 1 for parallel edges to -1; if `wrapped`, its magnitude.
  PYFUSE_SHARED T agreement(const Edge& other, bool wrapped) const {
    const T dot = x * other.x + y * other.y,
            size = quadrant_angle(magnitude(x * other.y - y * other.x), magnitude(dot)) * (2 / kPi);
    return wrapped ? size : dot < 0. ? -size : size;
  }
};

template <class T>
PYFUSE_SHARED T sigmoid_pair(double height, T strength, double steepness, T agreement, double middle) {
  return height / ((1. + exp_of(steepness * (0.5 - strength))) * (1. + exp_of(22. * (middle - agreement))));
}

template <class T, class M>
PYFUSE_SHARED void add_plain_gradients(const Window<T>& fused, const Overhang<M>& over, T* sums) {
  const Window<T> v = padded<false>(fused, over);
  const T dx = v.e - v.centre, dy = v.s - v.centre;
  const T cx = over.left | over.right ? v.e - v.w : 0.5 * (v.e - v.w),
          cy = (v.s - v.n) * (over.top || over.bottom ? 1. : 0.5);
  sums[0] = dx * dx, sums[1] = dy * dy;
  sums[2] = over.right ? T{} : over.bottom ? T{} : root(0.5 * (dx * dx + dy * dy));
  sums[3] = root(0.5 * (cx * cx + cy * cy));
  sums[4] = 8. * root(v.across() * v.across() + v.down() * v.down());
}

template <class T>
PYFUSE_SHARED void add_qabf(const Window<T>* image, double tie, T* sums) {
  const auto edge_of = [](const Window<T>& v) {
    return Edge<T>(-v.se - 2. * v.e - v.ne + v.sw + 2. * v.w + v.nw, v.se - v.ne + 2. * v.s - 2. * v.n + v.sw - v.nw);
  };
  // Stage by stage for both sources, so that a processor finds independent work close together.
  const Edge<T> edges[] = {edge_of(image[0]), edge_of(image[1]), edge_of(image[2])};
  const T fused = edges[2].strength;
  const T tied = tie ? minimum(fused * tie, constant<T>(8)) : constant<T>(1);  // the sigmoid is flat past 8
  T agreement[2], ratio[2];
  PYFUSE_UNROLL
  for (int s = 0; s < 2; ++s) agreement[s] = edges[s].agreement(edges[2], !tie);
  PYFUSE_UNROLL
  for (int s = 0; s < 2; ++s) {
    const T strength = edges[s].strength;
    ratio[s] = strength == fused ? tied : minimum(strength, fused) / maximum(strength, fused);
  }
  sums[1] = edges[0].strength + edges[1].strength;
  sums[0] = sigmoid_pair<T>(0.9994 * 0.9879, ratio[0], 15, agreement[0], 0.8) * edges[0].strength +
            sigmoid_pair<T>(0.9994 * 0.9879, ratio[1], 15, agreement[1], 0.8) * edges[1].strength;
}

template <class T, class M>
PYFUSE_SHARED void add_nabf(const Window<T>* image, const Overhang<M>& over, bool weighted, T* sums) {
  const auto edge_of = [&](int i) {
    const Window<T> v = padded<true>(image[i], over);
    const T u = ((v.ne + 2. * v.e + v.se) - (v.nw + 2. * v.w + v.sw)) * 0.125;
    Edge<T> edge(((v.sw - v.nw) + (2. * v.s - 2. * v.n) + (v.se - v.ne)) * 0.125, u);
    edge.x = edge.strength == 0. ? constant<T>(1) : edge.x, edge.y = edge.strength == 0. ? T{} : edge.y;
    return edge;
  };
  const Edge<T> edges[] = {edge_of(0), edge_of(1), edge_of(2)};
  const T fused = edges[2].strength, strongest = maximum(edges[0].strength, edges[1].strength);
  const T agreement[] = {edges[0].agreement(edges[2], true), edges[1].agreement(edges[2], true)};
  PYFUSE_UNROLL
  for (int s = 0; s < 2; ++s) {
    const T strength = edges[s].strength;
    const T kept =
        root(sigmoid_pair<T>(0.9999 * 0.9995, minimum(strength / fused, constant<T>(1)), 19, agreement[s], 0.5));
    const T weight = !weighted ? constant<T>(1) : strength >= 2. ? strength * root(strength) : constant<T>(0.001);
    sums[0] += (fused > strongest ? (1. - kept) * weight : T{}) + 0. * (strength + fused), sums[1] += weight;
  }
}

constexpr int kPlain = 1, kQabf = 2, kNabf = 4;

// `sums` starts at zero.
template <class T, class M>
PYFUSE_SHARED void local_terms(const GradientSums::In& in, const Window<T>* image, const Overhang<M>& over, T* sums) {
  if (in.parts & kPlain) add_plain_gradients(image[2], over, sums);
  if (in.parts & kQabf) add_qabf(image, in.tie, sums + 5);
  if (in.parts & kNabf) add_nabf(image, over, in.tie == 0, sums + 7);
}

}  // namespace pyfuse
