// SSIM and its slopes in one launch, with no moment or derivative map in global memory.
// Tile   32x32 pixels, which lie in 42x42 windows, which cover 52x52 pixels. Each map in turn is blurred across into
//        shared memory and down into registers; a thread takes a run of outputs, which share their loads.
// Bytes  per pixel: 4 for each image, and 4 for each slope.
// Flops  about 650 per pixel with both slopes, halos included, so 40 per byte. The selected form needs 1,000.
// Limit  instruction issue: FMAs, and one shared-memory access for every three of them.
#include "common/ssim_terms.h"
#include "cuda/patches.h"
#include "cuda/reduce.h"

namespace pyfuse::cuda {
namespace {

constexpr int kSide = 32, kWindows = kSide + kSsimReach, kCovered = kWindows + kSsimReach;
constexpr int kImagePitch = kCovered + 1, kPitch = kWindows + 1;  // odd, so that a column spans all banks
constexpr int kWindowRun = 7, kPixelRun = 4;

template <class Op>
struct Shared {
  float images[Op::kImages][kCovered * kImagePitch], across[kCovered * kPitch], slope[kWindows * kPitch], spare[kWarps];
};

template <int Run, class Input>
PYFUSE_DEVICE void blur(Input input, float (&means)[Run]) {
  PYFUSE_UNROLL
  for (int i = 0; i < Run; ++i) means[i] = 0;
  PYFUSE_UNROLL
  for (int j = 0; j < Run + kSsimReach; ++j) {
    const float value = input(j);
    PYFUSE_UNROLL
    for (int i = 0; i < Run; ++i) {
      if (j - i >= 0 && j - i < kSsimTaps) means[i] += ssim_tap(j - i) * value;
    }
  }
}

// The window means of `input(y, x)` over Side x Side places. Thread t gets a run down column t % Side.
template <int Side, int Run, class Input>
PYFUSE_DEVICE void window_means(Input input, float* across, float (&means)[Run]) {
  constexpr int kRows = Side + kSsimReach;
  PYFUSE_KEEP_LOOP
  for (int task = thread_number(); task < kRows * (Side / Run); task += kThreads) {
    const int y = task % kRows, left = task / kRows * Run;
    blur([&](int j) { return input(y, left + j); }, means);
    PYFUSE_UNROLL
    for (int i = 0; i < Run; ++i) across[y * kPitch + left + i] = means[i];
  }
  __syncthreads();
  const float* column = across + least(thread_number() / Side * Run, Side - Run) * kPitch + thread_number() % Side;
  blur([&](int j) { return column[j * kPitch]; }, means);
  __syncthreads();
}

template <class Op>
__global__ void __launch_bounds__(kThreads, 2)
    ssim(const __grid_constant__ typename Op::In in, const __grid_constant__ typename Op::Out out, const Grid grid,
         float* parts) {
  using Terms = SsimTerms<Op>;
  Shared<Op>& shared = *reinterpret_cast<Shared<Op>*>(shared_memory());
  const Patch patch = grid[blockIdx.x];
  const Rect own = patch.rect, covered = own.grown(kSsimReach, kSsimReach);
  const auto read_pixel = [&](int y, int x, float (&pixel)[Op::kImages]) {
    PYFUSE_UNROLL
    for (int i = 0; i < Op::kImages; ++i) pixel[i] = shared.images[i][y * kImagePitch + x];
  };
  float offsets[Op::kImages];
  PYFUSE_UNROLL
  for (int i = 0; i < Op::kImages; ++i) {
    const Plane plane(in.image[i], patch.image);
    offsets[i] = sum_over_lanes(plane.padded(own.top + lane_number(), own.left + lane_number())) / kWarpSize;
    plane.copy(covered, shared.images[i], kImagePitch, offsets[i]);
  }
  __syncthreads();

  float moments[Terms::kMoments][kWindowRun];
  PYFUSE_UNROLL
  for (int m = 0; m < Terms::kMoments; ++m) {
    const auto product = [&](int y, int x) {
      float pixel[Op::kImages], products[Terms::kMoments];
      read_pixel(y, x, pixel);
      Terms::products(pixel, products);
      return products[m];
    };
    window_means<kWindows>(product, shared.across, moments[m]);
  }

  // A window is named by its top left corner, and scored by the patch that holds that corner.
  const int window_top = thread_number() / kWindows * kWindowRun, window_x = thread_number() % kWindows;
  float slopes[kWindowRun][kSsimSlopes], sum = 0;
  PYFUSE_UNROLL
  for (int i = 0; i < kWindowRun; ++i) {
    float moment[Terms::kMoments];
    PYFUSE_UNROLL
    for (int m = 0; m < Terms::kMoments; ++m) moment[m] = moments[m][i];
    const float value = Terms::score(moment, offsets, in, slopes[i]);
    const int y = covered.top + window_top + i, x = covered.left + window_x;
    const bool valid = window_top < kWindows && grid.holds(y, x) && grid.holds(y + kSsimReach, x + kSsimReach);
    if (valid && y >= own.top && x >= own.left) sum += value;
    PYFUSE_UNROLL
    for (int k = 0; k < kSsimSlopes; ++k) slopes[i][k] = valid ? slopes[i][k] : 0.f;
  }
  sum = sum_over_block(sum, shared.spare);
  if (thread_number() == 0) parts[blockIdx.x] = sum;
  if (!out.slope[0] && !out.slope[Op::kSlopes - 1]) return;

  float gathered[kSsimSlopes][kPixelRun];
  PYFUSE_UNROLL
  for (int k = 0; k < kSsimSlopes; ++k) {
    PYFUSE_UNROLL
    for (int i = 0; i < kWindowRun; ++i) {
      if (window_top < kWindows) shared.slope[(window_top + i) * kPitch + window_x] = slopes[i][k];
    }
    __syncthreads();
    window_means<kSide>([&](int y, int x) { return shared.slope[y * kPitch + x]; }, shared.across, gathered[k]);
  }
  const float scale = 1 / (float(grid.height - kSsimReach) * float(grid.width - kSsimReach));
  PYFUSE_UNROLL
  for (int image = 0; image < Op::kSlopes; ++image) {
    if (!out.slope[image]) continue;
    const Plane plane(out.slope[image], patch.image);
    PYFUSE_UNROLL
    for (int i = 0; i < kPixelRun; ++i) {
      const int y = warp_number() * kPixelRun + i, x = lane_number();
      const float slope[kSsimSlopes] = {gathered[0][i], gathered[1][i], gathered[2][i], gathered[3][i]};
      float pixel[Op::kImages];
      read_pixel(y + kSsimReach, x + kSsimReach, pixel);
      if (grid.holds(own.top + y, own.left + x))
        plane.set(own.top + y, own.left + x, Terms::pixel_slope(image, pixel, slope) * scale);
    }
  }
}

template <class Op>
void run(const typename Op::In& in, const typename Op::Out& out, const Context& context) {
  const Grid grid = plane_grid(in.image[0], kSide);
  const float windows = float(grid.height - kSsimReach) * float(grid.width - kSsimReach);
  float* parts = context.workspace(grid.count());
  launch(ssim<Op>, {grid.count()}, sizeof(Shared<Op>), context, in, out, grid, parts);
  add_parts(parts, grid.images, grid.per_image(), 1, DenseSink{out.mean, 1, 1 / windows}, context);
}

}  // namespace

void forward(const Ssim::In& in, const Ssim::Out& out, const Context& context) { run<Ssim>(in, out, context); }

void forward(const SelectedSsim::In& in, const SelectedSsim::Out& out, const Context& context) {
  run<SelectedSsim>(in, out, context);
}

}  // namespace pyfuse::cuda
