// Fetches what the next tile will touch while this tile's arithmetic runs. A burst of prefetches stalls like
// the loads it replaces, so the inner loops issue them a few at a time.
#pragma once

#include "cpu/parallel.h"

namespace pyfuse::PYFUSE_ISA {

// What is left to fetch of one row.
struct Stretch {
  const float *from = nullptr, *end = nullptr;

  template <int Lines>
  PYFUSE_INLINE void fetch() {
    constexpr int kLine = 64 / sizeof(float);
    if (from >= end) return;
    PYFUSE_UNROLL
    for (int line = 0; line < Lines; ++line) __builtin_prefetch(from + line * kLine, 0, 2);
    from += Lines * kLine;
  }
};

class Prefetcher {
 public:
  struct Wanted {
    const Array& map;
    const Patch& patch;
    int halo;
  };

  void start(std::initializer_list<Wanted> all) {
    count_ = current_ = 0;
    for (const Wanted& wanted : all) add(wanted.map, wanted.patch, wanted.halo);
  }

  Stretch& stretch() {
    if (stretch_.from >= stretch_.end && current_ < count_) {
      Area& area = areas_[current_];
      const float* row = area.first_row + area.done++ * area.row_step;
      stretch_ = {row, row + area.length};
      current_ += area.done == area.rows;
    }
    return stretch_;
  }

 private:
  static constexpr int kMaxAreas = 5;

  // Maps in other layouts than channels-last are left to the hardware.
  void add(const Array& map, const Patch& patch, int halo) {
    if (!map || patch.height == 0 || map.stride[3] != map.channels() || count_ == kMaxAreas) return;
    const Index top = std::max<Index>(patch.top - halo, 0), left = std::max<Index>(patch.left - halo, 0);
    const Index bottom = std::min(patch.top + patch.height + halo, map.height());
    const Index right = std::min(patch.left + patch.width + halo, map.width());
    areas_[count_++] = {map.at(patch.image, 0, top, left), map.stride[2], bottom - top, (right - left) * map.channels(),
                        0};
  }

  struct Area {
    const float* first_row;
    Index row_step, rows, length, done;
  } areas_[kMaxAreas] = {};
  int count_ = 0, current_ = 0;
  Stretch stretch_;
};

}  // namespace pyfuse::PYFUSE_ISA
