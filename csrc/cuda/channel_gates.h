// One image's channel gates, which one block works out from the four poolings.
#pragma once

#include "cuda/fast_math.h"
#include "cuda/reduce.h"

namespace pyfuse::cuda {

constexpr int kLinearLayers = 4;  // numbered 2 * source + pooling
constexpr int kMaxGateChannels = 2 * kThreads;

// A value for each layer and channel.
using PerLayer = float[kLinearLayers][kMaxGateChannels];

PYFUSE_SHARED const auto& layer_of(const ChannelGates::In& in, int layer) {
  return in.source[layer / 2].pooling[layer % 2];
}

inline void check_gate_channels(const ChannelGates::In& in) {
  if (layer_of(in, 0).values.channels() > kMaxGateChannels)
    throw std::runtime_error("CUDA: the channel gates take at most 512 channels");
}

constexpr int kThreadsPerLayer = kThreads / kLinearLayers;

PYFUSE_DEVICE int own_layer() { return thread_number() / kThreadsPerLayer; }

// Two warps multiply a vector by their layer's weight, or by its transpose, and call `sink(row, total)`.
template <bool Transposed, class Sink>
PYFUSE_DEVICE void multiply(const Array& weight, const float* vector, Sink sink) {
  constexpr int kLanesPerRow = 4, kInFlight = 8;
  const int side = weight.channels(), thread = thread_number() % kThreadsPerLayer;
  PYFUSE_KEEP_LOOP
  for (int first_row = 0; first_row < side; first_row += kThreadsPerLayer / kLanesPerRow) {
    const int row = first_row + thread / kLanesPerRow, columns = row < side ? side : 0;
    float sum = 0;
    branch_on_type(weight.type, [&](auto type) {
      using T = decltype(type);
      const Index step = weight.stride[!Transposed];
      const Element<T>* own = static_cast<const Element<T>*>(weight.data) + row * weight.stride[Transposed];
      PYFUSE_KEEP_LOOP
      for (int first = thread % kLanesPerRow; first < columns; first += kInFlight * kLanesPerRow) {
        PYFUSE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const int column = first + i * kLanesPerRow, nearest = minimum(column, side - 1);
          const float product = to_float<T>(own[nearest * step]) * vector[nearest];
          sum += column < side ? product : 0.f;
        }
      }
    });
    sum = sum_over_lanes(sum, 1, kLanesPerRow);
    if (row < side && thread % kLanesPerRow == 0) sink(row, sum);
  }
}

// The whole block constructs it. FFB's two poolings share one sigmoid and one softmax, so both give the same here.
class ChannelAttention {
 public:
  // Fills `poolings` and `logits`, which lie in shared memory.
  PYFUSE_DEVICE ChannelAttention(const ChannelGates::In& in, Index image, PerLayer& poolings, PerLayer& logits)
      : logits_(logits), channels_(layer_of(in, 0).values.channels()), per_modality_(in.per_modality) {
    const int layer = own_layer();
    const Array &values = layer_of(in, layer).values, &bias = layer_of(in, layer).linear.bias;
    PYFUSE_KEEP_LOOP
    for (int c = lane_number(); c < channels_; c += kWarpSize) {
      if (warp_number() % 2) {
        logits[layer][c] = read(bias, bias.offset(c));
      } else {
        poolings[layer][c] = read(values, values.offset(image, c));
      }
    }
    __syncthreads();
    multiply<false>(layer_of(in, layer).linear.weight, poolings[layer],
                    [&](int c, float sum) { logits[layer][c] += sum; });
    __syncthreads();
    PYFUSE_UNROLL
    for (int pooling = 0; pooling < 2; ++pooling)
      scale_[pooling] = fast_reciprocal(mean([&](int c) { return numerator(pooling, c); }));
  }

  PYFUSE_DEVICE float logit(int source, int pooling, int c) const { return logits_[2 * source + pooling][c]; }

  PYFUSE_DEVICE float sigmoid(int source, int pooling, int c) const {
    return fast_sigmoid(per_modality_ ? relu(logit(source, 0, c)) + relu(logit(source, 1, c))
                                      : logit(source, pooling, c));
  }

  // Of the sum of both sources' sigmoids, scaled to mean 1.
  PYFUSE_DEVICE float softmax(int pooling, int c) const { return numerator(pooling, c) * scale_[pooling]; }

  template <class Body>
  PYFUSE_DEVICE void for_each_channel(Body body) const {
    PYFUSE_KEEP_LOOP
    for (int c = thread_number(); c < channels_; c += kThreads) body(c);
  }

  // Of `term(c)` over the channels. The whole block must call it.
  template <class Term>
  PYFUSE_DEVICE float mean(Term term) const {
    __shared__ float spare[kWarps];
    float sum = 0;
    for_each_channel([&](int c) { sum += term(c); });
    return sum_over_block(sum, spare) * fast_reciprocal(float(channels_));
  }

 private:
  PYFUSE_DEVICE float numerator(int pooling, int c) const {
    return fast_exp(sigmoid(0, pooling, c) + sigmoid(1, pooling, c));
  }

  const PerLayer& logits_;
  int channels_;
  bool per_modality_;
  float scale_[2];
};

// The whole block must call it.
PYFUSE_DEVICE void write_channel_gates(const ChannelGates::In& in, Index image, const Array (&gate)[2]) {
  __shared__ PerLayer poolings, logits;
  const ChannelAttention attention(in, image, poolings, logits);
  attention.for_each_channel([&](int c) {
    const Index offset = gate[0].offset(image, c);
    if (in.per_modality) {
      write(gate[0], offset, attention.sigmoid(0, 0, c) + attention.softmax(0, c));
      write(gate[1], offset, attention.sigmoid(1, 0, c) + attention.softmax(0, c));
    } else {
      write(gate[0], offset, (attention.softmax(0, c) + attention.softmax(1, c)) / 4);
    }
  });
}

}  // namespace pyfuse::cuda
