// Cuts images into rectangles for blocks to work on.
#pragma once

#include "cuda/elements.h"

namespace pyfuse::cuda {

// In image coordinates. It may reach past the image.
struct Rect {
  int top, left, height, width;

  PYFUSE_SHARED int pixels() const { return height * width; }
  PYFUSE_SHARED Rect grown(int rows, int columns) const {
    return {top - rows, left - columns, height + 2 * rows, width + 2 * columns};
  }
};

struct Patch {
  Index image;
  Rect rect;
};

// Patches number under 2^31, which keeps the divisions that find one in 32 bits.
struct Grid {
  Index images;
  int height, width;  // of an image
  int patch_height, patch_width;
  int patches_across, patches;  // in an image

  Grid() = default;
  PYFUSE_SHARED Grid(Index images, int height, int width, int patch_height, int patch_width)
      : images(images),
        height(height),
        width(width),
        patch_height(patch_height),
        patch_width(patch_width),
        patches_across(ceil_div(width, patch_width)),
        patches(ceil_div(height, patch_height) * patches_across) {}

  PYFUSE_SHARED int per_image() const { return patches; }
  PYFUSE_SHARED Index count() const { return images * patches; }
  PYFUSE_SHARED bool holds(int y, int x) const {
    return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width);
  }

  PYFUSE_DEVICE Patch operator[](unsigned item) const {
    const unsigned within = item % patches;
    const int row = int(within / patches_across), column = int(within % patches_across);
    return {item / patches, {row * patch_height, column * patch_width, patch_height, patch_width}};
  }
};

// One plane of an array, numbered through the channels of each image in turn.
struct Plane {
  const Array& array;
  Index start;

  PYFUSE_DEVICE Plane(const Array& array, Index number)
      : array(array), start(array.offset(unsigned(number) / array.channels(), unsigned(number) % array.channels())) {}

  PYFUSE_DEVICE Index offset(unsigned y, unsigned x) const { return start + array.offset(0, 0, y, x); }
  PYFUSE_DEVICE float at(int y, int x) const { return read(array, offset(y, x)); }
  PYFUSE_DEVICE void set(int y, int x, float value) const { write(array, offset(y, x), value); }
  PYFUSE_DEVICE float padded(int y, int x) const {
    return at(min(max(y, 0), int(array.height()) - 1), min(max(x, 0), int(array.width()) - 1));
  }

  // The whole block copies a rectangle, with replicate padding, into rows `pitch` apart, which is at most kThreads.
  // A thread keeps to one column, and has several loads in flight.
  PYFUSE_DEVICE void copy(const Rect& rect, float* to, int pitch) const {
    constexpr int kInFlight = 6;
    const int rows_at_once = kThreads / pitch, x = thread_number() % pitch;
    if (thread_number() >= rows_at_once * pitch || x >= rect.width) return;
    PYFUSE_KEEP_LOOP
    for (int top = thread_number() / pitch; top < rect.height; top += kInFlight * rows_at_once) {
      float values[kInFlight];
      PYFUSE_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        values[i] = padded(rect.top + min(top + i * rows_at_once, rect.height - 1), rect.left + x);
      PYFUSE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (top + i * rows_at_once < rect.height) to[(top + i * rows_at_once) * pitch + x] = values[i];
      }
    }
  }
};

// Square patches of every plane.
inline Grid plane_grid(const Array& array, int side) {
  return {array.batch() * array.channels(), int(array.height()), int(array.width()), side, side};
}

}  // namespace pyfuse::cuda
