// An 8-bit picture's luma, and the picture with another luma. The loops are plain, for the compiler to vectorise.
#include "common/luma_terms.h"
#include "cpu/features.h"

namespace pyfuse::PYFUSE_ISA {
namespace {

constexpr int kLongRun = 1024;

// The run's pixels side by side: in place if they lie so, or else copied to `spare`.
template <int Channels, class T>
const T* packed(const Array& image, const Run& run, T* spare) {
  const T* from = image.at<T>(run.image, 0, run.y, run.x);
  if (image.stride[3] == Channels && (Channels == 1 || image.stride[1] == 1)) return from;
  for (int i = 0; i < run.count * Channels; ++i)
    spare[i] = from[i / Channels * image.stride[3] + i % Channels * image.stride[1]];
  return spare;
}

// Calls `body(run, its samples, channels as a type)`.
template <class Body>
void for_each_long_run(const Array& samples, int threads, Body body) {
  const Grid grid = bands(samples.batch(), samples, 1 << 14);
  parallel_for(threads, grid.count(), [&](Index item, int) {
    uint8_t spare[3 * kLongRun];
    for_each_run<kLongRun>(grid[item], [&](const Run& run) {
      if (samples.channels() == 1) return body(run, packed<1>(samples, run, spare), std::integral_constant<int, 1>());
      body(run, packed<3>(samples, run, spare), std::integral_constant<int, 3>());
    });
  });
}

}  // namespace

void forward(const UnitLuma::In& in, const UnitLuma::Out& out, const Context& context) {
  for_each_long_run(in.image, context.threads, [&](const Run run, const uint8_t* __restrict from, auto channels) {
    float* __restrict to = out.luma.at(run.image, 0, run.y, run.x);
    for (int i = 0; i < run.count; ++i) to[i] = luma_of<channels()>(from + channels() * i) / 255;
  });
}

void forward(const WithLuma::In& in, const WithLuma::Out& out, const Context& context) {
  for_each_long_run(in.image, context.threads, [&](const Run run, const uint8_t* __restrict from, auto channels) {
    float spare[kLongRun], change[kLongRun];
    const float* luma = packed<1>(in.luma, run, spare);
    for (int i = 0; i < run.count; ++i) change[i] = luma_of<channels()>(from + channels() * i);
    for (int i = 0; i < run.count; i += kLanes)
      store(change + i, luma_change(load(change + i, run.count - i), load(luma + i, run.count - i)));
    if (in.coverage) {
      const float* coverage = packed<1>(in.coverage, run, spare);
      for (int i = 0; i < run.count; ++i) change[i] *= coverage[i];
    }
    uint8_t* __restrict to = out.image.at<uint8_t>(run.image, 0, run.y, run.x);
    for (int i = 0; i < run.count; ++i) {
      const int16_t step = int16_t(int((change[i] + kRounder) - kRounder));
      for (int c = 0; c < channels(); ++c)
        to[channels() * i + c] = uint8_t(std::clamp<int16_t>(int16_t(from[channels() * i + c] + step), 0, 255));
    }
  });
}

}  // namespace pyfuse::PYFUSE_ISA
