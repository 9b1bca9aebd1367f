// One image's channel gates, which one block works out from the four poolings.
#pragma once

#include "cuda/fast_math.h"
#include "cuda/reduce.h"

namespace pyfuse::cuda {

constexpr int kLinearLayers = 4;  // numbered 2 * source + pooling
constexpr int kMostGateChannels = 2 * kThreads;

// A value for each layer and channel.
using PerLayer = float[kLinearLayers][kMostGateChannels];

PYFUSE_SHARED const auto& layer_of(const ChannelGates::In& in, int layer) {
  return in.source[layer / 2].pooling[layer % 2];
}

inline void check_gate_channels(const ChannelGates::In& in) {
  if (layer_of(in, 0).values.channels() > kMostGateChannels)
    throw std::runtime_error("CUDA: the channel gates take at most 512 channels");
}

// Calls `sink(layer, row, total)` with the sum of `term(layer, row, column)` over the columns of four square matrices.
// Neighbouring lanes take neighbouring columns. The whole block must call it.
template <class Term, class Sink>
PYFUSE_DEVICE void sum_rows(int side, Term term, Sink sink) {
  const int log_lanes = side <= 8 ? 3 : side <= 16 ? 4 : 5, lanes = 1 << log_lanes;
  const int first_column = thread_number() & (lanes - 1);
  for (int first_row = 0; first_row < side; first_row += kThreads >> log_lanes) {
    const int row = first_row + (thread_number() >> log_lanes);
    float sums[kLinearLayers] = {};
    PYFUSE_KEEP_LOOP
    for (int column = first_column; row < side && column < side; column += lanes) {
      PYFUSE_UNROLL
      for (int layer = 0; layer < kLinearLayers; ++layer) sums[layer] += term(layer, row, column);
    }
    PYFUSE_UNROLL
    for (int layer = 0; layer < kLinearLayers; ++layer) {
      const float total = sum_over_lanes(sums[layer], 1, lanes);
      if (row < side && first_column == 0) sink(layer, row, total);
    }
  }
}

// The whole block constructs it. FFB's two poolings share one sigmoid and one softmax, so both give the same here.
class ChannelAttention {
 public:
  PYFUSE_DEVICE ChannelAttention(const ChannelGates::In& in, Index image, PerLayer& logits)
      : logits_(logits), channels_(layer_of(in, 0).values.channels()), per_modality_(in.per_modality) {
    sum_rows(
        channels_,
        [&](int layer, int row, int column) {
          const auto& [values, linear] = layer_of(in, layer);
          const float bias = column == 0 ? read(linear.bias, linear.bias.offset(row)) : 0.f;
          return read(linear.weight, linear.weight.offset(row, column)) * read(values, values.offset(image, column)) +
                 bias;
        },
        [&](int layer, int c, float logit) { logits[layer][c] = logit; });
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
  __shared__ PerLayer logits;
  const ChannelAttention attention(in, image, logits);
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
