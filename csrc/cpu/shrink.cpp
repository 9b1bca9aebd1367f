// A separable filter kept at every second row and column. Each row of outputs is filtered down into its even and
// odd columns, and those are filtered across, so no discarded output is computed.
#include "cpu/samples.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

constexpr int kHeight = 64, kWidth = 192, kRows = kRegisters / 8, kVectors = 3, kLead = 2 * (kRows - 1);

// kRows lines of vertical sums, which share their loads. `taps` has kLead zeros on either side.
void filter_down(const double* tile, Index pitch, const double* taps, int count, Index length, double* lines) {
  for (Index x = 0; x < length; x += kVectors * kDoubles) {
    Doubles sums[kRows][kVectors] = {};
    for (int k = 0; k < count + kLead; ++k) {
      PYFUSE_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i / kVectors][i % kVectors] +=
            taps[k - i / kVectors * 2] * load(tile + k * pitch + x + i % kVectors * kDoubles);
      }
    }
    PYFUSE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      store(lines + i / kVectors * pitch + x + i % kVectors * kDoubles, sums[i / kVectors][i % kVectors]);
  }
}

// From a line's even columns, and its odd ones `pitch` later.
void filter_across(const double* phases, Index pitch, const double* taps, int count, Index length, double* out) {
  constexpr int kAtOnce = 8;
  for (Index x = 0; x < length; x += kAtOnce * kDoubles) {
    Doubles sums[kAtOnce] = {};
    for (int k = 0; k < count; ++k) {
      PYFUSE_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        sums[i] += taps[k] * load(phases + (k & 1) * pitch + (k >> 1) + x + i * kDoubles);
    }
    PYFUSE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) store(out + x + i * kDoubles, sums[i]);
  }
}

}  // namespace

void forward(const Shrink::In& in, const Shrink::Out& out, const Context& context) {
  Scratch scratch;
  const int filters = int(in.filters.batch()), count = in.filters.channels(), channels = in.images.channels();
  double* all_taps = scratch.zeros<double>(filters * (count + kLead) + kLead) + kLead;
  const auto taps = [&](int filter) { return all_taps + filter * (count + kLead); };
  for (int i = 0; i < filters * count; ++i)
    read_samples(in.filters, i / count, i % count, 0, 0, 1, taps(i / count) + i % count);
  const Index pitch = round_up(2 * kWidth + count, kVectors * kDoubles) + kDoubles;
  const Grid grid{out.images.batch() * channels, out.images.height() / filters, out.images.width() / filters, kHeight,
                  kWidth};
  const auto buffers = scratch.per_thread(
      context.threads, [&] { return scratch.take<double>((2 * kHeight + count + kRows + 2) * pitch); });
  for_each_patch(context.threads, grid, [&](const Patch& patch, const Patch&, int thread) {
    const Index n = patch.image / channels, c = patch.image % channels, length = 2 * patch.width + count - 2;
    const Index inside = std::min(length, in.images.width() - 2 * patch.left);
    double *lines = buffers[thread], *phases = lines + kRows * pitch, *tile = phases + 2 * pitch;
    for (int y = 0; y < 2 * round_up(patch.height, kRows) + count - 2; ++y) {
      double* row = tile + y * pitch;
      read_samples(in.images, n, c, nearest(2 * patch.top + y, in.images.height()), 2 * patch.left, inside, row);
      std::fill(row + inside, row + length, row[inside - 1]);
    }
    for (int down = 0; down < filters; ++down) {
      for (int y = 0; y < patch.height; ++y) {
        if (y % kRows == 0) filter_down(tile + 2 * y * pitch, pitch, taps(down), count, length, lines);
        double* line = lines + y % kRows * pitch;
        for (Index x = 0; 2 * x < length; ++x) phases[x] = line[2 * x], phases[pitch + x] = line[2 * x + 1];
        for (int across = 0; across < filters; ++across) {
          filter_across(phases, pitch, taps(across), count, patch.width, line);
          std::copy_n(
              line, patch.width,
              out.images.at<double>(n, c, across * grid.height + patch.top + y, down * grid.width + patch.left));
        }
      }
    }
  });
}

}  // namespace pyfuse::PYFUSE_ISA
