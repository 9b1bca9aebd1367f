// SSIM and its gradients in one launch, with no moment or derivative map in global memory.
// Tile   32x32 pixels, which lie in 42x42 windows, which cover 52x52 pixels. The products are blurred down as they are
//        loaded, and across; the windows' gradients are blurred across and down. Four maps at a time pass through one
//        buffer of 36 KiB, and a thread takes a run of outputs, which share their loads.
// Bytes  per pixel: 4 for each image, and 4 for each gradient. With the halo, the caches serve 3.25 times each image.
// Flops  about 760 per pixel with both gradients, halos included, so 47 per byte. The selected form needs 1,150.
// Limit  instruction issue: 19 warp instructions a pixel, or 27 in the selected form. About 70% are arithmetic.
#include "common/ssim_terms.h"
#include "cuda/patches.h"
#include "cuda/stream.h"

namespace pyfuse::cuda {
namespace {

constexpr int kSide = 32, kWindows = kSide + kSsimHalo, kCovered = kWindows + kSsimHalo;
constexpr int kLoaded = 2 * kWarpSize;  // columns: the covered ones, widened to whole sectors
constexpr int kPitch = kCovered + 1;    // odd, so that a column spans all banks
constexpr int kMaps = 4;

// The outputs that a thread takes in each of the four blurs, which lets the block do each in one round.
constexpr int kProductRun = 11, kWindowRun = 7, kGradRun = 8, kPixelRun = 4;
constexpr int kRows = kThreads / kLoaded * kProductRun;
static_assert(kRows >= kWindows && kWindows * (kWindows / kWindowRun) <= kThreads && kWarps * kPixelRun == kSide);
static_assert(kSsimGrads == kMaps);

// One place in four maps.
struct alignas(16) Quad {
  float map[kMaps];
};

struct Shared {
  Quad tile[kRows * kPitch];
  float spare[kWarps];
};

template <class Op>
struct Job {
  typename Op::In in;  // its images are contiguous float32
  typename Op::Out out;
  Grid grid;
  float per_window;
  float* parts;
};

template <int Run, class Input>
PYFUSE_DEVICE void blur(Input input, Quad (&means)[Run]) {
  PYFUSE_UNROLL
  for (int j = 0; j < Run + kSsimHalo; ++j) {
    const Quad value = input(j);
    PYFUSE_UNROLL
    for (int i = 0; i < Run; ++i) {
      if (j < i || j - i >= kSsimTaps) continue;
      PYFUSE_UNROLL
      for (int m = 0; m < kMaps; ++m)
        means[i].map[m] = j == i ? ssim_tap(0) * value.map[m] : fmaf(ssim_tap(j - i), value.map[m], means[i].map[m]);
    }
  }
}

template <int Run>
PYFUSE_DEVICE void store_run(const Quad (&run)[Run], Quad* to, int step) {
  PYFUSE_UNROLL
  for (int i = 0; i < Run; ++i) to[i * step] = run[i];
}

// One plane of each image, less an offset near its mean over the patch.
template <int Images>
struct Pixels {
  const float* planes[Images];
  float offsets[Images];
  unsigned width, last;

  PYFUSE_DEVICE Pixels(const Array (&images)[Images], const Grid& grid, const Patch& patch)
      : width(grid.width), last(grid.height * grid.width - 1) {
    constexpr int kSampledRows = 4, kApart = kSide / kSampledRows;
    const int x = minimum(patch.rect.left + lane_number(), grid.width - 1);
    PYFUSE_UNROLL
    for (int i = 0; i < Images; ++i) {
      planes[i] = plane<Fp32>(images[i], patch.image);
      float sum = 0;
      PYFUSE_UNROLL
      for (int y = kApart / 2; y < kSide; y += kApart)
        sum += planes[i][minimum(patch.rect.top + y, grid.height - 1) * width + x];
      offsets[i] = sum_over_lanes(sum) / (kSampledRows * kWarpSize);
    }
  }

  // A place outside the image gives some other pixel. Only windows that are discarded hold such a place.
  PYFUSE_DEVICE void read(int y, int x, float (&pixel)[Images]) const {
    const unsigned index = minimum(y * width + x, last);
    PYFUSE_UNROLL
    for (int i = 0; i < Images; ++i) pixel[i] = planes[i][index] - offsets[i];
  }
};

// The product that is blurred in a given turn. The selected form orders them so that each four need only two images.
template <class Op>
PYFUSE_DEVICE constexpr int product_in(int turn) {
  constexpr int kSelected[] = {0, 1, 4, 6, 2, 3, 5, 7};
  return std::is_same_v<Op, SelectedSsim> ? kSelected[turn] : turn;
}

// The products of turns `first` to `first + kMaps`, blurred down into the tile: windows' rows by pixels' columns.
template <class Op>
PYFUSE_DEVICE void blur_products(const Pixels<Op::kImages>& pixels, const Rect& covered, int first, Quad* tile) {
  const int top = thread_number() / kLoaded * kProductRun, x = thread_number() % kLoaded - (kLoaded - kCovered) / 2;
  int column = covered.left + x;
  asm volatile("" : "+r"(column));  // or a second call would reuse the addresses, which do not fit in registers
  const auto product = [&](int j) {
    float pixel[Op::kImages], all[SsimTerms<Op>::kMoments];
    pixels.read(covered.top + top + j, column, pixel);
    SsimTerms<Op>::products(pixel, all);
    Quad four;
    PYFUSE_UNROLL
    for (int m = 0; m < kMaps; ++m) four.map[m] = all[product_in<Op>(first + m)];
    return four;
  };
  Quad means[kProductRun];
  blur(product, means);
  if (x >= 0 && x < kCovered) store_run(means, tile + top * kPitch + x, kPitch);
}

template <class Op>
__global__ void __launch_bounds__(kThreads, 2) ssim(const __grid_constant__ Job<Op> job) {
  using Terms = SsimTerms<Op>;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Grid& grid = job.grid;
  const Patch patch = grid[blockIdx.x];
  const Rect own = patch.rect, covered = own.grown(kSsimHalo, kSsimHalo);
  const Pixels<Op::kImages> pixels(job.in.image, grid, patch);

  // In both blurs across, a thread takes one run of this row. The few threads past the last run repeat it.
  const int row = thread_number() % kWindows, run = thread_number() / kWindows;
  const int left = minimum(run * kWindowRun, kWindows - kWindowRun);
  Quad* const windows = shared.tile + row * kPitch + left;
  Quad moments[Terms::kMoments / kMaps][kWindowRun];
  PYFUSE_UNROLL
  for (int first = 0; first < Terms::kMoments; first += kMaps) {
    if (first) __syncthreads();  // the last products have been read
    blur_products<Op>(pixels, covered, first, shared.tile);
    __syncthreads();
    blur([&](int j) { return windows[j]; }, moments[first / kMaps]);
  }

  // A window is named by its top left corner, and scored by the patch that holds that corner.
  const bool has_windows = run < kWindows / kWindowRun;
  const bool valid_row = has_windows && unsigned(covered.top + row) < unsigned(grid.height - kSsimHalo);
  Quad grads[kWindowRun];
  float sum = 0;
  PYFUSE_UNROLL
  for (int i = 0; i < kWindowRun; ++i) {
    float moment[Terms::kMoments];
    PYFUSE_UNROLL
    for (int m = 0; m < Terms::kMoments; ++m) moment[product_in<Op>(m)] = moments[m / kMaps][i].map[m % kMaps];
    const float value = Terms::score(moment, pixels.offsets, job.in, grads[i].map);
    const bool valid = valid_row && unsigned(covered.left + left + i) < unsigned(grid.width - kSsimHalo);
    if (valid && row >= kSsimHalo && left + i >= kSsimHalo) sum += value;
    if (!valid) grads[i] = {};
  }
  sum = sum_over_block(sum, shared.spare);  // whose barrier also frees the tile
  if (thread_number() == 0) job.parts[blockIdx.x] = sum;
  if (!job.out.grad[0] && !job.out.grad[Op::kGrads - 1]) return;

  if (has_windows) store_run(grads, windows, 1);
  __syncthreads();
  Quad across[kGradRun], *const line = shared.tile + row * kPitch + run * kGradRun;
  if (run < kSide / kGradRun) blur([&](int j) { return line[j]; }, across);
  __syncthreads();  // the gradients have been read
  if (run < kSide / kGradRun) store_run(across, line, 1);
  __syncthreads();
  const int top = warp_number() * kPixelRun, y = own.top + top, x = own.left + lane_number();
  Quad gathered[kPixelRun];
  blur([&](int j) { return shared.tile[(top + j) * kPitch + lane_number()]; }, gathered);
  float pixel[kPixelRun][Op::kImages];
  PYFUSE_UNROLL
  for (int i = 0; i < kPixelRun; ++i) pixels.read(y + i, x, pixel[i]);
  PYFUSE_UNROLL
  for (int image = 0; image < Op::kGrads; ++image) {
    if (!job.out.grad[image] || x >= grid.width) continue;
    float* grad = plane<Fp32>(job.out.grad[image], patch.image);
    PYFUSE_UNROLL
    for (int i = 0; i < kPixelRun; ++i) {
      if (y + i < grid.height)
        grad[(y + i) * grid.width + x] = Terms::pixel_grad(image, pixel[i], gathered[i].map) * job.per_window;
    }
  }
}

template <class Op>
void run(typename Op::In in, const typename Op::Out& out, const Context& context) {
  for (Array& image : in.image) image = Dense(Type::kFloat32, context).planes(image);
  const Grid grid = plane_grid(in.image[0], kSide);
  const float per_window = 1 / (float(grid.height - kSsimHalo) * float(grid.width - kSsimHalo));
  float* parts = context.workspace(grid.count());
  launch(ssim<Op>, {grid.count()}, sizeof(Shared), context, Job<Op>{in, out, grid, per_window, parts});
  add_parts(parts, grid.images, grid.per_image(), 1, DenseSink{out.mean, 1, per_window}, context);
}

}  // namespace

void forward(const Ssim::In& in, const Ssim::Out& out, const Context& context) { run<Ssim>(in, out, context); }

void forward(const SelectedSsim::In& in, const SelectedSsim::Out& out, const Context& context) {
  run<SelectedSsim>(in, out, context);
}

}  // namespace pyfuse::cuda
