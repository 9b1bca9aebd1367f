// All the gates of a CMFC or an FFB in two launches. The first is the spatial attention's. The second finishes its
// softmax and combines the spatial gates, while one more block for each image works out the channel gates.
// Bytes  per pixel, in the second launch: 3 values for CMFC and 5 for FFB.
// Flops  about 4 per pixel.
// Limit  memory bandwidth.
#include "cuda/channel_gates.h"
#include "cuda/spatial_attention.h"

namespace pyfuse::cuda {
namespace {

struct Job {
  ChannelGates::In channel;
  AttentionGates::Out out;
  Array numerators;
  PositionSums sums;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 4) combine_gates(const __grid_constant__ Job job, const Strips strips) {
  const Index image = strips.image();
  if (image >= job.numerators.batch()) {
    const unsigned strip_blocks = unsigned(job.numerators.batch()) * strips.blocks_per_image;
    return write_channel_gates(job.channel, blockIdx.x - strip_blocks, job.out.channel);
  }
  const PerGroup scale = job.sums.one_over_mean(image);
  const Element<T>* numerators = plane<T>(job.numerators, image * job.numerators.channels());
  Element<T>* first = plane<T>(job.out.spatial[0], image);
  if (job.numerators.channels() == 1) {
    Element<T>* second = plane<T>(job.out.spatial[1], image);
    strips.for_each_position(
        [&](int pixel) {
          return float3{to_float<T>(first[pixel]), to_float<T>(second[pixel]), to_float<T>(numerators[pixel])};
        },
        [&](int pixel, float3 here) {
          first[pixel] = to_element<T>(fmaf(here.z, scale.first, here.x));
          second[pixel] = to_element<T>(fmaf(here.z, scale.first, here.y));
        });
  } else {
    const Element<T>* others = plane<T>(job.numerators, 2 * image + 1);
    strips.for_each_position(
        [&](int pixel) { return PerGroup{to_float<T>(numerators[pixel]), to_float<T>(others[pixel])}; },
        [&](int pixel, PerGroup here) {
          first[pixel] = to_element<T>(here.first * (scale.first / 4) + here.second * (scale.second / 4));
        });
  }
}

}  // namespace

void forward(const AttentionGates::In& in, const AttentionGates::Out& out, const Context& context) {
  check_gate_channels(in.channel);
  const Array& like = out.spatial[0];
  const Index images = like.batch(), groups = in.spatial.source[0].conv.weight.batch();
  const Array numerators{context.workspace<char>(images * groups * like.pixels() * bytes_of(like.type)),
                         {images, groups, like.height(), like.width()},
                         {groups * like.pixels(), like.pixels(), like.width(), 1},
                         like.type};
  // FFB's gates are the sigmoids plus the softmax, so they start as the sigmoids. CMFC needs only the softmax.
  SpatialAttention::Out attention{{}, numerators};
  if (groups == 1) attention.gate[0] = out.spatial[0], attention.gate[1] = out.spatial[1];
  const Job job{in.channel, out, numerators, write_numerators(in.spatial, attention, context)};
  const Strips strips(like, context.card);
  with_type(like.type, [&](auto type) {
    launch(combine_gates<decltype(type)>, {strips.blocks(images).x + images}, 0, context, job, strips);
  });
}

}  // namespace pyfuse::cuda
