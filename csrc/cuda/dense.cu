// Copies between layouts and types, for the arrays that the fast kernels cannot take as they are.
// Bytes  2 values for each element.
// Limit  memory bandwidth, and instruction issue where neither side is channels-last.
#include "cuda/dense.h"

namespace pyfuse::cuda {
namespace {

__global__ void __launch_bounds__(kThreads)
    copy_chunks(const __grid_constant__ Array from, const __grid_constant__ Array to, int team, unsigned per_image) {
  const Index image = blockIdx.x / per_image;
  const int pixel = int(blockIdx.x % per_image) * (kThreads / team) + thread_number() / team;
  if (pixel >= to.pixels()) return;
  const int y = pixel / int(to.width()), x = pixel % int(to.width());
  for (int first = thread_number() % team * kChunk; first < to.channels(); first += team * kChunk) {
    float values[kChunk];
    read_channels(from, from.offset(image, 0, y, x), first, values);
    write_channels(to, to.offset(image, 0, y, x), first, values);
  }
}

// The stride of an axis of size 1 is never used, and torch leaves it arbitrary.
bool has_stride(const Array& array, int axis, Index stride) {
  return array.size[axis] == 1 || array.stride[axis] == stride;
}

bool is_aligned(const Array& array, Type type) { return array.type == type && uintptr_t(array.data) % 16 == 0; }

bool is_dense_map(const Array& map, Type type) {
  return is_aligned(map, type) && map.channels() % kChunk == 0 && has_stride(map, 1, 1) &&
         has_stride(map, 3, map.channels()) && has_stride(map, 2, map.width() * map.channels()) &&
         (map.batch() == 1 || map.stride[0] % kChunk == 0);
}

}  // namespace

void copy(const Array& from, const Array& to, const Context& context) {
  int team = 1;  // threads for each pixel
  while (team * kChunk < to.channels() && team < 8) team *= 2;
  const Index per_image = ceil_div(to.pixels(), kThreads / team);
  launch(copy_chunks, {to.batch() * per_image}, 0, context, from, to, team, unsigned(per_image));
}

Array Dense::map_like(const Array& map) const {
  const Index channels = round_up(map.channels(), kChunk), each = map.pixels() * channels;
  return {context_.workspace<char>(map.batch() * each * bytes_of(type_)),
          {map.batch(), channels, map.height(), map.width()},
          {each, 1, map.width() * channels, channels},
          type_};
}

Map Dense::input(const Array& map) const {
  if (!map || is_dense_map(map, type_)) return as_map(map);
  const Array dense = map_like(map);
  copy(map, dense, context_);
  return as_map(dense);
}

Map Dense::output(const Array& map) {
  if (!map || is_dense_map(map, type_)) return as_map(map);
  return as_map(pending_.emplace_back(map_like(map), map).first);
}

Map Dense::workspace(Index images, int channels, Index pixels) const {
  return as_map(map_like({nullptr, {images, channels, 1, pixels}, {}, type_}));
}

Array Dense::planes(const Array& array) const {
  Array dense{array.data,
              {array.batch(), array.channels(), array.height(), array.width()},
              {array.channels() * array.pixels(), array.pixels(), array.width(), 1},
              type_};
  bool suits = is_aligned(array, type_);
  for (int axis = 0; axis < 4; ++axis) suits &= has_stride(array, axis, dense.stride[axis]);
  if (!array || suits) return dense;
  dense.data = context_.workspace<char>(dense.batch() * dense.stride[0] * bytes_of(type_));
  copy(array, dense, context_);
  return dense;
}

Array Dense::output_planes(const Array& array) {
  if (!array || array.type == type_) return array;
  Array dense = array;
  dense.data = context_.workspace<char>(array.batch() * array.channels() * array.pixels() * bytes_of(type_));
  dense.type = type_;
  return pending_.emplace_back(dense, array).first;
}

void Dense::finish() const {
  for (const auto& [workspace, output] : pending_) copy(workspace, output, context_);
}

}  // namespace pyfuse::cuda
