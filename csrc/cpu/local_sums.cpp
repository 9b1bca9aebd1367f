// The metrics over 3x3 windows (SF, AG, EI, Qabf and Nabf together; and FMI), in one pass through rings of three rows.
#include "common/fmi_terms.h"
#include "cpu/samples.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

constexpr int kBandHeight = 24;

// Fixed `Parts` let the compiler drop the others.
template <class Op, int Parts = 0>
void run(const typename Op::In& shared_in, const Array& totals, double divisor, const Context& context) {
  Scratch scratch;
  const Array& images = shared_in.images;
  const Index height = images.height(), width = images.width(), pitch = round_up(width, kDoubles) + 2 * kDoubles;
  const Grid grid{images.batch(), height, width, kBandHeight, int(width)};
  const auto rings = scratch.per_thread(context.threads, [&] { return scratch.zeros<double>(9 * pitch); });
  sum_patches<Op::kSums>(scratch, grid, context.threads, totals, [&](const Patch& patch, int thread, Doubles* sums) {
    typename Op::In in = shared_in;
    if constexpr (Parts != 0) in.parts = Parts;
    const auto row = [ring = rings[thread], pitch](int image, Index y) {
      return ring + (3 * image + (y + 3) % 3) * pitch + kDoubles;
    };
    const auto read_row = [&](Index y) {
      for (int i = 0; i < 3; ++i) {
        double* to = row(i, y);
        y >= 0 && y < height ? read_samples(images, patch.image, i, y, 0, width, to) : std::fill(to, to + width, 0.);
        for (Index x = 0; divisor != 1 && x < width; x += kDoubles) store(to + x, load(to + x) / divisor);
      }
    };
    read_row(patch.top - 1), read_row(patch.top);
    for (Index y = patch.top; y < patch.top + patch.height; ++y) {
      read_row(y + 1);
      const double* rows[3][3];
      for (int i = 0; i < 9; ++i) rows[i / 3][i % 3] = row(i / 3, y - 1 + i % 3);
      Doubles row_sums[Op::kSums] = {};
      for (Index x = 0; x < width; x += kDoubles) {
        Window<Doubles> windows[3];
        PYFUSE_UNROLL
        for (int i = 0; i < 3; ++i) {
          const double *above = rows[i][0] + x, *middle = rows[i][1] + x, *below = rows[i][2] + x;
          windows[i] = {load(above - 1),  load(above),     load(above + 1), load(middle - 1), load(middle),
                        load(middle + 1), load(below - 1), load(below),     load(below + 1)};
        }
        const Doubles columns = columns_from(x);
        Doubles terms[Op::kSums] = {};
        local_terms(in, windows,
                    Overhang<LaneMask>{y == 0, y == height - 1, columns == 0., columns == double(width - 1)}, terms);
        PYFUSE_UNROLL
        for (int i = 0; i < Op::kSums; ++i) row_sums[i] += columns < double(width) ? terms[i] : Doubles{};
      }
      for (int i = 0; i < Op::kSums; ++i) sums[i] += row_sums[i];
    }
  });
}

}  // namespace

void forward(const GradientSums::In& in, const GradientSums::Out& out, const Context& context) {
  (in.parts == kQabf ? run<GradientSums, kQabf> : run<GradientSums>)(in, out.sums, in.divisor, context);
}

void forward(const FmiSum::In& in, const FmiSum::Out& out, const Context& context) {
  run<FmiSum>(in, out.sums, 1, context);
}

}  // namespace pyfuse::PYFUSE_ISA
