// Reads and writes arrays of any floating type as floats. The type is a branch that a whole grid takes alike.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/pointwise.h"
#include "cuda/hardware.h"

namespace pyfuse::cuda {

constexpr int kChunk = 8;  // channels that one thread moves at once: 16 bytes at half precision

template <int Words>
struct alignas(Words >= 4 ? 16 : 4 * Words) Packet {
  uint32_t word[Words];
};

// The remainder tells the compiler the range, which saves registers.
PYFUSE_DEVICE int thread_number() { return int(threadIdx.x % kThreads); }
PYFUSE_DEVICE int lane_number() { return thread_number() % kWarpSize; }
PYFUSE_DEVICE int warp_number() { return thread_number() / kWarpSize; }

PYFUSE_SHARED int bytes_of(Type type) { return type == Type::kFloat32 ? 4 : type == Type::kByte ? 1 : 2; }

PYFUSE_SHARED char* address(const Array& array, Index offset) {
  return static_cast<char*>(array.data) + offset * bytes_of(array.type);
}

PYFUSE_DEVICE float widen(Type type, uint32_t low_bits) {
  return type == Type::kBFloat16 ? as_float(low_bits << 16) : from_half(low_bits);
}

PYFUSE_DEVICE uint32_t narrow(Type type, float first, float second) {
  return type == Type::kBFloat16 ? pack(Bf16{}, first, second) : pack(Fp16{}, first, second);
}

PYFUSE_DEVICE float read(const Array& array, Index offset) {
  if (array.type == Type::kFloat32) return static_cast<const float*>(array.data)[offset];
  return widen(array.type, static_cast<const uint16_t*>(array.data)[offset]);
}

PYFUSE_DEVICE void write(const Array& array, Index offset, float value) {
  if (array.type == Type::kFloat32) {
    static_cast<float*>(array.data)[offset] = value;
  } else {
    static_cast<uint16_t*>(array.data)[offset] = uint16_t(narrow(array.type, value, value));
  }
}

// The same where the type is known: `T` is Fp32, Tf32, Fp16 or Bf16.
template <class T>
using Element = std::conditional_t<T::kBytes == 4, float, uint16_t>;

template <class T>
PYFUSE_DEVICE float to_float(Element<T> element) {
  if constexpr (T::kBytes == 4) {
    return element;
  } else {
    return widen(T::kType, element);
  }
}

template <class T>
PYFUSE_DEVICE Element<T> to_element(float value) {
  if constexpr (T::kBytes == 4) {
    return value;
  } else {
    return uint16_t(pack(T{}, value, value));
  }
}

template <class T>
PYFUSE_DEVICE float load_element(const char* from) {
  return to_float<T>(*reinterpret_cast<const Element<T>*>(from));
}

template <class T>
PYFUSE_DEVICE void store_element(char* to, float value) {
  *reinterpret_cast<Element<T>*>(to) = to_element<T>(value);
}

// Value `i` of those that `words` hold.
template <class T>
PYFUSE_DEVICE float unpack(const uint32_t* words, int i) {
  const uint32_t word = words[i * T::kBytes / 4];
  if (T::kBytes == 4) return as_float(word);
  return T::kType == Type::kBFloat16 && i % 2 ? as_float(word & 0xffff0000) : widen(T::kType, word >> i % 2 * 16);
}

template <class T, int N>
PYFUSE_DEVICE Packet<N * T::kBytes / 4> to_packet(const float (&values)[N]) {
  Packet<N * T::kBytes / 4> packet;
  PYFUSE_UNROLL
  for (int i = 0; i < N * T::kBytes / 4; ++i) {
    if constexpr (T::kBytes == 4) {
      packet.word[i] = as_bits(values[i]);
    } else {
      packet.word[i] = pack(T{}, values[2 * i], values[2 * i + 1]);
    }
  }
  return packet;
}

template <class T, int N>
PYFUSE_DEVICE void from_packet(const Packet<N * T::kBytes / 4>& packet, float (&values)[N]) {
  PYFUSE_UNROLL
  for (int i = 0; i < N; ++i) values[i] = unpack<T>(packet.word, i);
}

// Whether channels `first` to `first + N` of the pixel at `offset` can move as aligned packets.
template <int N>
PYFUSE_DEVICE bool packed(const Array& array, Index offset, int first) {
  const unsigned alignment = minimum(N * bytes_of(array.type), 16);
  return array.stride[1] == 1 && first + N <= array.channels() &&
         (uintptr_t(address(array, offset + first)) & (alignment - 1)) == 0;
}

// N channels of the pixel whose channel 0 is at `offset`. Those past the last read as zero and are not written.
template <int N>
PYFUSE_DEVICE void read_channels(const Array& array, Index offset, int first, float (&values)[N]) {
  if (!packed<N>(array, offset, first)) {
    PYFUSE_UNROLL
    for (int i = 0; i < N; ++i)
      values[i] = first + i < array.channels() ? read(array, offset + (first + i) * array.stride[1]) : 0.f;
  } else if (array.type == Type::kFloat32) {
    const auto packet = *reinterpret_cast<const Packet<N>*>(address(array, offset + first));
    PYFUSE_UNROLL
    for (int i = 0; i < N; ++i) values[i] = as_float(packet.word[i]);
  } else {
    const auto packet = *reinterpret_cast<const Packet<N / 2>*>(address(array, offset + first));
    PYFUSE_UNROLL
    for (int i = 0; i < N; ++i) values[i] = widen(array.type, packet.word[i / 2] >> i % 2 * 16 & 0xffff);
  }
}

template <int N>
PYFUSE_DEVICE void write_channels(const Array& array, Index offset, int first, const float (&values)[N]) {
  if (!packed<N>(array, offset, first)) {
    PYFUSE_UNROLL
    for (int i = 0; i < N; ++i) {
      if (first + i < array.channels()) write(array, offset + (first + i) * array.stride[1], values[i]);
    }
  } else if (array.type == Type::kFloat32) {
    Packet<N> packet;
    PYFUSE_UNROLL
    for (int i = 0; i < N; ++i) packet.word[i] = as_bits(values[i]);
    *reinterpret_cast<Packet<N>*>(address(array, offset + first)) = packet;
  } else {
    Packet<N / 2> packet;
    PYFUSE_UNROLL
    for (int i = 0; i < N / 2; ++i) packet.word[i] = narrow(array.type, values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Packet<N / 2>*>(address(array, offset + first)) = packet;
  }
}

// `with_type` inside a kernel. One branch around many loads lets them overlap, which a branch in each `read` does not.
template <class Body>
PYFUSE_DEVICE void branch_on_type(Type type, Body body) {
  type == Type::kFloat32 ? body(Fp32{}) : type == Type::kFloat16 ? body(Fp16{}) : body(Bf16{});
}

}  // namespace pyfuse::cuda
