// VIF, SSIM and MEF-SSIM. Each column of vectors is summed across as the images' products are formed, and
// then down and scored while its last rows are still in L1. Taps are symmetric, so pairs share a multiplication.
#include "common/window_terms.h"
#include "cpu/samples.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

constexpr int kHeight = 120, kWidth = 64, kMaxRows = kHeight + WindowTaps::kMax - 1;
constexpr int kRowsPerSum = 16;  // few enough that a product of scores cannot overflow
constexpr int kPitch = kWidth + WindowTaps::kMax - 1 + 8, kTileSize = kMaxRows * kPitch;

// `read(k, values)` gives every moment's value under tap k.
template <class Terms, class Read>
PYFUSE_INLINE void sum_under(const WindowTaps& taps, Read read, Doubles* sums) {
  const auto weighted = [&](int m, int k, Doubles value) { return m < Terms::kWeighted ? taps.at[k] * value : value; };
  const int middle = taps.count / 2;
  Doubles first[Terms::kMoments], second[Terms::kMoments];
  read(middle, first);
  PYFUSE_UNROLL
  for (int m = 0; m < Terms::kMoments; ++m) sums[m] = weighted(m, middle, first[m]);
  for (int k = 0; k < middle; ++k) {
    read(k, first), read(2 * middle - k, second);
    PYFUSE_UNROLL
    for (int m = 0; m < Terms::kMoments; ++m) sums[m] += weighted(m, k, first[m] + second[m]);
  }
}

template <class Terms>
void run(const typename Terms::In& shared_in, const Array& totals, const Context& context) {
  constexpr int kMoments = Terms::kMoments;
  Scratch scratch;
  const Array& images = shared_in.images;
  const WindowTaps shared_taps = Terms::taps(shared_in);
  const Grid grid{images.batch(), images.height() - shared_taps.count + 1, images.width() - shared_taps.count + 1,
                  kHeight, kWidth};
  const auto buffers = scratch.per_thread(
      context.threads, [&] { return scratch.take<double>(3 * kTileSize + kMaxRows * kMoments * kDoubles); });
  sum_patches<Terms::kSums>(scratch, grid, context.threads, totals, [&](const Patch& patch, int thread, Doubles* sums) {
    // A copy, since the first thread keeps writing to the stack around the original.
    const WindowTaps taps = shared_taps;
    const int halo = taps.count - 1;
    const typename Terms::In in = shared_in;
    double *tile = buffers[thread], *column = tile + 3 * kTileSize;
    for (int i = 0; i < 3; ++i) {
      for (int y = 0; y < patch.height + halo; ++y)
        read_samples(images, patch.image, i, patch.top + y, patch.left, patch.width + halo,
                     tile + i * kTileSize + y * kPitch);
    }
    for (int x = 0; x < patch.width; x += kDoubles) {
      const LaneMask real = columns_from(x) < double(patch.width);
      Doubles pending[Terms::kSums];
      std::fill_n(pending, Terms::kSums, constant<Doubles>(Terms::kLogarithms));
      for (int y = 0; y < patch.height + halo; ++y) {
        Doubles moments[kMoments], terms[Terms::kSums];
        const auto form = [&, at = tile + y * kPitch + x](int k, Doubles* products) {
          const Doubles pixel[] = {load(at + k), load(at + kTileSize + k), load(at + 2 * kTileSize + k)};
          Terms::products(pixel, products);
        };
        sum_under<Terms>(taps, form, moments);
        PYFUSE_UNROLL
        for (int m = 0; m < kMoments; ++m) store(column + (y * kMoments + m) * kDoubles, moments[m]);
        if (y < halo) continue;
        const auto recall = [&, top = column + (y - halo) * kMoments * kDoubles](int k, Doubles* values) {
          PYFUSE_UNROLL
          for (int m = 0; m < kMoments; ++m) values[m] = load(top + (k * kMoments + m) * kDoubles);
        };
        sum_under<Terms>(taps, recall, moments);
        Terms::score(moments, in, terms);
        PYFUSE_UNROLL
        for (int i = 0; i < Terms::kSums; ++i)
          pending[i] = Terms::kLogarithms ? pending[i] * terms[i] : pending[i] + terms[i];
        if (y % kRowsPerSum != 0 && y + 1 < patch.height + halo) continue;
        PYFUSE_UNROLL
        for (int i = 0; i < Terms::kSums; ++i) {
          sums[i] += !real ? Doubles{} : Terms::kLogarithms ? log_of(pending[i]) + 0. * pending[i] : pending[i];
          pending[i] = constant<Doubles>(Terms::kLogarithms);
        }
      }
    }
  });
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

}  // namespace pyfuse::PYFUSE_ISA
