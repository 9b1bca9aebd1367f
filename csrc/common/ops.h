// Each op's arguments. Python has checked every shape, type and option, and csrc/arguments.h gives its names for them.
// Inputs have any strides. Outputs are dense, and feature maps among them are channels-last.
//
// A backward kernel gets the inputs, the outputs that the op keeps, and the outputs' gradients. It writes each array
// of `grad_in` that is present, and reads options from `in` only.
#pragma once

#include "common/array.h"

namespace pyfuse {

// What a CPU kernel needs beside its arrays. CUDA has its own, in cuda/basics.h.
struct Context {
  int threads;
};

struct Conv {
  Array weight, bias;
};

// On CUDA the weight may also be 1x3, 3x1 or 1x1, and dilated.
struct Conv3x3 {
  struct In {
    Array x;
    Conv conv;
    Array skip;  // its gradient is that of x, and is written there only
    float slope;
    int dilation;
  };
  struct Out {
    Array y;
  };
};

struct NormedConv3x3 {
  struct In {
    Array x;
    Conv conv, norm;
    Array mean, variance, skip;
    float slope, eps;
  };
  using Out = Conv3x3::Out;
};

struct BatchNorm {
  struct In {
    Array x;
    Conv norm;
    float eps;
    bool relu;
  };
  struct Out {
    Array y;
    Array mean, variance;  // float32; they are kept, and have no gradients
  };
};

struct SigmoidGate {
  struct In {
    Array x, local, channel;
  };
  struct Out {
    Array y;
  };
};

struct Hpdcb {
  static constexpr int kBranches = 3;  // of dilation 1, 2 and 3
  struct In {
    Array x;
    Conv square;
    struct {
      Conv row, column;
    } branch[kBranches];
  };
  struct Out {
    Array y;
    Array active;  // bytes: bit d is set where the branch of dilation d passed its last ReLU, bit 0 for the 3x3
  };
};

struct Pool {
  struct In {
    Array x;
  };
  struct Out {
    Array mean, max, maps;
    Array ties;  // how many positions hold each channel's maximum
  };
};

struct SpatialAttention {
  static constexpr int kTaps = 7;
  struct In {
    struct {
      Array maps;
      Conv conv;
    } source[2];
  };
  struct Out {
    Array gate[2];  // a gate that nothing used has no gradient, which counts as zero
    Array shared;
  };
};

struct Gate {
  struct In {
    Array x, channel, spatial;
  };
  struct Out {
    Array y;
  };
};

// An op's map together with its poolings.
template <class Op>
struct Pooled {
  using In = typename Op::In;
  struct Out {
    Array y;
    Pool::Out poolings;
  };
};

struct ChannelGates {
  struct In {
    struct {
      struct {
        Array values;
        Conv linear;
      } pooling[2];  // the means, and the maxima
    } source[2];
    bool per_modality;  // FFB's gate for each source, and not CMFC's one gate
  };
  struct Out {
    Array gate[2];
  };
};

// All the gates of one block. One group of maps gives FFB's, two of each kind. Two groups give CMFC's, one of each.
struct AttentionGates {
  struct In {
    SpatialAttention::In spatial;
    ChannelGates::In channel;
  };
  struct Out {
    Array spatial[2], channel[2];
  };
};

struct Merge {
  struct In {
    Gate::In source[2];
    Conv conv[2];  // after the channel gates, and after the spatial gates
  };
  struct Out {
    Array y;
  };
};

struct BlockMeans {
  struct In {
    Array image;
    int side;
  };
  struct Out {
    Array means;
  };
};

struct BlockMix {
  struct In {
    Array ir, vi, changes;
    int side;
  };
  struct Out {
    Array fused;
  };
};

struct UnitLuma {
  struct In {
    Array image;
  };
  struct Out {
    Array luma;
  };
};

struct WithLuma {
  struct In {
    Array image, luma, coverage;
  };
  struct Out {
    Array image;
  };
};

struct Triplet {
  struct In {
    Array anchor, ir, vi;
  };
  struct Out {
    Array gap;
  };
};

struct Saliency {
  static constexpr int kLevels = 256;
  struct In {
    Array image;
  };
  struct Out {
    Array saliency;
  };
};

// A loss gives each plane's mean, and that mean's gradient in its first kGrads images where one is wanted.
template <class Op, int Images, int Grads = 1>
struct Loss {
  static constexpr int kImages = Images, kGrads = Grads;
  struct In {
    Array image[Images];
  };
  struct Out {
    Array mean, grad[Grads];
  };
};

struct Ssim : Loss<Ssim, 2, 2> {  // x, y
  struct In : Loss::In {
    float data_range;
    bool luminance;
  };
};

struct SelectedSsim : Loss<SelectedSsim, 3> {  // fused, ir, vi
  struct In : Loss::In {
    float tie;
  };
};

struct Detail : Loss<Detail, 3> {};                  // fused, ir, vi
struct SignedDetail : Loss<SignedDetail, 3> {};      // fused, ir, vi
struct Reconstruction : Loss<Reconstruction, 2> {};  // rebuilt, source

struct Content : Loss<Content, 3> {  // fused, ir, vi
  struct In : Loss::In {
    float xi;
  };
};

struct Intensity : Loss<Intensity, 5> {  // fused, ir, vi, and their saliencies if given
  struct In : Loss::In {
    float floor;
  };
};

// A metric reads infrared, visible and fused as three channels, and gives each triple's float64 sums.
template <class Op, int Sums>
struct Metric {
  static constexpr int kSums = Sums;
  struct In {
    Array images;
  };
  struct Out {
    Array sums;
  };
};

struct GradientSums : Metric<GradientSums, 9> {
  struct In : Metric::In {
    double divisor, tie;
    int parts;
  };
};

struct VifSums : Metric<VifSums, 4> {
  struct In : Metric::In {
    int side;
    bool capped;
  };
};

struct SsimSums : Metric<SsimSums, 4> {
  struct In : Metric::In {
    bool box;
    double data_range;
  };
};

struct FmiSum : Metric<FmiSum, 1> {};
struct MefSsimSum : Metric<MefSsimSum, 1> {};

struct Shrink {
  struct In {
    Array images, filters;
    bool cover;
  };
  struct Out {
    Array images;
  };
};

}  // namespace pyfuse

#define PYFUSE_OPS_WITH_BACKWARD(X)      \
  X(conv3x3, Conv3x3)                    \
  X(hpdcb, Hpdcb)                        \
  X(pool, Pool)                          \
  X(spatial_attention, SpatialAttention) \
  X(gate, Gate)                          \
  X(merge, Merge)                        \
  X(channel_gates, ChannelGates)         \
  X(batch_norm, BatchNorm)               \
  X(sigmoid_gate, SigmoidGate)           \
  X(block_means, BlockMeans)             \
  X(block_mix, BlockMix)                 \
  X(triplet, Triplet)

#define PYFUSE_OPS(X)                \
  PYFUSE_OPS_WITH_BACKWARD(X)        \
  X(normed_conv3x3, NormedConv3x3)   \
  X(pooled_hpdcb, Pooled<Hpdcb>)     \
  X(pooled_gate, Pooled<Gate>)       \
  X(attention_gates, AttentionGates) \
  X(unit_luma, UnitLuma)             \
  X(with_luma, WithLuma)             \
  X(saliency, Saliency)              \
  X(ssim, Ssim)                      \
  X(selected_ssim, SelectedSsim)     \
  X(detail, Detail)                  \
  X(signed_detail, SignedDetail)     \
  X(reconstruction, Reconstruction)  \
  X(content, Content)                \
  X(intensity, Intensity)            \
  X(gradient_sums, GradientSums)     \
  X(fmi_sum, FmiSum)                 \
  X(vif_sums, VifSums)               \
  X(ssim_sums, SsimSums)             \
  X(mef_ssim_sum, MefSsimSum)        \
  X(shrink, Shrink)

#define PYFUSE_DECLARE_FORWARD(name, Op) void forward(const Op::In& in, const Op::Out& out, const Context& context);
#define PYFUSE_DECLARE_BACKWARD(name, Op)                                                             \
  void backward(const Op::In& in, const Op::Out& out, const Op::Out& grad_out, const Op::In& grad_in, \
                const Context& context);
#define PYFUSE_DECLARE_KERNELS(target)              \
  namespace pyfuse::target {                        \
  PYFUSE_OPS(PYFUSE_DECLARE_FORWARD)                \
  PYFUSE_OPS_WITH_BACKWARD(PYFUSE_DECLARE_BACKWARD) \
  }
