// Saliency as a histogram, a table and a look-up; and the intensity loss with its gradient in one pass.
#include "common/saliency_terms.h"
#include "cpu/planes.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

constexpr int kLevels = Saliency::kLevels, kBandPixels = 1 << 15;

PYFUSE_INLINE Ints levels_of(Vec v) { return __builtin_convertvector(grey_level(v), Ints); }

PYFUSE_INLINE Vec look_up(const float* table, Ints index) {
#if defined(__AVX512F__)
  // Eight permutations and seven blends are several times faster than a gather.
  Vec found[kLevels / 32];
  PYFUSE_UNROLL
  for (int i = 0; i < kLevels / 32; ++i)
    found[i] = _mm512_permutex2var_ps(load(table + 32 * i), __m512i(index), load(table + 32 * i + 16));
  PYFUSE_UNROLL
  for (int half = kLevels / 64; half > 0; half /= 2) {
    PYFUSE_UNROLL
    for (int i = 0; i < half; ++i) found[i] = (index & 32 * half) != 0 ? found[i + half] : found[i];
  }
  return found[0];
#else
  Vec found{};
  for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[index[lane]];
  return found;
#endif
}

void count_levels(const Plane plane, const Patch& patch, Index* counts) {
  constexpr int kCopies = 4, kPiece = 256;  // neighbours often share a level, and would wait on one counter
  uint32_t copies[kCopies][kLevels] = {};
  alignas(Ints) int32_t levels[kPiece];
  for (Index y = patch.top; y < patch.top + patch.height; ++y) {
    for (Index left = 0; left < plane.width; left += kPiece) {
      const int count = int(std::min<Index>(kPiece, plane.width - left));
      for (int x = 0; x < count; x += kLanes) *reinterpret_cast<Ints*>(levels + x) = levels_of(plane.read(y, left + x));
      int x = 0;
      for (; x + kCopies <= count; x += kCopies) {
        for (int copy = 0; copy < kCopies; ++copy) ++copies[copy][levels[x + copy]];
      }
      for (; x < count; ++x) ++copies[0][levels[x]];
    }
  }
  for (const auto& copy : copies) {
    for (int level = 0; level < kLevels; ++level) counts[level] += copy[level];
  }
}

// One table for each plane.
const float* saliency_tables(Scratch& scratch, const Array& image, int threads) {
  // Each band costs a histogram, so these stay large even in a small image.
  const int rows = int(ceil_div(Index{kBandPixels}, int(image.width())));
  const Grid grid{plane_count(image), image.height(), image.width(), rows, int(image.width())};
  Index* counts = scratch.zeros<Index>(grid.count() * kLevels);
  float* tables = scratch.take<float>(grid.images * kLevels);
  parallel_for(threads, grid.count(), [&](Index item, int) {
    count_levels(Plane(image, grid[item].image), grid[item], counts + item * kLevels);
  });
  for (Index plane = 0; plane < grid.images; ++plane) {
    Index* total = counts + plane * grid.per_image() * kLevels;
    for (Index i = kLevels; i < grid.per_image() * kLevels; ++i) total[i % kLevels] += total[i];
    saliency_table(total, tables + plane * kLevels);
  }
  return tables;
}

// `tables` stand in for the saliency maps where there are only three `Images`.
template <int Images>
float intensity_of_band(const Intensity::In& in, const Array& grads, const Patch& patch, const float* const* tables,
                        float floor) {
  const auto plane = [&](int i) { return Plane(in.image[i % Images], patch.image); };
  const Plane images[] = {plane(0), plane(1), plane(2), plane(3), plane(4)};
  const Plane grad = grads ? Plane(grads, patch.image) : images[0];
  const bool with_grad = bool(grads);
  const float scale = 2 / float(in.image[0].pixels());
  Vec sum{};
  for (Index y = patch.top; y < patch.top + patch.height; ++y) {
    for (Index x = 0; x < patch.width; x += kLanes) {
      Vec pixel[Intensity::kImages];
      PYFUSE_UNROLL
      for (int i = 0; i < Intensity::kImages; ++i) {
        pixel[i] =
            i < Images ? images[i].read(y, x) : look_up(tables[i - 3] + patch.image * kLevels, levels_of(pixel[i - 2]));
      }
      const Vec error = intensity_error(pixel, floor);
      sum += first_lanes(patch.width - x) ? error * error : Vec{};
      if (with_grad) grad.write(y, x, error * scale);
    }
  }
  return sum_lanes(sum);
}

}  // namespace

void forward(const Saliency::In& in, const Saliency::Out& out, const Context& context) {
  Scratch scratch;
  const Grid grid = bands(plane_count(in.image), in.image);
  const float* tables = saliency_tables(scratch, in.image, context.threads);
  parallel_for(context.threads, grid.count(), [&](Index item, int) {
    const Patch patch = grid[item];
    const Plane image(in.image, patch.image), saliency(out.saliency, patch.image);
    const float* table = tables + patch.image * kLevels;
    for (Index y = patch.top; y < patch.top + patch.height; ++y) {
      for (Index x = 0; x < image.width; x += kLanes) {
        const Vec value = image.read(y, x);
        saliency.write(y, x, look_up(table, levels_of(value)) + 0.f * value);  // a NaN must show
      }
    }
  });
}

void forward(const Intensity::In& in, const Intensity::Out& out, const Context& context) {
  Scratch scratch;
  const Grid grid = bands(plane_count(in.image[0]), in.image[0]);
  const float* tables[2] = {};
  for (int i = 0; i < 2 && !in.image[3]; ++i) tables[i] = saliency_tables(scratch, in.image[1 + i], context.threads);
  const auto run = in.image[3] ? intensity_of_band<5> : intensity_of_band<3>;
  double* sums = scratch.take<double>(grid.count());
  parallel_for(context.threads, grid.count(),
               [&](Index item, int) { sums[item] = run(in, out.grad[0], grid[item], tables, in.floor); });
  store_plane_means(out.mean, grid, sums, in.image[0].pixels());
}

}  // namespace pyfuse::PYFUSE_ISA
