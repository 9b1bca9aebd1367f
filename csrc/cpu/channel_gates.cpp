// CMFC's or FFB's channel gates. There is little to compute; one call saves twenty of PyTorch's.
#include "cpu/scratch.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

float logistic(float z) { return 1 / (1 + std::exp(-z)); }

// The values on the way to one image's gates. Those indexed [source][pooling] follow the inputs.
class Activations {
 public:
  float *logit[2][2], *sigmoid[2][2];  // FFB has one sigmoid for a source's two poolings, the first
  float* softmax[2];                   // of the sum of both sources' sigmoids, scaled to mean 1

  Activations(Scratch& scratch, const ChannelGates::In& in)
      : in_(in), channels_(in.source[0].pooling[0].values.channels()) {
    for (int p = 0; p < 2; ++p) {
      softmax[p] = scratch.take<float>(channels_);
      for (int s = 0; s < 2; ++s)
        logit[s][p] = scratch.take<float>(channels_), sigmoid[s][p] = scratch.take<float>(channels_);
    }
  }

  int softmaxes() const { return in_.per_modality ? 1 : 2; }

  void compute(Index image) {
    for (int i = 0; i < 4; ++i) {
      const auto& [values, linear] = in_.source[i / 2].pooling[i % 2];
      for (int c = 0; c < channels_; ++c) {
        float sum = *linear.bias.at(c);
        for (int k = 0; k < channels_; ++k) sum += *linear.weight.at(c, k) * *values.at(image, k);
        logit[i / 2][i % 2][c] = sum;
      }
    }
    for (int p = 0; p < softmaxes(); ++p) {
      float total = 0;
      for (int c = 0; c < channels_; ++c) {
        for (int s = 0; s < 2; ++s)
          sigmoid[s][p][c] = logistic(in_.per_modality ? relu(logit[s][0][c]) + relu(logit[s][1][c]) : logit[s][p][c]);
        total += softmax[p][c] = std::exp(sigmoid[0][p][c] + sigmoid[1][p][c]);
      }
      for (int c = 0; c < channels_; ++c) softmax[p][c] *= float(channels_) / total;
    }
  }

 private:
  const ChannelGates::In& in_;
  int channels_;
};

}  // namespace

void forward(const ChannelGates::In& in, const ChannelGates::Out& out, const Context&) {
  Scratch scratch;
  Activations a(scratch, in);
  for (Index image = 0; image < out.gate[0].batch(); ++image) {
    a.compute(image);
    for (int c = 0; c < out.gate[0].channels(); ++c) {
      if (in.per_modality) {
        for (int s = 0; s < 2; ++s) *out.gate[s].at(image, c) = a.sigmoid[s][0][c] + a.softmax[0][c];
      } else {
        *out.gate[0].at(image, c) = (a.softmax[0][c] + a.softmax[1][c]) / 4;
      }
    }
  }
}

void backward(const ChannelGates::In& in, const ChannelGates::Out&, const ChannelGates::Out& grad_out,
              const ChannelGates::In& grad_in, const Context&) {
  Scratch scratch;
  Activations a(scratch, in);
  const int channels = grad_out.gate[0].channels();
  for (int i = 0; i < 4; ++i) {
    const auto& [values, linear] = grad_in.source[i / 2].pooling[i % 2];
    for (const Array& gradient : {values, linear.weight, linear.bias}) fill_zero(1, gradient);
  }
  for (Index image = 0; image < grad_out.gate[0].batch(); ++image) {
    a.compute(image);
    const auto grad_gate = [&](int s, int c) { return *grad_out.gate[s].at(image, c); };
    const auto grad_softmax = [&](int c) {
      return in.per_modality ? grad_gate(0, c) + grad_gate(1, c) : grad_gate(0, c) / 4;
    };
    for (int i = 0; i < 4; ++i) {
      const int s = i / 2, p = i % 2, unit = p % a.softmaxes();
      const auto &given = in.source[s].pooling[p], &wanted = grad_in.source[s].pooling[p];
      const float *softmax = a.softmax[unit], *sigmoid = a.sigmoid[s][unit];
      double mean_product = 0;
      for (int c = 0; c < channels; ++c) mean_product += double(softmax[c]) * grad_softmax(c) / channels;
      for (int c = 0; c < channels; ++c) {
        if (in.per_modality && a.logit[s][p][c] <= 0) continue;
        const float through_softmax = softmax[c] * float(grad_softmax(c) - mean_product);
        const float grad = (through_softmax + (in.per_modality ? grad_gate(s, c) : 0)) * sigmoid[c] * (1 - sigmoid[c]);
        if (wanted.linear.bias) *wanted.linear.bias.at(c) += grad;
        for (int k = 0; k < channels; ++k) {
          if (wanted.linear.weight) *wanted.linear.weight.at(c, k) += grad * *given.values.at(image, k);
          if (wanted.values) *wanted.values.at(image, k) += grad * *given.linear.weight.at(c, k);
        }
      }
    }
  }
}

}  // namespace pyfuse::PYFUSE_ISA
