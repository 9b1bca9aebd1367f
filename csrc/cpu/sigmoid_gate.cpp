// sigmoid(local * channel) * x in one pass. The backward pass recomputes the sigmoid.
#include "cpu/features.h"
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {

void forward(const SigmoidGate::In& in, const SigmoidGate::Out& out, const Context& context) {
  for_each_block(in.x, bands(in.x.batch(), in.x), context.threads, [&](const Run& run, int block, Index) {
    Vec spare_x[kRun], spare_local[kRun];
    const Vec *x = view_run(in.x, run, block, spare_x), *local = view_run(in.local, run, block, spare_local);
    const Vec channel = load_channels(in.channel, run.image, block);
    store_run(out.y, run, block, [=](int i) { return sigmoid(local[i] * channel) * x[i]; });
  });
}

void backward(const SigmoidGate::In& in, const SigmoidGate::Out&, const SigmoidGate::Out& grad_out,
              const SigmoidGate::In& grad_in, const Context& context) {
  Scratch scratch;
  const int blocks = blocks_of(in.x.channels());
  const Grid grid = bands(in.x.batch(), in.x);
  Vec* by_channel = scratch.zeros(grid.count() * blocks);
  for_each_block(in.x, grid, context.threads, [&](const Run& run, int block, Index item) {
    Vec spare_x[kRun], spare_local[kRun], spare_grad[kRun], grad_x[kRun], grad_logit[kRun], sum{};
    const Vec *x = view_run(in.x, run, block, spare_x), *local = view_run(in.local, run, block, spare_local),
              *grad = view_run(grad_out.y, run, block, spare_grad);
    const Vec channel = load_channels(in.channel, run.image, block);
    for (int i = 0; i < run.count; ++i) {
      const Vec gate = sigmoid(local[i] * channel);
      grad_x[i] = grad[i] * gate, grad_logit[i] = grad_x[i] * x[i] * (1.f - gate);
      sum += grad_logit[i] * local[i];
    }
    by_channel[item * blocks + block] += sum;
    if (grad_in.x) store_run(grad_in.x, run, block, [&](int i) { return grad_x[i]; });
    if (grad_in.local) store_run(grad_in.local, run, block, [&](int i) { return grad_logit[i] * channel; });
  });
  store_channel_totals(grad_in.channel, grid, by_channel);
}

}  // namespace pyfuse::PYFUSE_ISA
