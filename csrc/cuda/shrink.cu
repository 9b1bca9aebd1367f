// A separable filter kept at every second row and column: down into shared memory, and then across.
// Tile   4 rows of 64 outputs.
// Bytes  per output: 8, and 4 inputs, which the taps reread through the cache.
// Flops  per output, in float64: 6 for each tap, and up to 10 for a filter longer than the tile.
// Limit  instruction issue, mostly for addresses.
#include "cuda/samples.h"

namespace pyfuse::cuda {
namespace {

constexpr int kWidth = 64, kHeight = kThreads / kWidth;

PYFUSE_SHARED int line_length(const Array& filters) { return 2 * kWidth + filters.channels() - 2; }

__global__ void __launch_bounds__(kThreads)
    shrink(const __grid_constant__ Shrink::In in, const __grid_constant__ Array out, const Grid grid) {
  double* lines = reinterpret_cast<double*>(shared_memory());
  const Patch patch = grid[blockIdx.x];
  const Index n = patch.image / out.channels(), c = patch.image % out.channels();
  const int length = line_length(in.filters), down = int(blockIdx.y), count = in.filters.channels();
  const auto tap = [&](int filter, int k) { return read_sample(in.filters, in.filters.offset(filter, k)); };
  for (int i = thread_number(); i < kHeight * length; i += kThreads) {
    const Index top = 2 * (patch.rect.top + i / length),
                x = nearest(2 * patch.rect.left + i % length, in.images.width());
    double sum = 0;
    for (int k = 0; k < count; ++k) {
      sum += tap(down, k) * read_sample(in.images, in.images.offset(n, c, nearest(top + k, in.images.height()), x));
    }
    lines[i] = sum;
  }
  __syncthreads();
  const int row = thread_number() / kWidth, column = thread_number() % kWidth, y = patch.rect.top + row,
            x = patch.rect.left + column;
  for (int across = 0; across < in.filters.batch() && grid.holds(y, x); ++across) {
    double sum = 0;
    for (int k = 0; k < count; ++k) sum += tap(across, k) * lines[row * length + 2 * column + k];
    *out.at<double>(n, c, across * grid.height + y, down * grid.width + x) = sum;
  }
}

}  // namespace

void forward(const Shrink::In& in, const Shrink::Out& out, const Context& context) {
  const Index filters = in.filters.batch();
  const Grid grid{out.images.batch() * out.images.channels(), int(out.images.height() / filters),
                  int(out.images.width() / filters), kHeight, kWidth};
  launch(shrink, {grid.count(), filters}, kHeight * line_length(in.filters) * int(sizeof(double)), context, in,
         out.images, grid);
}

}  // namespace pyfuse::cuda
