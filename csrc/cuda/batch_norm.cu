// Batch norm and a ReLU. Each direction is a pass for sums, a small launch that adds them up, and a pass that writes.
// Bytes  3 values for each element, and backward 5.
// Flops  per element: 8 forward and 16 backward.
// Limit  memory bandwidth.
#include "common/norm_terms.h"
#include "cuda/slices.h"

namespace pyfuse::cuda {
namespace {

constexpr int kResident = 2;  // blocks on a multiprocessor

template <int Count>
struct Sums {
  float sum[Count];

  PYFUSE_DEVICE Sums operator+(Sums other) const {
    PYFUSE_UNROLL
    for (int i = 0; i < Count; ++i) other.sum[i] += sum[i];
    return other;
  }
};

template <int Count>
PYFUSE_DEVICE Sums<Count> from_lane(Sums<Count> sums, int mask) {
  PYFUSE_UNROLL
  for (int i = 0; i < Count; ++i) sums.sum[i] = cuda::from_lane(sums.sum[i], mask);
  return sums;
}

// One slice's parameters and statistics.
struct Norm {
  Array weight, bias;
  float *mean, *variance;
  double count;  // of each channel's values
  float eps;
  bool rectified;

  Norm(const BatchNorm::In& in, const BatchNorm::Out& out, Slice slice)
      : weight(slice.of(in.norm.weight, 0)),
        bias(slice.of(in.norm.bias, 0)),
        mean(out.mean.at(slice.first)),
        variance(out.variance.at(slice.first)),
        count(double(in.x.batch() * in.x.pixels())),
        eps(in.eps),
        rectified(in.relu) {}

  PYFUSE_DEVICE float inverse_deviation(int c) const { return 1 / sqrtf(variance[c] + eps); }
  PYFUSE_DEVICE Affine<float> affine(int c) const {
    return {mean[c], inverse_deviation(c) * read(weight, weight.offset(c)), read(bias, bias.offset(c))};
  }
};

// A value near a channel's mean, the same in every block: the mean of a few values from all over the batch.
template <class T>
PYFUSE_DEVICE float origin_of(const Map& x, int c, unsigned images, unsigned pixels) {
  constexpr unsigned kSamples = 16, kGoldenRatio = 0x9e3779b9;  // as a fraction of 2^32
  float sum = 0;
  PYFUSE_UNROLL
  for (unsigned i = 0; i < kSamples; ++i) {
    const auto* image = reinterpret_cast<const Element<T>*>(x.image(Index{i} * images / kSamples));
    sum += to_float<T>(image[Index{__umulhi((i + 1) * kGoldenRatio, pixels)} * x.channels + c]);
  }
  return sum / kSamples;
}

// Sums x - origin and its square, and leaves each channel's origin in place of its mean.
template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    sum_moments(const Map x, unsigned images, const Stream<T> stream, float* origins, Sums<2>* parts) {
  float origin[kChunk];
  stream.per_channel(origin, [&](int c) {
    const float value = origin_of<T>(x, c, images, stream.pixels);
    if (blockIdx.x == 0) origins[c] = value;
    return value;
  });
  Sums<2> sums[kChunk] = {};
  stream.for_each_pixel([&](Pixel pixel) { return stream.load(x, pixel); },
                        [&](Pixel pixel, const Chunk<T>& here) {
                          PYFUSE_UNROLL
                          for (int i = 0; i < kChunk; ++i) {
                            const float moved = here[i] - origin[i];
                            if (pixel.real) sums[i] = sums[i] + Sums<2>{{moved, moved * moved}};
                          }
                        });
  stream.write_channel_parts(sums, parts);
}

struct MomentsSink {
  Norm norm;

  PYFUSE_DEVICE void operator()(Index, int c, const Sums<2>& total) const {
    const Moments moments{norm.mean[c], norm.count, total.sum[0], total.sum[1]};
    norm.mean[c] = moments.mean(), norm.variance[c] = moments.variance();
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    normalise(const Map x, const __grid_constant__ Norm norm, const Map y, const Stream<T> stream) {
  Affine<float> affine[kChunk];
  stream.per_channel(affine, [&](int c) { return norm.affine(c); });
  stream.for_each_pixel([&](Pixel pixel) { return stream.load(x, pixel); },
                        [&](Pixel pixel, const Chunk<T>& here) {
                          float values[kChunk];
                          PYFUSE_UNROLL
                          for (int i = 0; i < kChunk; ++i) values[i] = affine[i].output(here[i], norm.rectified);
                          stream.store(y, pixel, values);
                        });
}

template <class T>
struct WithGradient {
  Chunk<T> x, grad;
};

// The three sums that norm_gradients takes.
template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    sum_gradients(const Map x, const Map grad_y, const __grid_constant__ Norm norm, const Stream<T> stream,
                  Sums<3>* parts) {
  Affine<float> affine[kChunk];
  stream.per_channel(affine, [&](int c) { return norm.affine(c); });
  Sums<3> sums[kChunk] = {};
  stream.for_each_pixel([&](Pixel pixel) { return WithGradient<T>{stream.load(x, pixel), stream.load(grad_y, pixel)}; },
                        [&](Pixel pixel, const WithGradient<T>& here) {
                          PYFUSE_UNROLL
                          for (int i = 0; i < kChunk; ++i) {
                            const float passed = affine[i].passed(here.x[i], here.grad[i], norm.rectified);
                            const float moved = here.x[i] - affine[i].mean;
                            if (pixel.real) sums[i] = sums[i] + Sums<3>{{passed, passed * moved, moved}};
                          }
                        });
  stream.write_channel_parts(sums, parts);
}

struct GradientsSink {
  Norm norm;
  Conv grad_norm;
  NormGradients* gradients;

  PYFUSE_DEVICE void operator()(Index, int c, const Sums<3>& total) const {
    gradients[c] = norm_gradients(total.sum[0], total.sum[1], total.sum[2], norm.count, norm.inverse_deviation(c),
                                  norm.affine(c).scale);
    if (grad_norm.weight) write(grad_norm.weight, c, gradients[c].weight);
    if (grad_norm.bias) write(grad_norm.bias, c, gradients[c].bias);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    input_gradient(const Map x, const Map grad_y, const __grid_constant__ Norm norm, const NormGradients* gradients,
                   const Map grad_x, const Stream<T> stream) {
  struct Channel {
    Affine<float> affine;
    float through_mean, through_variance;
  } own[kChunk];
  stream.per_channel(
      own, [&](int c) { return Channel{norm.affine(c), gradients[c].through_mean, gradients[c].through_variance}; });
  stream.for_each_pixel([&](Pixel pixel) { return WithGradient<T>{stream.load(x, pixel), stream.load(grad_y, pixel)}; },
                        [&](Pixel pixel, const WithGradient<T>& here) {
                          float values[kChunk];
                          PYFUSE_UNROLL
                          for (int i = 0; i < kChunk; ++i) {
                            const auto& [affine, through_mean, through_variance] = own[i];
                            const float passed = affine.passed(here.x[i], here.grad[i], norm.rectified);
                            values[i] = affine.input_gradient(here.x[i], passed, through_mean, through_variance);
                          }
                          stream.store(grad_x, pixel, values);
                        });
}

}  // namespace

void forward(const BatchNorm::In& in, const BatchNorm::Out& out, const Context& context) {
  for_each_slice(in.x.channels(), in.x.type, context, [&](Slice slice, Dense& dense, auto type) {
    using T = decltype(type);
    const Stream<T> stream(slice.of(in.x), context.card, kResident);
    const Blocks blocks = stream.blocks(in.x.batch());
    const Map x = dense.input(slice.of(in.x));
    const Norm norm(in, out, slice);
    auto* parts = context.workspace<Sums<2>>(blocks.x * slice.count);
    launch(sum_moments<T>, blocks, 0, context, x, unsigned(in.x.batch()), stream, norm.mean, parts);
    add_parts(parts, 1, blocks.x, slice.count, MomentsSink{norm}, context);
    launch(normalise<T>, blocks, 0, context, x, norm, dense.output(slice.of(out.y)), stream);
  });
}

void backward(const BatchNorm::In& in, const BatchNorm::Out& out, const BatchNorm::Out& grad_out,
              const BatchNorm::In& grad_in, const Context& context) {
  for_each_slice(in.x.channels(), in.x.type, context, [&](Slice slice, Dense& dense, auto type) {
    using T = decltype(type);
    const Stream<T> stream(slice.of(in.x), context.card, kResident);
    const Blocks blocks = stream.blocks(in.x.batch());
    const Map x = dense.input(slice.of(in.x)), grad_y = dense.input(slice.of(grad_out.y));
    const Norm norm(in, out, slice);
    const Conv grad_norm{slice.of(grad_in.norm.weight, 0), slice.of(grad_in.norm.bias, 0)};
    auto* parts = context.workspace<Sums<3>>(blocks.x * slice.count);
    auto* gradients = context.workspace<NormGradients>(slice.count);
    launch(sum_gradients<T>, blocks, 0, context, x, grad_y, norm, stream, parts);
    add_parts(parts, 1, blocks.x, slice.count, GradientsSink{norm, grad_norm, gradients}, context);
    if (!grad_in.x) return;
    launch(input_gradient<T>, blocks, 0, context, x, grad_y, norm, gradients, dense.output(slice.of(grad_in.x)),
           stream);
  });
}

}  // namespace pyfuse::cuda
