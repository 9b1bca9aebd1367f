// The one layout that the fast kernels are compiled for. Any other is copied to it first, and back afterwards.
#pragma once

#include <utility>
#include <vector>

#include "cuda/elements.h"

namespace pyfuse::cuda {

// A dense channels-last map, unused if without data. One from `Dense` is aligned to 16 bytes, and its channels are a
// multiple of kChunk.
struct Map {
  char* data;
  Index image_bytes;
  int channels;  // with the padding, which is zero in an input and is dropped from an output

  PYFUSE_SHARED explicit operator bool() const { return data != nullptr; }
  PYFUSE_SHARED char* image(Index number) const { return data + number * image_bytes; }
};

// An array that is dense and channels-last already.
inline Map as_map(const Array& map) { return {address(map, 0), map.stride[0] * bytes_of(map.type), map.channels()}; }

// Copies and converts between any two layouts. Channels that `from` lacks become zero.
void copy(const Array& from, const Array& to, const Context& context);

// Gives one op's arrays to its kernels as `type`. An array that already suits them is passed as it is.
class Dense {
 public:
  Dense(Type type, const Context& context) : type_(type), context_(context) {}

  Map input(const Array& map) const;
  Map output(const Array& map);
  Map workspace(Index images, int channels, Index pixels) const;

  // A contiguous (N, C, H, W) array, aligned to 16 bytes.
  Array planes(const Array& array) const;
  Array output_planes(const Array& array);  // which is contiguous, but may have another type

  // Call it after the last launch that writes an output.
  void finish() const;

 private:
  Array map_like(const Array& map) const;

  Type type_;
  const Context& context_;
  std::vector<std::pair<Array, Array>> pending_;  // a workspace, and the output that it stands in for
};

// Calls `body(Fp32{})`, `body(Fp16{})` or `body(Bf16{})`.
template <class Body>
void with_type(Type type, Body body) {
  type == Type::kFloat32 ? body(Fp32{}) : type == Type::kFloat16 ? body(Fp16{}) : body(Bf16{});
}

}  // namespace pyfuse::cuda
