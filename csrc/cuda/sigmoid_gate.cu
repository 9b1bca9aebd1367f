// sigmoid(local * channel) * x in one pass. The backward pass recomputes the sigmoid.
// Bytes  3 values for each element, and backward 5.
// Flops  per element: 6 forward and 12 backward, two of which are an exponential and a reciprocal.
// Limit  memory bandwidth.
#include "cuda/fast_math.h"
#include "cuda/slices.h"

namespace pyfuse::cuda {
namespace {

constexpr int kResident = 2;  // blocks on a multiprocessor

// The inputs, or their gradients.
struct Operands {
  Map x, local;
  Array channel;
};

Operands inputs(const SigmoidGate::In& in, Slice slice, const Dense& dense) {
  return {dense.input(slice.of(in.x)), dense.input(slice.of(in.local)), slice.of(in.channel)};
}

Type working_type(const SigmoidGate::In& in) { return in.x.type == in.local.type ? in.x.type : Type::kFloat32; }

template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    sigmoid_gate(const __grid_constant__ Operands in, const Map y, const Stream<T> stream) {
  float channel[kChunk];
  stream.read_per_channel(channel, in.channel);
  struct Fetched {
    Chunk<T> x, local;
  };
  stream.for_each_pixel([&](Pixel pixel) { return Fetched{stream.load(in.x, pixel), stream.load(in.local, pixel)}; },
                        [&](Pixel pixel, const Fetched& here) {
                          float gated[kChunk];
                          PYFUSE_UNROLL
                          for (int i = 0; i < kChunk; ++i)
                            gated[i] = fast_sigmoid(here.local[i] * channel[i]) * here.x[i];
                          stream.store(y, pixel, gated);
                        });
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    sigmoid_gate_gradient(const __grid_constant__ Operands in, const Map grad_y, const Map grad_x, const Map grad_local,
                          const Stream<T> stream, float* parts) {
  float channel[kChunk], by_channel[kChunk] = {};
  stream.read_per_channel(channel, in.channel);
  struct Fetched {
    Chunk<T> x, local, grad;
  };
  stream.for_each_pixel(
      [&](Pixel pixel) {
        return Fetched{stream.load(in.x, pixel), stream.load(in.local, pixel), stream.load(grad_y, pixel)};
      },
      [&](Pixel pixel, const Fetched& here) {
        float by_x[kChunk], by_local[kChunk];
        PYFUSE_UNROLL
        for (int i = 0; i < kChunk; ++i) {
          const float gate = fast_sigmoid(here.local[i] * channel[i]);
          by_x[i] = here.grad[i] * gate;
          const float by_logit = by_x[i] * here.x[i] * (1 - gate);
          by_local[i] = by_logit * channel[i];
          if (pixel.real) by_channel[i] += by_logit * here.local[i];
        }
        if (grad_x) stream.store(grad_x, pixel, by_x);
        if (grad_local) stream.store(grad_local, pixel, by_local);
      });
  stream.write_channel_parts(by_channel, parts);
}

}  // namespace

void forward(const SigmoidGate::In& in, const SigmoidGate::Out& out, const Context& context) {
  for_each_slice(in.x.channels(), working_type(in), context, [&](Slice slice, Dense& dense, auto type) {
    using T = decltype(type);
    const Stream<T> stream(slice.of(in.x), context.card, kResident);
    launch(sigmoid_gate<T>, stream.blocks(in.x.batch()), 0, context, inputs(in, slice, dense),
           dense.output(slice.of(out.y)), stream);
  });
}

void backward(const SigmoidGate::In& in, const SigmoidGate::Out&, const SigmoidGate::Out& grad_out,
              const SigmoidGate::In& grad_in, const Context& context) {
  for_each_slice(in.x.channels(), working_type(in), context, [&](Slice slice, Dense& dense, auto type) {
    using T = decltype(type);
    const Stream<T> stream(slice.of(in.x), context.card, kResident);
    const Blocks blocks = stream.blocks(in.x.batch());
    float* parts = context.workspace(blocks.x * slice.count);
    launch(sigmoid_gate_gradient<T>, blocks, 0, context, inputs(in, slice, dense), dense.input(slice.of(grad_out.y)),
           dense.output(slice.of(grad_in.x)), dense.output(slice.of(grad_in.local)), stream, parts);
    if (!grad_in.channel) return;
    add_parts(parts, in.x.batch(), stream.blocks_per_image, slice.count,
              DenseSink{slice.of(grad_in.channel), in.x.channels(), 1.f}, context);
  });
}

}  // namespace pyfuse::cuda
