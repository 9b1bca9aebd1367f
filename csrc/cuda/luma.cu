// An 8-bit picture's luma, and the picture with another luma.
// Tile   4,096 consecutive pixels. Their samples pass through shared memory, since a thread's 12 bytes would use
//        only a part of each sector.
// Bytes  per RGB pixel: 7 for the luma; 10 for the picture, or 14 with a coverage.
// Flops  under 15 per pixel.
// Limit  memory bandwidth.
#include "common/luma_terms.h"
#include "cuda/dense.h"
#include "cuda/patches.h"

namespace pyfuse::cuda {
namespace {

constexpr int kGroup = 4;   // neighbouring pixels, whose samples are whole words and whose lumas are one packet
constexpr int kGroups = 4;  // for each thread, kThreads apart
constexpr int kTile = kThreads * kGroups * kGroup;
constexpr int kPacketBytes = sizeof(Packet<4>);

__global__ void __launch_bounds__(kThreads)
    pack_samples(const __grid_constant__ Array samples, const Grid grid, uint8_t* packed) {
  const Patch patch = grid[blockIdx.x];
  const int y = patch.rect.top, x = patch.rect.left + thread_number();
  if (x >= grid.width) return;
  uint8_t* pixel = packed + ((patch.image * grid.height + y) * grid.width + x) * samples.channels();
  PYFUSE_KEEP_LOOP
  for (int c = 0; c < samples.channels(); ++c) pixel[c] = *samples.at<uint8_t>(patch.image, c, y, x);
}

// Contiguous channels-last samples, aligned to 16 bytes: the array's own, or else a copy.
const uint8_t* packed_samples(const Array& samples, const Context& context) {
  const Index channels = samples.channels();
  const Index strides[] = {samples.pixels() * channels, 1, samples.width() * channels, channels};
  bool suits = uintptr_t(samples.data) % kPacketBytes == 0;
  for (int axis = 0; axis < 4; ++axis) suits &= samples.size[axis] == 1 || samples.stride[axis] == strides[axis];
  if (suits) return samples.at<uint8_t>(0);
  const Grid rows{samples.batch(), int(samples.height()), int(samples.width()), 1, kThreads};
  uint8_t* packed = context.workspace<uint8_t>(samples.batch() * strides[0]);
  launch(pack_samples, {rows.count()}, 0, context, samples, rows, packed);
  return packed;
}

// One packet of an array that has `count` elements from `from` on. Those past its end read as zero.
template <class Element>
PYFUSE_DEVICE Packet<4> load_packet(const Element* from, int count) {
  constexpr int kPerWord = 4 / sizeof(Element);
  if (count >= 4 * kPerWord) return *reinterpret_cast<const Packet<4>*>(from);
  Packet<4> packet{};
  PYFUSE_UNROLL
  for (int i = 0; i < 4 * kPerWord; ++i) {
    if (i < count) packet.word[i / kPerWord] |= uint32_t{from[i]} << i % kPerWord * 8;
  }
  return packet;
}

template <class Element>
PYFUSE_DEVICE void store_packet(Element* to, int count, Packet<4> packet) {
  constexpr int kPerWord = 4 / sizeof(Element);
  if (count >= 4 * kPerWord) {
    *reinterpret_cast<Packet<4>*>(to) = packet;
    return;
  }
  PYFUSE_UNROLL
  for (int i = 0; i < 4 * kPerWord; ++i) {
    if (i < count) to[i] = Element(packet.word[i / kPerWord] >> i % kPerWord * 8);
  }
}

// The block's pixels, with their samples in shared memory.
template <int Channels>
class Tile {
 public:
  PYFUSE_DEVICE explicit Tile(Index pixels)
      : first_(Index{blockIdx.x} * kTile), count_(int(minimum<Index>(pixels - first_, kTile))) {}

  PYFUSE_DEVICE void load_samples(const uint8_t* all) const {
    Packet<4> packets[Channels];
    PYFUSE_UNROLL
    for (int i = 0; i < Channels; ++i) {
      const int at = own(i) * kPacketBytes;
      packets[i] = load_packet(all + first_ * Channels + at, count_ * Channels - at);
    }
    PYFUSE_UNROLL
    for (int i = 0; i < Channels; ++i) shared<Packet<4>>()[own(i)] = packets[i];
    __syncthreads();
  }

  PYFUSE_DEVICE void store_samples(uint8_t* all) const {
    __syncthreads();
    PYFUSE_UNROLL
    for (int i = 0; i < Channels; ++i) {
      const int at = own(i) * kPacketBytes;
      store_packet(all + first_ * Channels + at, count_ * Channels - at, shared<Packet<4>>()[own(i)]);
    }
  }

  PYFUSE_DEVICE void read_group(int group, int (&samples)[kGroup * Channels]) const {
    PYFUSE_UNROLL
    for (int i = 0; i < kGroup * Channels; ++i)
      samples[i] = __byte_perm(shared<uint32_t>()[own(group) * Channels + i / 4], 0, 0x4440 + i % 4);
  }

  PYFUSE_DEVICE void write_group(int group, const int (&samples)[kGroup * Channels]) const {
    PYFUSE_UNROLL
    for (int i = 0; i < Channels; ++i) {
      const int* four = samples + 4 * i;
      shared<uint32_t>()[own(group) * Channels + i] = four[0] + 256u * (four[1] + 256u * (four[2] + 256u * four[3]));
    }
  }

  PYFUSE_DEVICE Packet<4> load_floats(const float* all, int group) const {
    const int at = own(group) * kGroup;
    return load_packet(reinterpret_cast<const uint32_t*>(all) + first_ + at, count_ - at);
  }

  PYFUSE_DEVICE void store_floats(float* all, int group, Packet<4> floats) const {
    const int at = own(group) * kGroup;
    store_packet(reinterpret_cast<uint32_t*>(all) + first_ + at, count_ - at, floats);
  }

 private:
  PYFUSE_DEVICE static int own(int round) { return thread_number() + round * kThreads; }

  template <class T>
  PYFUSE_DEVICE static T* shared() {
    return reinterpret_cast<T*>(shared_memory());
  }

  Index first_;
  int count_;
};

template <int Channels>
__global__ void __launch_bounds__(kThreads) unit_luma(const uint8_t* picture, Index pixels, float* luma) {
  const Tile<Channels> tile(pixels);
  tile.load_samples(picture);
  PYFUSE_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    int samples[kGroup * Channels];
    tile.read_group(group, samples);
    Packet<4> lumas;
    PYFUSE_UNROLL
    for (int i = 0; i < kGroup; ++i) lumas.word[i] = as_bits(luma_of<Channels>(samples + i * Channels) / 255);
    tile.store_floats(luma, group, lumas);
  }
}

template <int Channels>
__global__ void __launch_bounds__(kThreads)
    with_luma(const uint8_t* picture, const float* luma, const float* coverage, Index pixels, uint8_t* result) {
  const Tile<Channels> tile(pixels);
  Packet<4> wanted[kGroups], share[kGroups] = {};
  PYFUSE_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    wanted[group] = tile.load_floats(luma, group);
    if (coverage) share[group] = tile.load_floats(coverage, group);
  }
  tile.load_samples(picture);
  PYFUSE_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    int samples[kGroup * Channels];
    tile.read_group(group, samples);
    PYFUSE_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      int* pixel = samples + i * Channels;
      const float change = luma_change(luma_of<Channels>(pixel), as_float(wanted[group].word[i]));
      const int step = __float2int_rn(coverage ? change * as_float(share[group].word[i]) : change);
      PYFUSE_UNROLL
      for (int c = 0; c < Channels; ++c) pixel[c] = min(max(pixel[c] + step, 0), 255);
    }
    tile.write_group(group, samples);
  }
  tile.store_samples(result);
}

}  // namespace

void forward(const UnitLuma::In& in, const UnitLuma::Out& out, const Context& context) {
  const Index pixels = in.image.batch() * in.image.pixels();
  launch(in.image.channels() == 1 ? unit_luma<1> : unit_luma<3>, {ceil_div(pixels, kTile)}, kTile * in.image.channels(),
         context, packed_samples(in.image, context), pixels, out.luma.at(0));
}

void forward(const WithLuma::In& in, const WithLuma::Out& out, const Context& context) {
  const Index pixels = in.image.batch() * in.image.pixels();
  const Dense dense(Type::kFloat32, context);
  launch(in.image.channels() == 1 ? with_luma<1> : with_luma<3>, {ceil_div(pixels, kTile)}, kTile * in.image.channels(),
         context, packed_samples(in.image, context), dense.planes(in.luma).at(0), dense.planes(in.coverage).at(0),
         pixels, out.image.at<uint8_t>(0));
}

}  // namespace pyfuse::cuda
