// The four poolings in one pass: over channels by warp shuffles, over positions in registers.
// Bytes  per pixel: forward C + 2 values, backward 2 C + 3.
// Flops  per value: forward 4, or 7 when counting ties; backward 7.
// Limit  memory bandwidth.
#include "cuda/pool.h"

namespace pyfuse::cuda {
namespace {

// Blocks on a multiprocessor: as many as each kernel's registers allow.
constexpr int kResidentPools = 3, kResidentGradients = 2;

struct PoolSink {
  Pool::Out out;
  float pixels;

  PYFUSE_DEVICE void operator()(Index image, int c, const SumAndMax& total) const {
    write(out.mean, out.mean.offset(image, c), total.sum / pixels);
    write(out.max, out.max.offset(image, c), total.max_or_nan());
  }
  PYFUSE_DEVICE void operator()(Index image, int c, const SumMaxAndTies& total) const {
    (*this)(image, c, SumAndMax{total.sum, total.max});
    if (out.ties) write(out.ties, out.ties.offset(image, c), total.ties);
  }
};

template <class Statistics>
void add_statistics(const Statistics* parts, Index parts_per_image, const Pool::Out& out, const Context& context) {
  add_parts(parts, out.mean.batch(), parts_per_image, out.mean.channels(), PoolSink{out, float(out.maps.pixels())},
            context);
}

template <class T, class Statistics>
__global__ void __launch_bounds__(kThreads, kResidentPools)
    pool(const Map x, const __grid_constant__ Array maps, const Stream<T> stream, Statistics* parts) {
  Pooler<T, Statistics> pooler(stream, maps);
  stream.for_each_pixel([&](Pixel pixel) { return stream.load(x, pixel); },
                        [&](Pixel pixel, const Chunk<T>& chunk) { pooler.add(pixel, chunk); });
  pooler.write(parts);
}

template <class T, class Statistics>
void run_pool(const Array& x, const Pool::Out& out, const Context& context) {
  const Stream<T> stream(x, context.card, kResidentPools);
  const Blocks blocks = stream.blocks(x.batch());
  auto* parts = context.workspace<Statistics>(blocks.x * x.channels());
  launch(pool<T, Statistics>, blocks, 0, context, Dense(T::kType, context).input(x), out.maps, stream, parts);
  finish_pooling(parts, stream.blocks_per_image, out, context);
}

struct GradientJob {
  Map x, grad_x;
  Pool::Out out, grad;  // contiguous, and of the type of x, but for the ties
};

// What the poolings over positions send back to one channel.
struct alignas(16) ChannelGradient {
  float max = NAN, at_max = 0, elsewhere = 0;
};

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentGradients)
    pool_gradient(const __grid_constant__ GradientJob job, const Stream<T> stream) {
  const Index image = stream.image();
  ChannelGradient channels[kChunk];
  stream.per_channel(channels, [&](int c) {
    const auto own = [&](const Array& array) {
      return to_float<T>(static_cast<const Element<T>*>(array.data)[image * stream.channels + c]);
    };
    const float max = own(job.out.max), grad_max = own(job.grad.max);
    const float by_mean = own(job.grad.mean) * fast_reciprocal(float(stream.pixels));
    const float ties = read(job.out.ties, job.out.ties.offset(image, c));
    return ChannelGradient{max, by_mean + grad_max * fast_reciprocal(ties), by_mean};
  });
  const Element<T>*maxima = plane<T>(job.out.maps, 2 * image + 1), *grad_means = plane<T>(job.grad.maps, 2 * image),
        *grad_maxima = grad_means + stream.pixels;
  struct Fetched {
    Chunk<T> x;
    float max, grad_mean, grad_max;
  };
  stream.for_each_pixel(
      [&](Pixel pixel) {
        return Fetched{stream.load(job.x, pixel), to_float<T>(maxima[pixel.number]),
                       to_float<T>(grad_means[pixel.number]), to_float<T>(grad_maxima[pixel.number])};
      },
      [&](Pixel pixel, const Fetched& here) {
        float is_max[kChunk], ties = -0.f, grad[kChunk];
        PYFUSE_UNROLL
        for (int i = 0; i < kChunk; ++i) ties += is_max[i] = float(here.x[i] == here.max);
        // The padding is zero, and so ties with a maximum of zero.
        ties = pixel.team.sum(ties) - (here.max == 0 ? float(pixel.team.padding()) : 0.f);
        const float by_mean = here.grad_mean * stream.one_over_channels, by_max = here.grad_max * fast_reciprocal(ties);
        PYFUSE_UNROLL
        for (int i = 0; i < kChunk; ++i) {
          const ChannelGradient& channel = channels[i];
          grad[i] = fmaf(is_max[i], by_max, by_mean) + (here.x[i] == channel.max ? channel.at_max : channel.elsewhere);
        }
        stream.store(job.grad_x, pixel, grad);
      });
}

}  // namespace

void finish_pooling(const SumAndMax* parts, Index parts_per_image, const Pool::Out& out, const Context& context) {
  add_statistics(parts, parts_per_image, out, context);
}

void finish_pooling(const SumMaxAndTies* parts, Index parts_per_image, const Pool::Out& out, const Context& context) {
  add_statistics(parts, parts_per_image, out, context);
}

void forward(const Pool::In& in, const Pool::Out& out, const Context& context) {
  with_type(in.x.type, [&](auto type) {
    using T = decltype(type);
    out.ties ? run_pool<T, SumMaxAndTies>(in.x, out, context) : run_pool<T, SumAndMax>(in.x, out, context);
  });
}

void backward(const Pool::In& in, const Pool::Out& out, const Pool::Out& grad_out, const Pool::In& grad_in,
              const Context& context) {
  Dense dense(in.x.type, context);
  GradientJob job{dense.input(in.x), dense.output(grad_in.x), out, grad_out};
  for (Array* array : {&job.out.max, &job.out.maps, &job.grad.mean, &job.grad.max, &job.grad.maps})
    *array = dense.planes(*array);
  with_type(in.x.type, [&](auto type) {
    const Stream<decltype(type)> stream(in.x, context.card, kResidentGradients);
    launch(pool_gradient<decltype(type)>, stream.blocks(in.x.batch()), 0, context, job, stream);
  });
  dense.finish();
}

}  // namespace pyfuse::cuda
