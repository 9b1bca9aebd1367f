// The Sobel and Laplacian losses: value and gradient from one tile, with the value reduced in the kernel.
// Tile   32x32 pixels, with a halo of 2 for the images and of 1 for the filter responses' gradients.
// Bytes  per pixel: 4 for each image, and 4 for the gradient.
// Flops  per pixel: about 90, or 35 for the content loss.
// Limit  instruction issue: 8 to 12 warp instructions a pixel, of which a quarter or less are arithmetic.
#include "common/edge_terms.h"
#include "cuda/patches.h"
#include "cuda/reduce.h"

namespace pyfuse::cuda {
namespace {

constexpr int kSide = 32, kPitch = kSide + 4;

template <class Op>
struct Shared {
  float images[Op::kImages][kPitch * kPitch];
  float grads[kResponses<Op> + 1][kPitch * kPitch];  // the last holds the gradients in the pixels themselves
  float spare[kWarps];
};

template <class Op>
__global__ void __launch_bounds__(kThreads, 4)
    edge_loss(const __grid_constant__ typename Op::In in, const __grid_constant__ Array grad, const Grid grid,
              float* parts) {
  constexpr int kFilters = kResponses<Op>;
  Shared<Op>& shared = *reinterpret_cast<Shared<Op>*>(shared_memory());
  const Patch patch = grid[blockIdx.x];
  const Rect own = patch.rect, tile = own.grown(2, 2), scored = own.grown(1, 1);
  const auto place = [&](int y, int x) { return (y - tile.top) * kPitch + x - tile.left; };
  PYFUSE_UNROLL
  for (int i = 0; i < Op::kImages; ++i) Plane(in.image[i], patch.image).copy(tile, shared.images[i], kPitch);
  __syncthreads();  // the images are whole
  float sum = 0;
  for (int index = thread_number(); index < scored.pixels(); index += kThreads) {
    const int y = scored.top + index / scored.width, x = scored.left + index % scored.width;
    const int row = int(nearest(y, grid.height)), column = int(nearest(x, grid.width));
    Window<float> windows[Op::kImages];
    PYFUSE_UNROLL
    for (int i = 0; i < Op::kImages; ++i) windows[i] = window_around(shared.images[i] + place(row, column), kPitch);
    const EdgeTerm<float> term = edge_term(in, windows);
    if (grid.holds(y, x) && y >= own.top && y < own.top + kSide && x >= own.left && x < own.left + kSide)
      sum += term.value;
    PYFUSE_UNROLL
    for (int i = 0; i < kFilters; ++i) {
      const float sign =
          (row != y ? padding_sign<Op>(i, true) : 1.f) * (column != x ? padding_sign<Op>(i, false) : 1.f);
      shared.grads[i][place(y, x)] = sign * term.by_response[i];
    }
    shared.grads[kFilters][place(y, x)] = term.by_pixel;
  }
  sum = sum_over_block(sum, shared.spare);  // whose barrier also completes the gradients
  if (thread_number() == 0) parts[blockIdx.x] = sum;
  if (!grad) return;
  const Plane out(grad, patch.image);
  const float scale = 1 / (float(grid.height) * float(grid.width));
  for (int y = own.top + warp_number(), x = own.left + lane_number(); y < own.top + kSide; y += kWarps) {
    Window<float> windows[kFilters];
    PYFUSE_UNROLL
    for (int i = 0; i < kFilters; ++i) windows[i] = window_around(shared.grads[i] + place(y, x), kPitch);
    if (grid.holds(y, x)) out.set(y, x, (pull_back<Op>(windows) + shared.grads[kFilters][place(y, x)]) * scale);
  }
}

template <class Op>
void run(const typename Op::In& in, const typename Op::Out& out, const Context& context) {
  const Grid grid = plane_grid(in.image[0], kSide);
  float* parts = context.workspace(grid.count());
  launch(edge_loss<Op>, {grid.count()}, sizeof(Shared<Op>), context, in, out.grad[0], grid, parts);
  add_parts(parts, grid.images, grid.per_image(), 1, DenseSink{out.mean, 1, 1 / float(in.image[0].pixels())}, context);
}

}  // namespace

void forward(const Detail::In& in, const Detail::Out& out, const Context& context) { run<Detail>(in, out, context); }

void forward(const SignedDetail::In& in, const SignedDetail::Out& out, const Context& context) {
  run<SignedDetail>(in, out, context);
}

void forward(const Reconstruction::In& in, const Reconstruction::Out& out, const Context& context) {
  run<Reconstruction>(in, out, context);
}

void forward(const Content::In& in, const Content::Out& out, const Context& context) { run<Content>(in, out, context); }

}  // namespace pyfuse::cuda
