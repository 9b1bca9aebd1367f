// VIF, SSIM and MEF-SSIM. Every moment is summed down into shared memory, then across into registers, and scored.
// Tile   16x16 windows, which cover up to 32x32 pixels of all three images.
// Bytes  per pixel: 3 for 8-bit images, 24 for doubles.
// Flops  per window, in float64: about 600 for SSIM, 1,200 for VIF's finest scale and for MEF-SSIM.
// Limit  instruction issue, with shared memory three quarters as busy; float64 rate on cards with few such units.
#include "common/window_terms.h"
#include "cuda/samples.h"

namespace pyfuse::cuda {
namespace {

template <class Terms>
__global__ void __launch_bounds__(kThreads, 1)
    window_sums(const __grid_constant__ typename Terms::In in, const Grid grid, const __grid_constant__ WindowTaps taps,
                double* parts) {
  constexpr int kMoments = Terms::kMoments;
  const int side = kMetricSide + taps.count - 1, strip = kMetricSide * side;
  double *tile = reinterpret_cast<double*>(shared_memory()), *columns = tile + 3 * side * side;
  const Patch patch = grid[blockIdx.x];
  const auto include = [&](double* moments, int m, int k, double value) {
    moments[m] += m < Terms::kWeighted ? taps.at[k] * value : value;
  };
  copy_samples(in.images, patch.image, {patch.rect.top, patch.rect.left, side, side}, 1, tile);
  __syncthreads();
  for (int at = thread_number(); at < strip; at += kThreads) {
    double moments[kMoments] = {}, products[kMoments];
    for (int k = 0; k < taps.count; ++k) {
      const double *first = tile + at + k * side, pixel[] = {first[0], first[side * side], first[2 * side * side]};
      Terms::products(pixel, products);
      PYFUSE_UNROLL
      for (int m = 0; m < kMoments; ++m) include(moments, m, k, products[m]);
    }
    PYFUSE_UNROLL
    for (int m = 0; m < kMoments; ++m) columns[m * strip + at] = moments[m];
  }
  __syncthreads();
  const int row = thread_number() / kMetricSide, column = thread_number() % kMetricSide;
  double moments[kMoments] = {}, terms[Terms::kSums];
  for (int k = 0; k < taps.count; ++k) {
    PYFUSE_UNROLL
    for (int m = 0; m < kMoments; ++m) include(moments, m, k, columns[m * strip + row * side + column + k]);
  }
  Terms::score(moments, in, terms);
  PYFUSE_UNROLL
  for (double& term : terms) term = Terms::kLogarithms ? log_of(term) + 0. * term : term;
  __syncthreads();
  write_term_parts(terms, grid.holds(patch.rect.top + row, patch.rect.left + column), columns, parts);
}

template <class Terms>
void run(const typename Terms::In& in, const Array& sums, const Context& context) {
  const Array& images = in.images;
  const WindowTaps taps = Terms::taps(in);
  const int halo = taps.count - 1, side = kMetricSide + halo;
  const Grid grid{images.batch(), int(images.height()) - halo, int(images.width()) - halo, kMetricSide, kMetricSide};
  const int bytes = side * (3 * side + Terms::kMoments * kMetricSide) * int(sizeof(double));
  double* parts = context.workspace<double>(grid.count() * Terms::kSums);
  launch(window_sums<Terms>, {grid.count()}, bytes, context, in, grid, taps, parts);
  add_parts(parts, grid.images, grid.per_image(), Terms::kSums, DoubleSink{sums}, context);
}

}  // namespace

void forward(const VifSums::In& in, const VifSums::Out& out, const Context& context) {
  (in.capped ? run<VifTerms<true>> : run<VifTerms<false>>)(in, out.sums, context);
}

void forward(const SsimSums::In& in, const SsimSums::Out& out, const Context& context) {
  run<SourceSsimTerms>(in, out.sums, context);
}

void forward(const MefSsimSum::In& in, const MefSsimSum::Out& out, const Context& context) {
  run<MefSsimTerms>(in, out.sums, context);
}

}  // namespace pyfuse::cuda
