// Saliency as a histogram, a table and a look-up; and the intensity loss with its gradient in one pass.
// Bytes  per pixel: saliency 12; the loss 24, whether it is given the saliency maps or counts the sources itself.
// Flops  under 50 per pixel.
// Limit  memory bandwidth for saliency, and instruction issue for the loss, at 8 warp instructions a pixel. One thread
//        makes each table, which a small image waits for. Where most of an image has one level, shared-memory atomics.
#include "common/saliency_terms.h"
#include "cuda/stream.h"

namespace pyfuse::cuda {
namespace {

constexpr int kLevels = Saliency::kLevels;
static_assert(kLevels == kThreads, "one thread looks after each level");

// Every plane as an image of one channel.
Strips plane_strips(const Array& image, const Card& card) {
  return Strips(image.batch() * image.channels(), image.pixels(), kThreads, card);
}

template <class Body>
PYFUSE_DEVICE void for_each_pixel(const Strips& strips, Body body) {
  for (int pixel = strips.first() + thread_number(); pixel < strips.end(); pixel += kThreads) body(pixel);
}

PYFUSE_DEVICE float read_plane(const Array& array, Index plane, int pixel) {
  const Index image = plane / array.channels(), c = plane % array.channels();
  // Most images have no gap between rows, and need no division.
  if (array.stride[2] == array.width() * array.stride[3]) return read(array, array.offset(image, c, 0, pixel));
  return read(array, array.offset(image, c, pixel / int(array.width()), pixel % int(array.width())));
}

__global__ void __launch_bounds__(kThreads)
    count_levels(const __grid_constant__ Array image, const Strips strips, unsigned* parts) {
  unsigned* counts = reinterpret_cast<unsigned*>(shared_memory());
  counts[thread_number()] = 0;
  __syncthreads();
  for_each_pixel(strips,
                 [&](int pixel) { atomicAdd(counts + int(grey_level(read_plane(image, strips.image(), pixel))), 1u); });
  __syncthreads();
  parts[Index{blockIdx.x} * kLevels + thread_number()] = counts[thread_number()];
}

__global__ void __launch_bounds__(kThreads) make_table(const unsigned* parts, int parts_per_plane, float* tables) {
  unsigned *counts = reinterpret_cast<unsigned*>(shared_memory()), count = 0;
  for (int part = 0; part < parts_per_plane; ++part)
    count += parts[(Index{blockIdx.x} * parts_per_plane + part) * kLevels + thread_number()];
  counts[thread_number()] = count;
  __syncthreads();
  if (thread_number() == 0) saliency_table(counts, tables + Index{blockIdx.x} * kLevels);
}

// One table for each plane.
const float* saliency_tables(const Array& image, const Context& context) {
  const Strips strips = plane_strips(image, context.card);
  const Index planes = image.batch() * image.channels();
  auto* parts = context.workspace<unsigned>(strips.blocks(planes).x * kLevels);
  float* tables = context.workspace(planes * kLevels);
  launch(count_levels, strips.blocks(planes), kLevels * sizeof(unsigned), context, image, strips, parts);
  launch(make_table, {planes}, kLevels * sizeof(unsigned), context, parts, strips.blocks_per_image, tables);
  return tables;
}

PYFUSE_DEVICE float look_up(const float* tables, Index plane, float value) {
  return tables[plane * kLevels + int(grey_level(value))];
}

__global__ void __launch_bounds__(kThreads)
    saliency(const __grid_constant__ Array image, const __grid_constant__ Array out, const Strips strips,
             const float* tables) {
  const Index plane = strips.image();
  for_each_pixel(strips, [&](int pixel) {
    const float value = read_plane(image, plane, pixel);
    write(out, plane * strips.pixels + pixel, look_up(tables, plane, value) + 0.f * value);  // a NaN must show
  });
}

struct IntensityJob {
  Intensity::In in;
  Array grad;
  const float* tables[2];  // in place of the saliency maps, if those are not given
  float floor;
};

__global__ void __launch_bounds__(kThreads)
    intensity(const __grid_constant__ IntensityJob job, const Strips strips, float* parts) {
  const Index plane = strips.image();
  float sum = 0;
  for_each_pixel(strips, [&](int pixel) {
    float values[Intensity::kImages];
    PYFUSE_UNROLL
    for (int i = 0; i < 3; ++i) values[i] = read_plane(job.in.image[i], plane, pixel);
    PYFUSE_UNROLL
    for (int i = 0; i < 2; ++i)
      values[3 + i] =
          job.tables[i] ? look_up(job.tables[i], plane, values[1 + i]) : read_plane(job.in.image[3 + i], plane, pixel);
    const float error = intensity_error(values, job.floor);
    sum += error * error;
    if (job.grad) write(job.grad, plane * strips.pixels + pixel, 2 * error / float(strips.pixels));
  });
  sum = sum_over_block(sum, reinterpret_cast<float*>(shared_memory()));
  if (thread_number() == 0) parts[blockIdx.x] = sum;
}

}  // namespace

void forward(const Saliency::In& in, const Saliency::Out& out, const Context& context) {
  const Strips strips = plane_strips(in.image, context.card);
  launch(saliency, strips.blocks(in.image.batch() * in.image.channels()), 0, context, in.image, out.saliency, strips,
         saliency_tables(in.image, context));
}

void forward(const Intensity::In& in, const Intensity::Out& out, const Context& context) {
  const Strips strips = plane_strips(in.image[0], context.card);
  const Index planes = in.image[0].batch() * in.image[0].channels();
  IntensityJob job{in, out.grad[0], {}, in.floor};
  for (int i = 0; i < 2 && !in.image[3]; ++i) job.tables[i] = saliency_tables(in.image[1 + i], context);
  float* parts = context.workspace(strips.blocks(planes).x);
  launch(intensity, strips.blocks(planes), kBlockSumBytes, context, job, strips, parts);
  add_parts(parts, planes, strips.blocks_per_image, 1, DenseSink{out.mean, 1, 1 / float(strips.pixels)}, context);
}

}  // namespace pyfuse::cuda
