// CMFC's or FFB's channel gates. The backward pass recomputes them, and its second launch sums over the batch.
// Tile   one image for each block.
// Bytes  4 C^2 weights for each image, twice that backward, mostly from the L2 cache.
// Flops  per image: forward 8 C^2, backward 24 C^2.
// Limit  the latency of a launch and a few loads; there is little to compute.
#include "cuda/channel_gates.h"

namespace pyfuse::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, 2)
    channel_gates(const __grid_constant__ ChannelGates::In in, const __grid_constant__ ChannelGates::Out out) {
  write_channel_gates(in, blockIdx.x, out.gate);
}

// What the weights' gradients need of one image, layer and channel.
struct Saved {
  float pooling, grad_logit;
};

// Writes the poolings' gradients, and fills `saved`, which is [image][layer][channel].
__global__ void __launch_bounds__(kThreads, 2)
    channel_gates_gradient(const __grid_constant__ ChannelGates::In in, const __grid_constant__ ChannelGates::Out grad,
                           const __grid_constant__ ChannelGates::In wanted, Saved* saved) {
  __shared__ PerLayer poolings, logits, grad_logits;
  const Index image = blockIdx.x;
  const int channels = grad.gate[0].channels();
  const ChannelAttention attention(in, image, poolings, logits);
  const auto grad_gate = [&](int source, int c) { return read(grad.gate[source], grad.gate[source].offset(image, c)); };
  const auto grad_softmax = [&](int c) {
    return in.per_modality ? grad_gate(0, c) + grad_gate(1, c) : grad_gate(0, c) / 4;
  };
  PYFUSE_UNROLL
  for (int pooling = 0; pooling < 2; ++pooling) {
    const float mean_product = attention.mean([&](int c) { return attention.softmax(pooling, c) * grad_softmax(c); });
    attention.for_each_channel([&](int c) {
      const float by_softmax = attention.softmax(pooling, c) * (grad_softmax(c) - mean_product);
      PYFUSE_UNROLL
      for (int source = 0; source < 2; ++source) {
        const float sigmoid = attention.sigmoid(source, pooling, c);
        const float grad_sigmoid = in.per_modality ? by_softmax + grad_gate(source, c) : by_softmax;
        const bool blocked = in.per_modality && attention.logit(source, pooling, c) <= 0;
        const int layer = 2 * source + pooling;
        grad_logits[layer][c] = blocked ? 0.f : grad_sigmoid * sigmoid * (1 - sigmoid);
        saved[(image * kLinearLayers + layer) * channels + c] = {poolings[layer][c], grad_logits[layer][c]};
      }
    });
  }
  __syncthreads();
  const Array& values = layer_of(wanted, own_layer()).values;
  if (!values) return;
  multiply<true>(layer_of(in, own_layer()).linear.weight, grad_logits[own_layer()],
                 [&](int c, float grad_pooling) { write(values, values.offset(image, c), grad_pooling); });
}

// A thread sums one weight's gradient over the batch, and that of its row's bias. blockIdx.y is the layer.
__global__ void __launch_bounds__(kThreads, 2)
    linear_gradient(const Saved* saved, int images, int channels, const __grid_constant__ ChannelGates::In wanted) {
  const int layer = int(blockIdx.y), weight = int(blockIdx.x) * kThreads + thread_number();
  const int output = weight / channels, input = weight % channels;
  if (output >= channels) return;
  float for_weight = 0, for_bias = 0;
#pragma unroll 8
  for (int image = 0; image < images; ++image) {
    const Saved* own = saved + (Index{image} * kLinearLayers + layer) * channels;
    for_weight += own[output].grad_logit * own[input].pooling, for_bias += own[output].grad_logit;
  }
  const Conv& linear = layer_of(wanted, layer).linear;
  if (linear.weight) write(linear.weight, weight, for_weight);
  if (linear.bias && input == 0) write(linear.bias, output, for_bias);
}

}  // namespace

void forward(const ChannelGates::In& in, const ChannelGates::Out& out, const Context& context) {
  check_gate_channels(in);
  launch(channel_gates, {out.gate[0].batch()}, 0, context, in, out);
}

void backward(const ChannelGates::In& in, const ChannelGates::Out&, const ChannelGates::Out& grad_out,
              const ChannelGates::In& grad_in, const Context& context) {
  check_gate_channels(in);
  const Index images = grad_out.gate[0].batch();
  const int channels = grad_out.gate[0].channels();
  auto* saved = context.workspace<Saved>(images * kLinearLayers * channels);
  launch(channel_gates_gradient, {images}, 0, context, in, grad_out, grad_in, saved);
  launch(linear_gradient, {ceil_div(channels * channels, kThreads), kLinearLayers}, 0, context, saved, int(images),
         channels, grad_in);
}

}  // namespace pyfuse::cuda
