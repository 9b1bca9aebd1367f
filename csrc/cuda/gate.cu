// (channel gate + spatial gate) * x, alone or with the result's poolings; and all three gradients in one pass.
// Bytes  per pixel: forward 2 C + 1 values and 2 more for the poolings, backward 3 C + 2.
// Flops  per value: forward 2 and 4 more for the poolings, backward 6.
// Limit  memory bandwidth.
#include "cuda/pool.h"

namespace pyfuse::cuda {
namespace {

// Blocks on a multiprocessor: as many as each kernel's registers allow.
constexpr int kResidentGates = 4, kResidentPooledGates = 3, kResidentGradients = 3;

struct Job {
  Map x;
  Array channel, spatial;  // the spatial gate is contiguous

  Job(const Gate::In& in, const Dense& dense)
      : x(dense.input(in.x)), channel(in.channel), spatial(dense.planes(in.spatial)) {}
};

// Stores each gated chunk in `y`, and calls `then(pixel, chunk)`.
template <class T, class Then>
PYFUSE_DEVICE void apply_gates(const Job& job, const Map& y, const Stream<T>& stream, Then then) {
  float channel[kChunk];
  stream.read_per_channel(channel, job.channel);
  const Element<T>* spatial = plane<T>(job.spatial, stream.image());
  struct Fetched {
    Chunk<T> x;
    float spatial;
  };
  stream.for_each_pixel(
      [&](Pixel pixel) { return Fetched{stream.load(job.x, pixel), to_float<T>(spatial[pixel.number])}; },
      [&](Pixel pixel, const Fetched& here) {
        float values[kChunk];
        PYFUSE_UNROLL
        for (int i = 0; i < kChunk; ++i) values[i] = here.x[i] * (channel[i] + here.spatial);
        const auto gated = Chunk<T>::rounded(values);
        stream.store(y, pixel, gated);
        then(pixel, gated);
      });
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentGates)
    gate(const __grid_constant__ Job job, const Map y, const Stream<T> stream) {
  apply_gates(job, y, stream, [](Pixel, const Chunk<T>&) {});
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentPooledGates)
    pooled_gate(const __grid_constant__ Job job, const Map y, const __grid_constant__ Array maps,
                const Stream<T> stream, SumAndMax* parts) {
  Pooler<T, SumAndMax> pooler(stream, maps);
  apply_gates(job, y, stream, [&](Pixel pixel, const Chunk<T>& gated) { pooler.add(pixel, gated); });
  pooler.write(parts);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentGradients)
    gate_gradient(const __grid_constant__ Job job, const Map grad_y, const Map grad_x,
                  const __grid_constant__ Array grad_spatial, const Stream<T> stream, float* parts) {
  float channel[kChunk], by_channel[kChunk] = {};
  stream.read_per_channel(channel, job.channel);
  const Element<T>* spatial = plane<T>(job.spatial, stream.image());
  Element<T>* by_positions = plane<T>(grad_spatial, stream.image());
  struct Fetched {
    Chunk<T> x, grad;
    float spatial;
  };
  stream.for_each_pixel(
      [&](Pixel pixel) {
        return Fetched{stream.load(job.x, pixel), stream.load(grad_y, pixel), to_float<T>(spatial[pixel.number])};
      },
      [&](Pixel pixel, const Fetched& here) {
        float grad[kChunk], by_position = -0.f;
        PYFUSE_UNROLL
        for (int i = 0; i < kChunk; ++i) {
          if (pixel.real) by_channel[i] = fmaf(here.x[i], here.grad[i], by_channel[i]);
          by_position = fmaf(here.x[i], here.grad[i], by_position);
          grad[i] = here.grad[i] * (channel[i] + here.spatial);
        }
        if (grad_x) stream.store(grad_x, pixel, grad);
        by_position = pixel.team.sum(by_position);
        if (grad_spatial && pixel.leads()) by_positions[pixel.number] = to_element<T>(by_position);
      });
  stream.write_channel_parts(by_channel, parts);
}

}  // namespace

void forward(const Gate::In& in, const Gate::Out& out, const Context& context) {
  Dense dense(in.x.type, context);
  with_type(in.x.type, [&](auto type) {
    using T = decltype(type);
    const Stream<T> stream(in.x, context.card, kResidentGates);
    launch(gate<T>, stream.blocks(in.x.batch()), 0, context, Job(in, dense), dense.output(out.y), stream);
  });
  dense.finish();
}

void forward(const Gate::In& in, const Pooled<Gate>::Out& out, const Context& context) {
  Dense dense(in.x.type, context);
  with_type(in.x.type, [&](auto type) {
    using T = decltype(type);
    const Stream<T> stream(in.x, context.card, kResidentPooledGates);
    const Blocks blocks = stream.blocks(in.x.batch());
    auto* parts = context.workspace<SumAndMax>(blocks.x * stream.channels);
    launch(pooled_gate<T>, blocks, 0, context, Job(in, dense), dense.output(out.y), out.poolings.maps, stream, parts);
    finish_pooling(parts, stream.blocks_per_image, out.poolings, context);
  });
  dense.finish();
}

void backward(const Gate::In& in, const Gate::Out&, const Gate::Out& grad_out, const Gate::In& grad_in,
              const Context& context) {
  Dense dense(in.x.type, context);
  with_type(in.x.type, [&](auto type) {
    using T = decltype(type);
    const Stream<T> stream(in.x, context.card, kResidentGradients);
    const Blocks blocks = stream.blocks(in.x.batch());
    float* parts = context.workspace(blocks.x * stream.channels);
    launch(gate_gradient<T>, blocks, 0, context, Job(in, dense), dense.input(grad_out.y), dense.output(grad_in.x),
           dense.output_planes(grad_in.spatial), stream, parts);
    if (!grad_in.channel) return;
    add_parts(parts, in.x.batch(), stream.blocks_per_image, stream.channels,
              DenseSink{grad_in.channel, stream.channels, 1.f}, context);
  });
  dense.finish();
}

}  // namespace pyfuse::cuda
