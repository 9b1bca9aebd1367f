// CMFC's or FFB's channel gates. There is little to compute; one call saves twenty of PyTorch's.
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

float logistic(float z) { return 1 / (1 + std::exp(-z)); }

// Turns `z` into its softmax, scaled to mean 1.
void soften(float* z, int count) {
  float total = 0;
  for (int c = 0; c < count; ++c) total += z[c] = std::exp(z[c]);
  for (int c = 0; c < count; ++c) z[c] *= float(count) / total;
}

}  // namespace

void forward(const ChannelGates::In& in, const ChannelGates::Out& out, const Context&) {
  Scratch scratch;
  const int channels = out.gate[0].channels();
  float *first = scratch.take<float>(channels), *second = scratch.take<float>(channels);
  for (Index image = 0; image < out.gate[0].batch(); ++image) {
    const auto linear = [&](int source, int pooling, int c) {
      const auto& [values, layer] = in.source[source].pooling[pooling];
      float sum = *layer.bias.at(c);
      for (int k = 0; k < channels; ++k) sum += *layer.weight.at(c, k) * *values.at(image, k);
      return sum;
    };
    if (in.per_modality) {
      for (int c = 0; c < channels; ++c) {
        for (int s = 0; s < 2; ++s) *out.gate[s].at(image, c) = logistic(relu(linear(s, 0, c)) + relu(linear(s, 1, c)));
        first[c] = *out.gate[0].at(image, c) + *out.gate[1].at(image, c);
      }
      soften(first, channels);
      for (int i = 0; i < 2 * channels; ++i) *out.gate[i % 2].at(image, i / 2) += first[i / 2];
    } else {
      for (int c = 0; c < channels; ++c) {
        first[c] = logistic(linear(0, 0, c)) + logistic(linear(1, 0, c));
        second[c] = logistic(linear(0, 1, c)) + logistic(linear(1, 1, c));
      }
      soften(first, channels), soften(second, channels);
      for (int c = 0; c < channels; ++c) *out.gate[0].at(image, c) = (first[c] + second[c]) / 4;
    }
  }
}

}  // namespace pyfuse::PYFUSE_ISA
