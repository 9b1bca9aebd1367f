// SSIM and its gradients from one tile in cache: blur the products, score each window, and blur the gradients back.
#include "common/ssim_terms.h"
#include "cpu/planes.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

constexpr int kMaxHeight = 64, kMaxWidth = 128, kRowsAtOnce = 8;
constexpr int kPitch = kMaxWidth + 48, kTileSize = (kMaxHeight + 2 * kSsimHalo + kRowsAtOnce) * kPitch;

// Shifting in registers beats loads that straddle cache lines, but only where one instruction does it.
template <size_t... Tap>
PYFUSE_INLINE Vec blur_across(const float* from, std::index_sequence<Tap...>) {
  Vec taps[kSsimTaps];
  if constexpr (kLanes > kSsimHalo) {
    ((taps[Tap] = pick<Tap % kLanes, 1>(load(from), load(from + kLanes))), ...);
  } else {
    ((taps[Tap] = load(from + Tap)), ...);
  }
  Vec sum = ssim_tap(kSsimHalo / 2) * taps[kSsimHalo / 2];
  PYFUSE_UNROLL
  for (int i = 0; i < kSsimHalo / 2; ++i) sum += ssim_tap(i) * (taps[i] + taps[kSsimHalo - i]);
  return sum;
}

PYFUSE_INLINE Vec blur_across(const float* from) { return blur_across(from, std::make_index_sequence<kSsimTaps>()); }

// kRowsAtOnce rows of vertical means, each from eleven rows of `in`.
void blur_down(const float* in, int width, float* out) {
  for (int x = 0; x < width; x += kLanes) {
    Vec sums[kRowsAtOnce] = {};
    PYFUSE_UNROLL
    for (int row = 0; row < kRowsAtOnce + kSsimHalo; ++row) {
      const Vec value = load(in + row * kPitch + x);
      PYFUSE_UNROLL
      for (int i = 0; i < kSsimTaps; ++i) {
        if (row - i >= 0 && row - i < kRowsAtOnce) sums[row - i] += ssim_tap(i) * value;
      }
    }
    for (int row = 0; row < kRowsAtOnce; ++row) store(out + row * kPitch + x, sums[row]);
  }
}

template <class Op>
class Tile {
 public:
  Tile(Scratch& scratch, const typename Op::In& in, const typename Op::Out& out, const Context& context)
      : in_(in),
        out_(out),
        context_(context),
        products_(scratch.take<float>(kMoments * kTileSize)),
        grads_(scratch.take<float>(kSsimGrads * kTileSize)),
        strip_(scratch.take<float>(kMoments * kStripSize)) {}

  // Scores the windows whose top left corner is in the patch, and writes the gradients of the patch's pixels.
  double run(const Patch& patch) {
    const bool with_grads = out_.grad[0] || out_.grad[Op::kGrads - 1];
    const int margin = with_grads ? kSsimHalo : 0;
    const Patch windows{patch.image, patch.top - margin, patch.left - margin, patch.height + margin,
                        patch.width + margin};
    load_products(windows);
    const double total = score(windows, margin);
    if (with_grads) write_grads(patch);
    return total;
  }

 private:
  using Terms = SsimTerms<Op>;
  static constexpr int kMoments = Terms::kMoments, kStripSize = kRowsAtOnce * kPitch;

  // Calls `body(y, x, means)` for each vector of window means of the first `Count` maps.
  template <int Count, class Body>
  PYFUSE_INLINE void for_each_mean(const float* maps, int height, int width, Body body) {
    float* strip = strip_;
    for (int top = 0; top < height; top += kRowsAtOnce) {
      for (int i = 0; i < Count; ++i)
        blur_down(maps + i * kTileSize + top * kPitch, width + kSsimHalo, strip + i * kStripSize);
      for (int y = top; y < std::min(top + kRowsAtOnce, height); ++y) {
        for (int x = 0; x < width; x += kLanes) {
          Vec means[Count];
          PYFUSE_UNROLL
          for (int i = 0; i < Count; ++i) means[i] = blur_across(strip + i * kStripSize + (y - top) * kPitch + x);
          body(y, x, means);
        }
      }
    }
  }

  void load_products(const Patch& windows) {
    const int height = windows.height + kSsimHalo, width = windows.width + kSsimHalo;
    float* products = products_;
    Vec offsets[Op::kImages];
    for (int i = 0; i < Op::kImages; ++i) {
      const Plane plane(in_.image[i], windows.image);
      float* image = products + i * kTileSize;
      for (int y = 0; y < height; ++y) plane.read_padded(windows.top + y, windows.left, width, image + y * kPitch);
      Vec diagonal{};  // any value near the tile's mean will do
      for (int lane = 0; lane < kLanes; ++lane)
        diagonal[lane] = image[lane * height / kLanes * kPitch + lane * width / kLanes];
      offsets_[i] = offsets[i] = splat(sum_lanes(diagonal) / kLanes);
    }
    for (int y = 0; y < height; ++y) {
      for (int at = y * kPitch; at < y * kPitch + width; at += kLanes) {
        Vec pixel[Op::kImages], product[kMoments];
        for (int i = 0; i < Op::kImages; ++i) pixel[i] = load(products + i * kTileSize + at) - offsets[i];
        Terms::products(pixel, product);
        for (int i = 0; i < kMoments; ++i) store(products + i * kTileSize + at, product[i]);
      }
    }
  }

  double score(const Patch& windows, int margin) {
    const Index rows = in_.image[0].height() - kSsimHalo, columns = in_.image[0].width() - kSsimHalo;
    const int first = int(std::max<Index>(-windows.left, 0)),
              last = int(std::min<Index>(windows.width, columns - windows.left));
    const typename Op::In in = in_;  // a copy, which the stores below cannot alias
    float* grads = grads_;
    Vec sum{};
    for_each_mean<kMoments>(products_, windows.height, windows.width, [&](int y, int x, const Vec* moments) {
      Vec grad[kSsimGrads];
      const Vec value = Terms::score(moments, offsets_, in, grad);
      const bool valid_row = windows.top + y >= 0 && windows.top + y < rows;
      const Ints column = lane_numbers() + x, valid = (column >= first) & (column < (valid_row ? last : 0));
      if (y >= margin) sum += valid & (column >= margin) ? value : Vec{};
      for (int i = 0; margin && i < kSsimGrads; ++i)
        store(grads + i * kTileSize + y * kPitch + x, valid ? grad[i] : Vec{});
    });
    return sum_lanes(sum);
  }

  void write_grads(const Patch& patch) {
    const Plane first(out_.grad[0] ? out_.grad[0] : out_.grad[Op::kGrads - 1], patch.image);
    const float scale = 1 / float((first.height - kSsimHalo) * (first.width - kSsimHalo));
    const float* pixels = products_ + kSsimHalo * (kPitch + 1);
    float* corners[Op::kGrads];
    for (int i = 0; i < Op::kGrads; ++i) {
      corners[i] =
          out_.grad[i] ? Plane(out_.grad[i], patch.image).data + patch.top * first.width + patch.left : nullptr;
    }
    for_each_mean<kSsimGrads>(grads_, patch.height, patch.width, [&](int y, int x, const Vec* grad) {
      Vec pixel[Op::kImages];
      for (int i = 0; i < Op::kImages; ++i) pixel[i] = load(pixels + i * kTileSize + y * kPitch + x);
      PYFUSE_UNROLL
      for (int i = 0; i < Op::kGrads; ++i) {
        if (corners[i])
          store(corners[i] + y * first.width + x, Terms::pixel_grad(i, pixel, grad) * scale, patch.width - x);
      }
    });
  }

  const typename Op::In& in_;
  const typename Op::Out& out_;
  const Context& context_;
  float *products_, *grads_, *strip_;
  Vec offsets_[Op::kImages] = {};
};

// The side of equal tiles, no longer than `max_side`, that cover `length`.
int even_side(Index length, int max_side, int multiple) {
  const Index tiles = ceil_div(length, max_side);
  return round_up(int((length + tiles - 1) / tiles), multiple);
}

template <class Op>
void run(const typename Op::In& in, const typename Op::Out& out, const Context& context) {
  Scratch scratch;
  const Index height = in.image[0].height(), width = in.image[0].width();
  const Grid grid{plane_count(in.image[0]), height, width, even_side(height, kMaxHeight, 1),
                  even_side(width, kMaxWidth, kLanes)};
  double* sums = scratch.take<double>(grid.count());
  auto workers = scratch.per_thread(context.threads, [&] { return Tile<Op>(scratch, in, out, context); });
  parallel_for(context.threads, grid.count(),
               [&](Index item, int thread) { sums[item] = workers[thread].run(grid[item]); });
  store_plane_means(out.mean, grid, sums, (height - kSsimHalo) * (width - kSsimHalo));
}

}  // namespace

void forward(const Ssim::In& in, const Ssim::Out& out, const Context& context) { run<Ssim>(in, out, context); }

void forward(const SelectedSsim::In& in, const SelectedSsim::Out& out, const Context& context) {
  run<SelectedSsim>(in, out, context);
}

}  // namespace pyfuse::PYFUSE_ISA
