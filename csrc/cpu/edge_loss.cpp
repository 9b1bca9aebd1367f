// The Sobel and Laplacian losses: value and gradient in one pass down the image, through rings of three rows.
#include "common/edge_terms.h"
#include "cpu/planes.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

constexpr int kBandHeight = 64;

// Three consecutive rows, each with one pixel of padding at both ends.
struct Ring {
  float* data;
  Index pitch;

  float* row(Index y) const { return data + (y + 3) % 3 * pitch + kLanes; }
};

struct Rows {
  const float *above, *middle, *below;

  PYFUSE_INLINE Window<Vec> window(Index x) const {
    return {load(above + x - 1),  load(above + x),     load(above + x + 1), load(middle + x - 1), load(middle + x),
            load(middle + x + 1), load(below + x - 1), load(below + x),     load(below + x + 1)};
  }
};

template <class Op>
class Band {
 public:
  Band(Scratch& scratch, const typename Op::In& in, const typename Op::Out& out)
      : in_(in), out_(out), height_(in.image[0].height()), width_(in.image[0].width()) {
    const Index pitch = round_up(width_, kLanes) + 3 * kLanes;
    for (Ring& ring : images_) ring = {scratch.zeros<float>(3 * pitch), pitch};
    for (Ring& ring : grads_) ring = {scratch.zeros<float>(3 * pitch), pitch};
  }

  double run(const Patch& patch) {
    const Index top = patch.top, bottom = top + patch.height, halo = out_.grad[0] ? 1 : 0;
    const Index first = std::max<Index>(top - halo, 0), last = std::min(bottom + halo, height_);
    double total = 0;
    read_row(patch.image, first - 1), read_row(patch.image, first);
    for (Index y = first; y < last; ++y) {
      read_row(patch.image, y + 1);
      const float sum = halo ? score_row<true>(patch.image, y) : score_row<false>(patch.image, y);
      if (y >= top && y < bottom) total += sum;
      if (!halo) continue;
      if (y == 0) pad_grads(0, -1);
      if (y > top) write_grad(patch.image, y - 1);
    }
    if (halo && bottom == height_) pad_grads(bottom - 1, bottom), write_grad(patch.image, bottom - 1);
    return total;
  }

 private:
  static constexpr int kFilters = kResponses<Op>;

  static Rows around(const Ring& ring, Index y) { return {ring.row(y - 1), ring.row(y), ring.row(y + 1)}; }

  void read_row(Index plane, Index y) {
    for (int i = 0; i < Op::kImages; ++i) {
      float* row = images_[i].row(y);
      Plane(in_.image[i], plane).read_padded(y, 0, width_, row);
      row[-1] = row[0], row[width_] = row[width_ - 1];
    }
  }

  template <bool WithGrads>
  float score_row(Index plane, Index y) {
    const float* coming[Op::kImages];
    for (int i = 0; i < Op::kImages; ++i) coming[i] = Plane(in_.image[i], plane).row(nearest(y + 3, height_));

    Rows rows[Op::kImages];
    float* grads[kFilters + 1];
    for (int i = 0; i < Op::kImages; ++i) rows[i] = around(images_[i], y);
    for (int i = 0; i <= kFilters; ++i) grads[i] = grads_[i].row(y);
    const Index width = width_;
    const typename Op::In in = in_;  // a copy, which the stores below cannot alias
    Vec sum{};
    for (Index x = 0; x < width; x += kLanes) {
      Window<Vec> windows[Op::kImages];
      PYFUSE_UNROLL
      for (int i = 0; i < Op::kImages; ++i) windows[i] = rows[i].window(x), __builtin_prefetch(coming[i] + x);
      const EdgeTerm<Vec> term = edge_term(in, windows);
      sum += x + kLanes <= width ? term.value : first_lanes(width - x) ? term.value : Vec{};
      if constexpr (WithGrads) {
        for (int i = 0; i < kFilters; ++i) store(grads[i] + x, term.by_response[i]);
        store(grads[kFilters] + x, term.by_pixel);
      }
    }
    for (int i = 0; WithGrads && i < kFilters; ++i) {
      const float sign = padding_sign<Op>(i, false);
      grads[i][-1] = sign * grads[i][0], grads[i][width] = sign * grads[i][width - 1];
    }
    return sum_lanes(sum);
  }

  void pad_grads(Index from, Index to) {
    for (int i = 0; i < kFilters; ++i) {
      const float* source = grads_[i].row(from);
      std::transform(source - 1, source + width_ + 1, grads_[i].row(to) - 1,
                     [i](float v) { return padding_sign<Op>(i, true) * v; });
    }
  }

  void write_grad(Index plane, Index y) {
    Rows rows[kFilters];
    for (int i = 0; i < kFilters; ++i) rows[i] = around(grads_[i], y);
    const float *by_pixel = grads_[kFilters].row(y), scale = 1 / float(height_ * width_);
    const Plane grad(out_.grad[0], plane);
    for (Index x = 0; x < grad.width; x += kLanes) {
      Window<Vec> windows[kFilters];
      for (int i = 0; i < kFilters; ++i) windows[i] = rows[i].window(x);
      grad.write(y, x, (pull_back<Op>(windows) + load(by_pixel + x)) * scale);
    }
  }

  const typename Op::In& in_;
  const typename Op::Out& out_;
  Index height_, width_;
  Ring images_[Op::kImages], grads_[kFilters + 1];  // the last holds the gradients in the pixels themselves
};

template <class Op>
void run(const typename Op::In& in, const typename Op::Out& out, const Context& context) {
  Scratch scratch;
  const Array& shape = in.image[0];
  const Grid grid{plane_count(shape), shape.height(), shape.width(), kBandHeight, int(shape.width())};
  double* sums = scratch.take<double>(grid.count());
  auto workers = scratch.per_thread(context.threads, [&] { return Band<Op>(scratch, in, out); });
  parallel_for(context.threads, grid.count(),
               [&](Index item, int thread) { sums[item] = workers[thread].run(grid[item]); });
  store_plane_means(out.mean, grid, sums, shape.pixels());
}

}  // namespace

void forward(const Detail::In& in, const Detail::Out& out, const Context& context) { run<Detail>(in, out, context); }

void forward(const SignedDetail::In& in, const SignedDetail::Out& out, const Context& context) {
  run<SignedDetail>(in, out, context);
}

void forward(const Reconstruction::In& in, const Reconstruction::Out& out, const Context& context) {
  run<Reconstruction>(in, out, context);
}

void forward(const Content::In& in, const Content::Out& out, const Context& context) { run<Content>(in, out, context); }

}  // namespace pyfuse::PYFUSE_ISA
