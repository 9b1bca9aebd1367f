#include "buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <new>

namespace pyfuse {
namespace {

constexpr size_t kMaxIdleBytes = size_t{512} << 20, kMinSlack = size_t{24} << 20;

struct Block {
  void* data;
  size_t bytes;
};

std::list<Block>& idle = *new std::list<Block>;  // newest first; never destroyed, as tensors may outlive statics
size_t idle_bytes = 0, live_bytes = 0, peak_live_bytes = 0;

void trim_idle(size_t max_bytes) {
  for (; idle_bytes > max_bytes; idle.pop_back()) {
    unmap_pages(idle.back().data, idle.back().bytes);
    idle_bytes -= idle.back().bytes;
  }
}

}  // namespace

void* map_pages(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

void unmap_pages(void* data, size_t bytes) { munmap(data, bytes); }

Buffer::Buffer(size_t bytes) : bytes_(bytes) {
  const auto fit = std::find_if(idle.begin(), idle.end(), [&](const Block& block) { return block.bytes == bytes; });
  const size_t live = live_bytes + bytes, peak = std::max(peak_live_bytes, live);
  if (fit != idle.end()) {
    data_ = fit->data;
    idle_bytes -= bytes;
    idle.erase(fit);
  } else {
    trim_idle(peak + std::max(peak / 4, kMinSlack) - live);  // which bounds what recycling adds to the peak
    data_ = map_pages(bytes);
  }
  live_bytes = live, peak_live_bytes = peak;
}

Buffer::~Buffer() {
  live_bytes -= bytes_;
  idle.push_front({data_, bytes_});
  idle_bytes += bytes_;
  trim_idle(std::max(kMaxIdleBytes, live_bytes));  // a pass over a large picture reuses its own maps
}

}  // namespace pyfuse
