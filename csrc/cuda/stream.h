// Walks dense feature maps of up to 256 channels once, in 16-byte loads. A team of neighbouring lanes shares a pixel,
// kChunk channels each, so sums over channels are shuffles and sums over pixels stay in registers.
// `T` is the maps' type: Fp32, Fp16 or Bf16.
#pragma once

#include "cuda/dense.h"
#include "cuda/fast_math.h"
#include "cuda/reduce.h"

namespace pyfuse::cuda {

// The same pointer, which the compiler must now keep in registers. It would otherwise work it out again from its
// 64-bit terms at every access.
template <class Value>
PYFUSE_DEVICE Value* kept_in_registers(Value* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Plane `number` of a contiguous (N, C, H, W) array, counted through the channels of each image in turn.
template <class T>
PYFUSE_DEVICE Element<T>* plane(const Array& planes, Index number) {
  return kept_in_registers(static_cast<Element<T>*>(planes.data) +
                           uint64_t{unsigned(number)} * unsigned(planes.pixels()));
}

// A thread's kChunk channels of one pixel, as they lie in memory.
template <class T>
struct Chunk {
  uint32_t word[kChunk * T::kBytes / 4];  // not a Packet, whose alignment would pad the structs that hold a chunk

  PYFUSE_DEVICE static Chunk rounded(const float (&values)[kChunk]) {
    const auto packet = to_packet<T>(values);
    Chunk chunk;
    PYFUSE_UNROLL
    for (int i = 0; i < kChunk * T::kBytes / 4; ++i) chunk.word[i] = packet.word[i];
    return chunk;
  }

  PYFUSE_DEVICE float operator[](int i) const { return unpack<T>(word, i); }
};

// Cuts the pixels of each image into strips, one for each block, so that all blocks are resident at once.
struct Strips {
  int pixels, pixels_per_block, blocks_per_image;

  // A strip's length is a multiple of `unit`, except at the end of an image. A multiprocessor holds `resident` blocks.
  Strips(Index images, Index pixels, int unit, const Card& card, int resident = kUsuallyResident)
      : pixels(int(pixels)) {
    const int wanted =
        int(std::max<Index>(1, std::min(resident, card.resident_blocks) * card.multiprocessors / images));
    pixels_per_block = int(round_up(ceil_div(pixels, wanted), unit));
    blocks_per_image = int(ceil_div(pixels, pixels_per_block));
  }

  // For `for_each_position`.
  Strips(const Array& planes, const Card& card)
      : Strips(planes.batch(), planes.pixels(), kPlaneBatch * kThreads, card) {}

  static constexpr int kUsuallyResident = 4, kPlaneBatch = 4;

  Blocks blocks(Index images) const { return {images * blocks_per_image}; }

  PYFUSE_DEVICE Index image() const { return blockIdx.x / unsigned(blocks_per_image); }
  PYFUSE_DEVICE int first() const { return int(blockIdx.x % unsigned(blocks_per_image)) * pixels_per_block; }
  PYFUSE_DEVICE int end() const { return first() + minimum(pixels_per_block, pixels - first()); }

  // Calls `use(pixel, fetch(pixel))` for each pixel of the block's strip, on one thread. `fetch` does the loads, and
  // runs for kPlaneBatch pixels before their `use`, which keeps those loads in flight together.
  template <class Fetch, class Use>
  PYFUSE_DEVICE void for_each_position(Fetch fetch, Use use) const {
    const int last = end();
    int pixel = first() + thread_number();
    PYFUSE_KEEP_LOOP
    for (; pixel < last - (kPlaneBatch - 1) * kThreads; pixel += kPlaneBatch * kThreads) {
      decltype(fetch(0)) fetched[kPlaneBatch];
      PYFUSE_UNROLL
      for (int i = 0; i < kPlaneBatch; ++i) fetched[i] = fetch(pixel + i * kThreads);
      PYFUSE_UNROLL
      for (int i = 0; i < kPlaneBatch; ++i) use(pixel + i * kThreads, fetched[i]);
    }
    PYFUSE_KEEP_LOOP
    for (; pixel < last; pixel += kThreads) use(pixel, fetch(pixel));
  }
};

// The lanes that share a pixel, whose number is a power of two. Spare lanes repeat the last chunk, and neither store
// nor count in sums.
struct Team {
  int channels, chunks, log_size = 0;

  PYFUSE_SHARED constexpr explicit Team(int channels) : channels(channels), chunks(ceil_div(channels, kChunk)) {
    while (1 << log_size < chunks) ++log_size;
  }

  PYFUSE_SHARED int padding() const { return chunks * kChunk - channels; }
  PYFUSE_SHARED int size() const { return 1 << log_size; }
  PYFUSE_SHARED int per_block() const { return kThreads >> log_size; }
  PYFUSE_DEVICE int number() const { return thread_number() >> log_size; }
  PYFUSE_DEVICE int member() const { return thread_number() & (size() - 1); }
  PYFUSE_DEVICE bool is_spare() const { return member() >= chunks; }

  // Which channel value `i` of this thread's chunk is. In float32 a chunk is two packets, one from each half of the
  // pixel, so that each of a team's two loads covers whole sectors.
  template <class T>
  PYFUSE_DEVICE int channel(int i) const {
    const int chunk = minimum(member(), chunks - 1);
    return T::kBytes == 4 ? (chunk + i / 4 * chunks) * 4 + i % 4 : chunk * kChunk + i;
  }

  // Every member gets the total.
  template <class Value>
  PYFUSE_DEVICE Value sum(Value value) const {
    return sum_over_lanes(is_spare() ? Value{} : value, 1, size());
  }
};

struct Pixel {
  int number;  // within its image
  bool real;   // teams past the end of a strip repeat its last pixel
  Team team;

  // Whether this thread is the one that writes what its team shares.
  PYFUSE_DEVICE bool leads() const { return real && team.member() == 0; }
};

template <class T>
class Stream : public Strips {
 public:
  int channels;  // without the padding
  float one_over_channels;

  Stream(const Array& map, const Card& card, int resident = kUsuallyResident)
      : Strips(map.batch(), map.pixels(), in_flight(sizeof(Chunk<T>)) * team_for(map).per_block(), card, resident),
        channels(map.channels()),
        one_over_channels(1.f / float(channels)),
        team_(team_for(map)) {}

  PYFUSE_DEVICE int channel(int i) const { return team_.channel<T>(i); }

  PYFUSE_DEVICE Chunk<T> load(const Map& map, Pixel pixel) const { return load(map, image(), pixel); }
  PYFUSE_DEVICE Chunk<T> load(const Map& map, Index image, Pixel pixel) const {
    Chunk<T> chunk;
    PYFUSE_UNROLL
    for (int p = 0; p < kPackets; ++p) {
      const Packet<4> packet = *packet_at(map, image, pixel, p);
      PYFUSE_UNROLL
      for (int i = 0; i < 4; ++i) chunk.word[4 * p + i] = packet.word[i];
    }
    return chunk;
  }

  PYFUSE_DEVICE void store(const Map& map, Pixel pixel, const float (&values)[kChunk]) const {
    store(map, pixel, Chunk<T>::rounded(values));
  }
  PYFUSE_DEVICE void store(const Map& map, Pixel pixel, const Chunk<T>& chunk) const {
    PYFUSE_UNROLL
    for (int p = 0; p < kPackets; ++p) {
      const uint32_t* word = chunk.word + 4 * p;
      Packet<4>* to = packet_at(map, image(), pixel, p);
      if (pixel.real && !pixel.team.is_spare()) *to = {word[0], word[1], word[2], word[3]};
    }
  }

  // Calls `use(pixel, fetch(pixel))` for each pixel of the block's strip, on all lanes, so `use` may shuffle.
  // `fetch` does the loads. It runs for several pixels before their `use`, which keeps those loads in flight together.
  template <class Fetch, class Use>
  PYFUSE_DEVICE void for_each_pixel(Fetch fetch, Use use) const {
    using Fetched = std::invoke_result_t<Fetch, Pixel>;
    constexpr int kBatch = in_flight(sizeof(Fetched));
    const int last = end();
    int start = first();
    const auto run_batches = [&](const Team team) {
      const int step = team.per_block();
      PYFUSE_KEEP_LOOP
      for (; start <= last - kBatch * step; start += kBatch * step) {
        const auto pixel = [&](int i) { return Pixel{start + team.number() + i * step, true, team}; };
        Fetched fetched[kBatch];
        PYFUSE_UNROLL
        for (int i = 0; i < kBatch; ++i) fetched[i] = fetch(pixel(i));
        PYFUSE_UNROLL
        for (int i = 0; i < kBatch; ++i) use(pixel(i), fetched[i]);
      }
    };
    // The models' usual width gets its own copy of the loop, in which strides and shuffles are constants.
    constexpr Team kUsual(16);
    channels == kUsual.channels ? run_batches(kUsual) : run_batches(team_);
    PYFUSE_KEEP_LOOP
    for (; start < last; start += team_.per_block()) {
      const Pixel pixel{minimum(start + team_.number(), last - 1), start + team_.number() < last, team_};
      use(pixel, fetch(pixel));
    }
  }

  // Fills `own` with `compute(c)` for this thread's channels, and with Value{} for padding. Each is computed once a
  // block. The whole block must call it.
  template <class Value, class Compute>
  PYFUSE_DEVICE void per_channel(Value (&own)[kChunk], Compute compute) const {
    __shared__ __align__(16) char memory[kThreads * sizeof(Value)];
    Value* all = reinterpret_cast<Value*>(memory);
    const int c = thread_number();
    if (c < team_.chunks * kChunk) all[c] = c < channels ? compute(c) : Value{};
    __syncthreads();
    PYFUSE_UNROLL
    for (int i = 0; i < kChunk; ++i) own[i] = all[channel(i)];
  }

  // The same from this image's row of an (N, C) array.
  PYFUSE_DEVICE void read_per_channel(float (&own)[kChunk], const Array& values) const {
    per_channel(own, [&](int c) { return read(values, values.offset(image(), c)); });
  }

  // Adds up each channel's values over the block, into its row of `parts`, which is [block][channel].
  template <class Value>
  PYFUSE_DEVICE void write_channel_parts(const Value (&own)[kChunk], Value* parts) const {
    static_assert(kWarps == kChunk, "warp i adds up every thread's value i");
    __shared__ __align__(16) char memory[kChunk * kThreads * sizeof(Value)];
    Value* all = reinterpret_cast<Value*>(memory);
    PYFUSE_UNROLL
    for (int i = 0; i < kChunk; ++i) all[i * kThreads + thread_number()] = own[i];
    __syncthreads();
    const Value total = sum_over_lanes(sum_of_column<kWarps>(all + warp_number() * kThreads), team_.size());
    const int c = channel(warp_number());
    if (lane_number() < team_.chunks && c < channels) parts[Index{blockIdx.x} * channels + c] = total;
    __syncthreads();
  }

 private:
  static constexpr int kPackets = T::kBytes / 2;  // of 16 bytes in a chunk

  // How many pixels a thread fetches at once, so that about 64 bytes are in flight.
  PYFUSE_SHARED static constexpr int in_flight(size_t bytes) { return bytes < 32 ? 4 : bytes < 64 ? 2 : 1; }

  static Team team_for(const Array& map) {
    if (map.channels() > kWarpSize * kChunk) throw std::runtime_error("CUDA: this kernel takes at most 256 channels");
    return Team(map.channels());
  }

  PYFUSE_DEVICE static Packet<4>* packet_at(const Map& map, Index image, Pixel pixel, int packet) {
    char* own = kept_in_registers(map.image(image) + pixel.team.channel<T>(0) * T::kBytes);
    const int half = pixel.team.chunks * kChunk * T::kBytes / 2;
    return reinterpret_cast<Packet<4>*>(own + Index{pixel.number} * (2 * half) + packet * half);
  }

  Team team_;
};

}  // namespace pyfuse::cuda
