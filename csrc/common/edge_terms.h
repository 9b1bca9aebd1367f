// The losses over 3x3 derivative filters, at one pixel. pyfuse/ops/loss_terms.py has their definitions.
#pragma once

#include "common/ops.h"
#include "common/pointwise.h"

namespace pyfuse {

template <class T>
struct Window {
  T nw, n, ne, w, centre, e, sw, s, se;

  PYFUSE_SHARED T across() const { return ((ne - nw) + 2.f * (e - w) + (se - sw)) * 0.125f; }
  PYFUSE_SHARED T down() const { return ((sw - nw) + 2.f * (s - n) + (se - ne)) * 0.125f; }
  PYFUSE_SHARED T strength() const { return magnitude(across()) + magnitude(down()); }
  PYFUSE_SHARED T laplacian() const { return (n + s) + (w + e) - 4.f * centre; }
};

template <class T>
PYFUSE_SHARED Window<T> window_around(const T* centre, int pitch) {
  const T *above = centre - pitch, *below = centre + pitch;
  return {above[-1], above[0], above[1], centre[-1], centre[0], centre[1], below[-1], below[0], below[1]};
}

// A term's value, and its gradients in the first image's filter responses and in its pixel itself.
template <class T>
struct EdgeTerm {
  T value, by_response[2], by_pixel;
};

// The responses are Sobel's pair, except in the content loss, whose only response is the Laplacian.
template <class Op>
constexpr int kResponses = 2;
template <>
inline constexpr int kResponses<Content> = 1;

template <class T>
PYFUSE_SHARED EdgeTerm<T> strength_error(const Window<T>& image, T target) {
  const T error = image.strength() - target;
  return {magnitude(error), {sign(error) * sign(image.across()), sign(error) * sign(image.down())}, T{}};
}

template <class T>
PYFUSE_SHARED EdgeTerm<T> edge_term(const Detail::In&, const Window<T>* image) {
  return strength_error(image[0], stronger(image[1].strength(), image[2].strength()));
}

template <class T>
PYFUSE_SHARED EdgeTerm<T> edge_term(const SignedDetail::In&, const Window<T>* image) {
  const T across = image[0].across() - stronger(image[1].across(), image[2].across());
  const T down = image[0].down() - stronger(image[1].down(), image[2].down());
  return {magnitude(across) + magnitude(down), {sign(across), sign(down)}, T{}};
}

template <class T>
PYFUSE_SHARED EdgeTerm<T> edge_term(const Reconstruction::In&, const Window<T>* image) {
  const EdgeTerm<T> edges = strength_error(image[0], image[1].strength());
  const T error = image[0].centre - image[1].centre;
  return {edges.value + error * error, {edges.by_response[0], edges.by_response[1]}, 2.f * error};
}

template <class T>
PYFUSE_SHARED EdgeTerm<T> edge_term(const Content::In& in, const Window<T>* image) {
  const T error = image[0].centre - image[1].centre, detail = image[0].laplacian() - image[2].laplacian();
  return {error * error + in.xi * detail * detail, {2.f * in.xi * detail, T{}}, 2.f * error};
}

// The transpose of a filter with replicate padding is a filter too. It pads the gradients by replication, and
// negates that padding along an axis on which the filter takes a difference.
template <class Op>
PYFUSE_SHARED constexpr float padding_sign(int response, bool vertical) {
  return kResponses<Op> == 2 && response == int{vertical} ? -1.f : 1.f;
}

template <class Op, class T>
PYFUSE_SHARED T pull_back(const Window<T>* grads) {
  if constexpr (kResponses<Op> == 1) {
    return grads[0].laplacian();
  } else {
    return -(grads[0].across() + grads[1].down());
  }
}

}  // namespace pyfuse
