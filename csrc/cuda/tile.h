// Rectangles of a feature map in shared memory, and how a block fills them.
//
// A tile has a plane for each 16 bytes of a pixel, and its pixels lie in raster order in each. So any eight
// neighbours are in different banks, and a convolution's tap is a constant offset.
#pragma once

#include "cuda/dense.h"
#include "cuda/fragments.h"

namespace pyfuse::cuda {

constexpr int kTileWidth = kGroup;  // without the halo: a row is one side of a product
constexpr int kSlotBytes = 16;

template <class Math>
constexpr int kPerSlot = kSlotBytes / Math::kBytes;  // channels
template <class Math>
constexpr int kSlots = kGroup / kPerSlot<Math>;  // planes for one group of channels

struct Halo {
  int rows, columns;
};

PYFUSE_SHARED constexpr int tile_pixels(int rows, Halo halo = {}) {
  return (rows + 2 * halo.rows) * (kTileWidth + 2 * halo.columns);
}

// Where a block is working. The corner is that of a tile without its halo, and may lie outside the image.
struct TilePlace {
  Index image;
  int top, left;
  int height, width;  // of the image

  PYFUSE_DEVICE bool holds(int y, int x) const {
    return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width);
  }
};

// The host works out the geometry, which kernels then read as constants.
struct Tile {
  int start, plane;  // in bytes
  int width, pixels;
  Halo halo;
  int per_width;  // 2^16 / width, rounded up

  PYFUSE_DEVICE int row_of(int pixel) const { return pixel * per_width >> 16; }

  template <class Math>
  PYFUSE_DEVICE char* at(int pixel, int channel) const {
    return shared_memory() + start + channel / kPerSlot<Math> * plane + pixel * kSlotBytes +
           channel % kPerSlot<Math> * Math::kBytes;
  }

  // The left operand whose row `lane % 16` is this lane's `pixel`. `offset` is in bytes, and the same in all lanes.
  template <class Math>
  PYFUSE_DEVICE Fragment<Math> operand(int pixel, int group, int offset = 0) const {
    const char* own = at<Math>(pixel, lane_number() / kGroup * kPerSlot<Math>);
    Fragment<Math> a;
    PYFUSE_UNROLL
    for (int step = 0; step < a.kSteps; ++step)
      load_matrices(a.word[step], own + (group * kSlots<Math> + 2 * step) * plane, offset);
    return a;
  }
};

// Hands out a block's shared memory.
template <class Math>
struct SharedLayout {
  int bytes = 0;

  int take(int size) { return std::exchange(bytes, bytes + round_up(size, kSlotBytes)); }

  ChannelValues channel_values(int groups) { return ChannelValues{take(ChannelValues::bytes(groups * kGroup))}; }

  Tile tile(int rows, Halo halo, int groups) {
    const int width = kTileWidth + 2 * halo.columns, pixels = tile_pixels(rows, halo);
    const int plane = round_up(pixels * kSlotBytes, 128) + 128 / kSlots<Math>;  // spreads a pixel over the banks
    return {take(groups * kSlots<Math> * plane), plane, width, pixels, halo, ceil_div(1 << 16, width)};
  }
};

// The same value, which the compiler must work out here and once. It would otherwise repeat the arithmetic inside each
// condition that uses the value, and so turn predicated loads and stores into branches.
PYFUSE_DEVICE int kept_in_registers(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
PYFUSE_DEVICE size_t kept_in_registers(size_t value) {
  asm volatile("" : "+l"(value));
  return value;
}
template <class T>
PYFUSE_DEVICE T* shared_kept_in_registers(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(unsigned(kept_in_registers(int(__cvta_generic_to_shared(pointer))))));
}

// These store a word or a packet in one instruction. A plain assignment is often split into a store for each word.
#define PYFUSE_STORE(space)                                                                                        \
  PYFUSE_DEVICE void store_##space(uint32_t& to, uint32_t value) { to = value; }                                   \
  PYFUSE_DEVICE void store_##space(Packet<2>& to, const Packet<2>& value) {                                        \
    asm volatile("st." #space ".v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_##space(&to)), "r"(value.word[0]), \
                 "r"(value.word[1])                                                                                \
                 : "memory");                                                                                      \
  }                                                                                                                \
  PYFUSE_DEVICE void store_##space(Packet<4>& to, const Packet<4>& value) {                                        \
    asm volatile("st." #space ".v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_##space(&to)),             \
                 "r"(value.word[0]), "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3])                    \
                 : "memory");                                                                                      \
  }
PYFUSE_STORE(global)
PYFUSE_STORE(shared)
#undef PYFUSE_STORE

// Some channels of each pixel in one image of a map, as a T.
template <class T>
struct Channels {
  size_t first;
  int pitch;

  PYFUSE_DEVICE Channels(const Map& map, Index image, int channel, int bytes)
      : first(kept_in_registers(__cvta_generic_to_global(map.image(image) + channel * bytes))),
        pitch(map.channels * bytes) {}

  PYFUSE_DEVICE T& operator[](int pixel) const {
    // Left to itself, the compiler widens `pitch` once, and then multiplies 64 by 64 bits for each pixel.
    size_t address;
    asm volatile("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(pixel), "r"(pitch), "l"(first));
    return *static_cast<T*>(__cvta_global_to_generic(address));
  }
};

using Slot = Packet<kSlotBytes / 4>;

enum class Padding { kReplicate, kZeros };  // of features, and of gradients

// Fills one group of a tile from the map's channels `first` onward, with zeros past its last. It is quickest for
// a tile of `Pixels` pixels.
//
// `reader(channel)` gives a function that loads what a pixel's slot is made from, and `finish` makes the slot. They
// are apart so that several loads are in flight before the first is needed. The tile is whole after a barrier.
template <class Math, Padding Pad, int Pixels, class Reader, class Finish>
PYFUSE_DEVICE void fill(const Tile& tile, int group, const TilePlace& place, const Map& map, int first, Reader reader,
                        Finish finish) {
  constexpr int kStride = kThreads / kSlots<Math>, kEach = ceil_div(Pixels, kStride);
  constexpr int kAtOnce = ceil_div(kEach, ceil_div(kEach, 6));
  const int within = thread_number() % kSlots<Math> * kPerSlot<Math>;
  const int top = place.top - tile.halo.rows, left = place.left - tile.halo.columns;
  const bool present = first + within < map.channels;
  const auto load = reader(first + within);
  PYFUSE_KEEP_LOOP
  for (int start = thread_number() / kSlots<Math>; start < tile.pixels; start += kAtOnce * kStride) {
    decltype(load(0)) loaded[kAtOnce] = {};
    PYFUSE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int pixel = start + i * kStride, row = tile.row_of(pixel);
      int y = top + row, x = left + pixel - row * tile.width;
      if (Pad == Padding::kReplicate) y = max(min(y, place.height - 1), 0), x = max(min(x, place.width - 1), 0);
      const int number = kept_in_registers(y * place.width + x);
      if (present & (pixel < tile.pixels) & (Pad == Padding::kReplicate || place.holds(y, x))) loaded[i] = load(number);
    }
    Slot* to = shared_kept_in_registers(
        reinterpret_cast<Slot*>(tile.at<Math>(start, within) + group * kSlots<Math> * tile.plane));
    PYFUSE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (start + i * kStride < tile.pixels) store_shared(to[i * kStride], finish(loaded[i]));
    }
  }
}

template <class Math>
PYFUSE_DEVICE Slot as_operands(const Slot& stored) {
  if constexpr (std::is_same_v<Math, Tf32>) {
    float values[kPerSlot<Math>];
    from_packet<Math>(stored, values);
    return as_operands<Math>(values);
  } else {
    return stored;
  }
}

template <class Math, Padding Pad, int Pixels>
PYFUSE_DEVICE void fill_from(const Tile& tile, int group, const TilePlace& place, const Map& map, int first) {
  const auto reader = [&](int c) {
    return [slots = Channels<Slot>(map, place.image, c, Math::kBytes)](int pixel) { return slots[pixel]; };
  };
  fill<Math, Pad, Pixels>(tile, group, place, map, first, reader,
                          [](const Slot& slot) { return as_operands<Math>(slot); });
}

template <class Other>
struct SlotAnd {
  Slot slot;
  Other other;
};

// The same with `combine(value, other)` of two maps.
template <class Math, Padding Pad, int Pixels, class Combine>
PYFUSE_DEVICE void fill_from(const Tile& tile, int group, const TilePlace& place, const Map& map, const Map& other,
                             int first, Combine combine) {
  const auto reader = [&](int c) {
    const Channels<Slot> slots(map, place.image, c, Math::kBytes), others(other, place.image, c, Math::kBytes);
    return [=](int pixel) { return SlotAnd<Slot>{slots[pixel], others[pixel]}; };
  };
  fill<Math, Pad, Pixels>(tile, group, place, map, first, reader, [&](const SlotAnd<Slot>& both) {
    float values[kPerSlot<Math>], others[kPerSlot<Math>];
    from_packet<Math>(both.slot, values), from_packet<Math>(both.other, others);
    PYFUSE_UNROLL
    for (int i = 0; i < kPerSlot<Math>; ++i) values[i] = combine(values[i], others[i]);
    return as_operands<Math>(values);
  });
}

// A gradient, where `bit` of each value's byte in `active` says that a ReLU let it through.
template <class Math, int Pixels>
PYFUSE_DEVICE void fill_masked(const Tile& tile, int group, const TilePlace& place, const Map& grad, const Map& active,
                               int bit, int first) {
  using Bytes = Packet<kPerSlot<Math> / 4>;
  const auto reader = [&](int c) {
    const Channels<Slot> slots(grad, place.image, c, Math::kBytes);
    const Channels<Bytes> bytes(active, place.image, c, 1);
    return [=](int pixel) { return SlotAnd<Bytes>{slots[pixel], bytes[pixel]}; };
  };
  fill<Math, Padding::kZeros, Pixels>(tile, group, place, grad, first, reader, [&](SlotAnd<Bytes> both) {
    PYFUSE_UNROLL
    for (int i = 0; i < 4; ++i) {
      // A selector of 8 + n fills a byte with the top bit of byte n.
      const uint32_t selectors = Math::kBytes == 2 ? 0x9988 + i % 2 * 0x2222 : 0x8888 + i * 0x1111;
      uint32_t mask;
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(mask) : "r"(both.other.word[i / Math::kBytes] << (7 - bit)), "r"(selectors));
      both.slot.word[i] &= mask;
    }
    return as_operands<Math>(both.slot);
  });
}

// The first group, from a picture: an array of under kChunk channels, in any type and layout.
template <class Math, Padding Pad>
PYFUSE_DEVICE void fill_from(const Tile& tile, const TilePlace& place, const Array& picture) {
  PYFUSE_KEEP_LOOP
  for (int pixel = thread_number(); pixel < tile.pixels; pixel += kThreads) {
    PYFUSE_UNROLL
    for (int c = 0; c < kGroup; c += kPerSlot<Math>) *reinterpret_cast<Slot*>(tile.at<Math>(pixel, c)) = {};
    const int row = tile.row_of(pixel), y = place.top - tile.halo.rows + row,
              x = place.left - tile.halo.columns + pixel - row * tile.width;
    if (Pad == Padding::kZeros && !place.holds(y, x)) continue;
    const Index offset =
        picture.offset(place.image, 0, max(min(y, place.height - 1), 0), max(min(x, place.width - 1), 0));
    PYFUSE_KEEP_LOOP
    for (unsigned c = 0; c < unsigned(picture.channels()); ++c)
      store_operand<Math>(tile.at<Math>(pixel, int(c % kChunk)), read(picture, offset + c * picture.stride[1]));
  }
}

}  // namespace pyfuse::cuda
