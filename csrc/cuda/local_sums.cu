// The metrics over 3x3 windows: SF, AG, EI, Qabf and Nabf together; and FMI.
// Tile   16x16 pixels with a halo of 1, of all three images.
// Bytes  per pixel: 3 for 8-bit images, 24 for doubles.
// Flops  per pixel, in float64: about 1,050 for Qabf and Nabf together, and 6,700 for FMI.
// Limit  instruction issue, since only 30% of the instructions are float64; float64 rate on cards with few such units.
#include "common/fmi_terms.h"
#include "cuda/samples.h"

namespace pyfuse::cuda {
namespace {

constexpr int kPitch = kMetricSide + 2, kTileSize = kPitch * kPitch;

template <class Op>
__global__ void __launch_bounds__(kThreads, 1)
    local_sums(const __grid_constant__ typename Op::In in, const Grid grid, double divisor, double* parts) {
  double* tile = reinterpret_cast<double*>(shared_memory());
  const Patch patch = grid[blockIdx.x];
  copy_samples(in.images, patch.image, patch.rect.grown(1, 1), divisor, tile);
  __syncthreads();
  const int row = thread_number() / kMetricSide, column = thread_number() % kMetricSide, y = patch.rect.top + row,
            x = patch.rect.left + column;
  Window<double> windows[3];
  PYFUSE_UNROLL
  for (int i = 0; i < 3; ++i)
    windows[i] = window_around(tile + i * kTileSize + (row + 1) * kPitch + column + 1, kPitch);
  double terms[Op::kSums] = {};
  local_terms(in, windows, Overhang<bool>{y == 0, y == grid.height - 1, x == 0, x == grid.width - 1}, terms);
  write_term_parts(terms, grid.holds(y, x), tile + 3 * kTileSize, parts);
}

template <class Op>
void run(const typename Op::In& in, const Array& sums, double divisor, const Context& context) {
  const Array& images = in.images;
  const Grid grid{images.batch(), int(images.height()), int(images.width()), kMetricSide, kMetricSide};
  double* parts = context.workspace<double>(grid.count() * Op::kSums);
  launch(local_sums<Op>, {grid.count()}, (3 * kTileSize + Op::kSums * kThreads) * sizeof(double), context, in, grid,
         divisor, parts);
  add_parts(parts, grid.images, grid.per_image(), Op::kSums, DoubleSink{sums}, context);
}

}  // namespace

void forward(const GradientSums::In& in, const GradientSums::Out& out, const Context& context) {
  run<GradientSums>(in, out.sums, in.divisor, context);
}

void forward(const FmiSum::In& in, const FmiSum::Out& out, const Context& context) {
  run<FmiSum>(in, out.sums, 1, context);
}

}  // namespace pyfuse::cuda
