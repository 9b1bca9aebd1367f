// The names under which Python knows the fields of common/ops.h, in the order in which it passes them.
// The tests compare them with each op's signature in pyfuse/ops.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "common/ops.h"

namespace pyfuse {

// Where each field of one `In` or `Out` lies.
class Fields {
 public:
  enum class Kind { kTensor, kBool, kInt, kFloat, kDouble };
  struct Field {
    std::string name;
    Kind kind;
    size_t offset;
  };
  std::vector<Field> tensors, options;

  explicit Fields(const void* whole) : start_(static_cast<const char*>(whole)) {}

  Fields& operator()(const std::string& name, const Array& field) { return add(tensors, name, Kind::kTensor, &field); }
  Fields& operator()(const std::string& name, const bool& field) { return add(options, name, Kind::kBool, &field); }
  Fields& operator()(const std::string& name, const int& field) { return add(options, name, Kind::kInt, &field); }
  Fields& operator()(const std::string& name, const float& field) { return add(options, name, Kind::kFloat, &field); }
  Fields& operator()(const std::string& name, const double& field) { return add(options, name, Kind::kDouble, &field); }
  Fields& operator()(const std::string& prefix, const Conv& conv) {
    return (*this)(prefix + "weight", conv.weight)(prefix + "bias", conv.bias);
  }

 private:
  Fields& add(std::vector<Field>& list, const std::string& name, Kind kind, const void* field) {
    list.push_back({name, kind, size_t(static_cast<const char*>(field) - start_)});
    return *this;
  }

  const char* start_;
};

inline const std::string kSources[] = {"ir_", "vi_"};

inline void name(Fields& f, const Conv3x3::In& in) {
  f("x", in.x)("", in.conv)("skip", in.skip)("slope", in.slope)("dilation", in.dilation);
}

inline void name(Fields& f, const NormedConv3x3::In& in) {
  f("x", in.x)("", in.conv)("norm_", in.norm)("mean", in.mean)("variance", in.variance)("skip", in.skip);
  f("slope", in.slope)("eps", in.eps);
}

inline void name(Fields& f, const BatchNorm::In& in) { f("x", in.x)("", in.norm)("eps", in.eps)("relu", in.relu); }
inline void name(Fields& f, const BatchNorm::Out& out) { f("y", out.y)("mean", out.mean)("variance", out.variance); }

inline void name(Fields& f, const SigmoidGate::In& in) { f("x", in.x)("local", in.local)("channel", in.channel); }

inline void name(Fields& f, const Hpdcb::In& in) {
  f("x", in.x)("square_", in.square);
  for (int i = 0; i < Hpdcb::kBranches; ++i) {
    const std::string dilation = std::to_string(i + 1) + "_";
    f("row" + dilation, in.branch[i].row)("column" + dilation, in.branch[i].column);
  }
}
inline void name(Fields& f, const Hpdcb::Out& out) { f("y", out.y)("active", out.active); }

inline void name(Fields& f, const Pool::In& in) { f("x", in.x); }
inline void name(Fields& f, const Pool::Out& out) {
  f("mean", out.mean)("max", out.max)("maps", out.maps)("ties", out.ties);
}

inline void name(Fields& f, const Gate::In& in) { f("x", in.x)("channel", in.channel)("spatial", in.spatial); }

inline void name(Fields& f, const SpatialAttention::In& in) {
  for (int s = 0; s < 2; ++s) f(kSources[s] + "maps", in.source[s].maps)(kSources[s], in.source[s].conv);
}
inline void name(Fields& f, const SpatialAttention::Out& out) {
  f("ir_gate", out.gate[0])("vi_gate", out.gate[1])("shared", out.shared);
}

inline void name(Fields& f, const ChannelGates::In& in) {
  for (int i = 0; i < 4; ++i) {
    const std::string pooling = kSources[i / 2] + (i % 2 ? "max" : "mean");
    const auto& [values, linear] = in.source[i / 2].pooling[i % 2];
    f(pooling, values)(pooling + "_", linear);
  }
  f("per_modality", in.per_modality);
}
inline void name(Fields& f, const ChannelGates::Out& out) { f("gate", out.gate[0])("vi_gate", out.gate[1]); }

inline void name(Fields& f, const AttentionGates::In& in) { name(f, in.spatial), name(f, in.channel); }
inline void name(Fields& f, const AttentionGates::Out& out) {
  f("channel", out.channel[0])("spatial", out.spatial[0])("vi_channel", out.channel[1])("vi_spatial", out.spatial[1]);
}

inline void name(Fields& f, const Merge::In& in) {
  f("ir", in.source[0].x)("ir_channel", in.source[0].channel)("ir_spatial", in.source[0].spatial);
  f("vi", in.source[1].x)("vi_channel", in.source[1].channel)("vi_spatial", in.source[1].spatial);
  f("channel_", in.conv[0])("spatial_", in.conv[1]);
}

inline void name(Fields& f, const BlockMeans::In& in) { f("image", in.image)("side", in.side); }
inline void name(Fields& f, const BlockMeans::Out& out) { f("means", out.means); }

inline void name(Fields& f, const BlockMix::In& in) {
  f("ir", in.ir)("vi", in.vi)("changes", in.changes)("side", in.side);
}
inline void name(Fields& f, const BlockMix::Out& out) { f("fused", out.fused); }

inline void name(Fields& f, const UnitLuma::In& in) { f("image", in.image); }
inline void name(Fields& f, const UnitLuma::Out& out) { f("luma", out.luma); }

inline void name(Fields& f, const WithLuma::In& in) { f("image", in.image)("luma", in.luma)("coverage", in.coverage); }
inline void name(Fields& f, const WithLuma::Out& out) { f("image", out.image); }

inline void name(Fields& f, const Triplet::In& in) { f("anchor", in.anchor)("ir", in.ir)("vi", in.vi); }
inline void name(Fields& f, const Triplet::Out& out) { f("gap", out.gap); }

inline void name(Fields& f, const Saliency::In& in) { f("image", in.image); }
inline void name(Fields& f, const Saliency::Out& out) { f("saliency", out.saliency); }

inline Fields& name_triple(Fields& f, const Array* image) {
  return f("fused", image[0])("ir", image[1])("vi", image[2]);
}

inline void name(Fields& f, const Ssim::In& in) {
  f("x", in.image[0])("y", in.image[1])("data_range", in.data_range)("luminance", in.luminance);
}
inline void name(Fields& f, const Ssim::Out& out) { f("mean", out.mean)("x_grad", out.grad[0])("y_grad", out.grad[1]); }
inline void name(Fields& f, const SelectedSsim::In& in) { name_triple(f, in.image)("tie", in.tie); }
inline void name(Fields& f, const Detail::In& in) { name_triple(f, in.image); }
inline void name(Fields& f, const SignedDetail::In& in) { name_triple(f, in.image); }
inline void name(Fields& f, const Reconstruction::In& in) { f("rebuilt", in.image[0])("source", in.image[1]); }
inline void name(Fields& f, const Content::In& in) { name_triple(f, in.image)("xi", in.xi); }
inline void name(Fields& f, const Intensity::In& in) {
  name_triple(f, in.image)("ir_saliency", in.image[3])("vi_saliency", in.image[4])("floor", in.floor);
}

inline void name(Fields& f, const GradientSums::In& in) {
  f("images", in.images)("divisor", in.divisor)("tie", in.tie)("parts", in.parts);
}
inline void name(Fields& f, const FmiSum::In& in) { f("images", in.images); }
inline void name(Fields& f, const VifSums::In& in) { f("images", in.images)("side", in.side)("capped", in.capped); }
inline void name(Fields& f, const SsimSums::In& in) {
  f("images", in.images)("box", in.box)("data_range", in.data_range);
}
inline void name(Fields& f, const MefSsimSum::In& in) { f("images", in.images); }

inline void name(Fields& f, const Shrink::In& in) { f("images", in.images)("filters", in.filters)("cover", in.cover); }
inline void name(Fields& f, const Shrink::Out& out) { f("images", out.images); }

// Outputs of a form that several ops share, told apart by their members.
template <class Out>
auto name(Fields& f, const Out& out) -> std::enable_if_t<sizeof out == sizeof out.y> {
  f("y", out.y);
}

template <class Out>
auto name(Fields& f, const Out& out) -> decltype(void(out.poolings)) {
  f("y", out.y)("mean", out.poolings.mean)("max", out.poolings.max)("maps", out.poolings.maps);
}

template <class Out>
auto name(Fields& f, const Out& out) -> decltype(void(out.grad)) {
  f("mean", out.mean)("grad", out.grad[0]);
}

template <class Out>
auto name(Fields& f, const Out& out) -> decltype(void(out.sums)) {
  f("sums", out.sums);
}

template <class Struct>
const Fields& fields_of() {
  static const Struct kExample{};
  static const Fields kFields = [] {
    Fields fields(&kExample);
    name(fields, kExample);
    return fields;
  }();
  return kFields;
}

}  // namespace pyfuse
