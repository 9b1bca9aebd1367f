// Working memory for one kernel call.
#pragma once

#include <exception>
#include <optional>
#include <vector>

#include "buffer.h"
#include "cpu/parallel.h"

namespace pyfuse::PYFUSE_ISA {

// Hands out uninitialised, cache-aligned pieces of pages that the calling thread keeps between calls.
// Take everything before a parallel loop starts: an exception must not leave one.
class Scratch {
 public:
  template <class T = Vec>
  T* take(Index count) {
    return static_cast<T*>(arenas_[current_].take(round_up(count * sizeof(T), 64)));
  }

  template <class T = Vec>
  T* zeros(Index count) {
    return static_cast<T*>(std::memset(take<T>(count), 0, count * sizeof(T)));
  }

  // One object from `make` for each thread. Each makes its own from its own pages, so that they stay in its cache
  // from kernel to kernel: on a small picture, moving them between cores costs as much as the arithmetic.
  template <class Make>
  auto per_thread(int threads, Make make) {
    using Made = decltype(make());
    arenas_.resize(std::max<size_t>(arenas_.size(), threads + 1));
    std::vector<std::optional<Made>> made(threads);
    std::vector<std::exception_ptr> failures(threads);
    on_each_thread(threads, threads, [&](int thread) {
      current_ = thread + 1;
      try {
        made[thread].emplace(make());
      } catch (...) {
        failures[thread] = std::current_exception();
      }
      current_ = 0;
    });
    std::vector<Made> all;
    all.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) {
      if (failures[thread]) std::rethrow_exception(failures[thread]);
      all.push_back(std::move(*made[thread]));
    }
    return all;
  }

  ~Scratch() {
    for (Arena& arena : arenas_) arena.reset(&arena == arenas_.data() ? kKeptBytes : kKeptBytes / 8);
  }

 private:
  static constexpr int kChunkBytes = 2 << 20;
  static constexpr size_t kKeptBytes = 64 << 20;

  class alignas(64) Arena {
   public:
    Arena() = default;
    Arena(Arena&&) = default;
    ~Arena() { reset(0); }

    void* take(size_t bytes) {
      while (chunk_ < chunks_.size() && used_ + bytes > chunks_[chunk_].bytes) ++chunk_, used_ = 0;
      if (chunk_ == chunks_.size()) {
        const size_t size = round_up(std::max<size_t>(bytes, 1), kChunkBytes);
        chunks_.push_back({static_cast<char*>(map_pages(size)), size});
      }
      used_ += bytes;
      return chunks_[chunk_].data + used_ - bytes;
    }

    void reset(size_t kept_bytes) {
      size_t total = 0;
      for (const Chunk& chunk : chunks_) total += chunk.bytes;
      for (chunk_ = used_ = 0; total > kept_bytes; chunks_.pop_back()) {
        total -= chunks_.back().bytes;
        unmap_pages(chunks_.back().data, chunks_.back().bytes);
      }
    }

   private:
    struct Chunk {
      char* data;
      size_t bytes;
    };

    std::vector<Chunk> chunks_;
    size_t chunk_ = 0, used_ = 0;
  };

  // The shared arena, and then one for each thread of the loops.
  static std::vector<Arena>& kept() {
    thread_local std::vector<Arena> arenas(1);
    return arenas;
  }

  static inline thread_local int current_ = 0;
  std::vector<Arena>& arenas_ = kept();
};

}  // namespace pyfuse::PYFUSE_ISA
