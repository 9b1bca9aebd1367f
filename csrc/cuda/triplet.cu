// The triplet loss's two distances, without storing the positives, the negatives or their differences.
// Bytes  per pixel and channel: forward 5 values, backward 8.
// Flops  about 10 per pixel and channel forward, 20 backward.
// Limit  memory bandwidth.
#include "cuda/stream.h"

namespace pyfuse::cuda {
namespace {

constexpr int kResident = 2;  // blocks on a multiprocessor

struct Features {
  Map anchor, ir, vi;
  Index images;

  Features(const Triplet::In& in, const Dense& dense)
      : anchor(dense.input(in.anchor)), ir(dense.input(in.ir)), vi(dense.input(in.vi)), images(in.anchor.batch()) {}

  PYFUSE_DEVICE Index before(Index image) const { return (image == 0 ? images : image) - 1; }
  PYFUSE_DEVICE Index after(Index image) const { return image + 1 == images ? 0 : image + 1; }
};

// The mean of both modalities: one pair's positive, and the next pair's negative.
template <class T>
struct Positive {
  Chunk<T> ir, vi;

  PYFUSE_DEVICE static Positive load(const Features& in, Index image, Pixel pixel, const Stream<T>& stream) {
    return {stream.load(in.ir, image, pixel), stream.load(in.vi, image, pixel)};
  }
};

struct Difference {
  float values[kChunk], squared_length = 0;

  template <class T>
  PYFUSE_DEVICE Difference(const Chunk<T>& anchor, const Positive<T>& other, const Team& team) {
    PYFUSE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      values[i] = anchor[i] - 0.5f * (other.ir[i] + other.vi[i]);
      squared_length += values[i] * values[i];
    }
    squared_length = team.sum(squared_length);
  }

  PYFUSE_DEVICE float length() const { return sqrtf(squared_length); }

  // What turns `values` into the gradient of `grad * length()`.
  PYFUSE_DEVICE float scale_for(float grad) const {
    return squared_length == 0.f ? 0.f : grad * rsqrtf(squared_length);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    triplet(const __grid_constant__ Features in, const Stream<T> stream, float* parts) {
  const Index image = stream.image();
  struct Fetched {
    Chunk<T> anchor;
    Positive<T> own, previous;
  };
  float sum = 0;
  stream.for_each_pixel(
      [&](Pixel pixel) {
        return Fetched{stream.load(in.anchor, pixel), Positive<T>::load(in, image, pixel, stream),
                       Positive<T>::load(in, in.before(image), pixel, stream)};
      },
      [&](Pixel pixel, const Fetched& here) {
        const Difference near(here.anchor, here.own, pixel.team), far(here.anchor, here.previous, pixel.team);
        const float gap = near.length() - far.length();
        if (pixel.leads()) sum += gap;
      });
  sum = sum_over_block(sum, reinterpret_cast<float*>(shared_memory()));
  if (thread_number() == 0) parts[blockIdx.x] = sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResident)
    triplet_gradient(const __grid_constant__ Features in, const __grid_constant__ Array grad_gap, const Map grad_anchor,
                     const Map grad_modality, const Stream<T> stream) {
  const Index image = stream.image(), next = in.after(image);
  const float grad = __fdividef(read(grad_gap, grad_gap.offset(image)), float(stream.pixels));
  const float next_grad = __fdividef(read(grad_gap, grad_gap.offset(next)), float(stream.pixels));
  struct Fetched {
    Chunk<T> anchor, next_anchor;
    Positive<T> own, previous;
  };
  stream.for_each_pixel(
      [&](Pixel pixel) {
        return Fetched{stream.load(in.anchor, pixel), stream.load(in.anchor, next, pixel),
                       Positive<T>::load(in, image, pixel, stream),
                       Positive<T>::load(in, in.before(image), pixel, stream)};
      },
      [&](Pixel pixel, const Fetched& here) {
        const Difference near(here.anchor, here.own, pixel.team), far(here.anchor, here.previous, pixel.team),
            next_far(here.next_anchor, here.own, pixel.team);
        const float by_near = near.scale_for(grad), by_far = far.scale_for(grad),
                    by_next = next_far.scale_for(next_grad);
        float for_anchor[kChunk], for_modality[kChunk];
        PYFUSE_UNROLL
        for (int i = 0; i < kChunk; ++i) {
          for_anchor[i] = near.values[i] * by_near - far.values[i] * by_far;
          for_modality[i] = 0.5f * (next_far.values[i] * by_next - near.values[i] * by_near);
        }
        if (grad_anchor) stream.store(grad_anchor, pixel, for_anchor);
        if (grad_modality) stream.store(grad_modality, pixel, for_modality);
      });
}

// A type that holds all three maps without rounding.
Type common_type(const Triplet::In& in) {
  return in.ir.type == in.anchor.type && in.vi.type == in.anchor.type ? in.anchor.type : Type::kFloat32;
}

}  // namespace

void forward(const Triplet::In& in, const Triplet::Out& out, const Context& context) {
  const Features features(in, Dense(common_type(in), context));
  with_type(common_type(in), [&](auto type) {
    const Stream<decltype(type)> stream(in.anchor, context.card, kResident);
    const Blocks blocks = stream.blocks(features.images);
    float* parts = context.workspace(blocks.x);
    launch(triplet<decltype(type)>, blocks, kBlockSumBytes, context, features, stream, parts);
    add_parts(parts, features.images, stream.blocks_per_image, 1, DenseSink{out.gap, 1, 1 / float(stream.pixels)},
              context);
  });
}

// The two modalities have the same gradient, so only grad_in.ir is written.
void backward(const Triplet::In& in, const Triplet::Out&, const Triplet::Out& grad_out, const Triplet::In& grad_in,
              const Context& context) {
  Dense dense(common_type(in), context);
  const Features features(in, dense);
  const Map grad_anchor = dense.output(grad_in.anchor), grad_modality = dense.output(grad_in.ir);
  with_type(common_type(in), [&](auto type) {
    const Stream<decltype(type)> stream(in.anchor, context.card, kResident);
    launch(triplet_gradient<decltype(type)>, stream.blocks(features.images), 0, context, features, grad_out.gap,
           grad_anchor, grad_modality, stream);
  });
  dense.finish();
}

}  // namespace pyfuse::cuda
