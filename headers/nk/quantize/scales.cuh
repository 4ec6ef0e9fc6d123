// Finds and reads the scales of a quantised operand.
#pragma once

#include "nk/primitives/numeric.cuh"

namespace nk {

// How scales lie along one axis of their operand. A scale's index is cut into four groups of bits,
// each with a stride of its own in bytes, which covers both the plain and the 128x4 layout.
struct ScaleAxis {
  int64_t per_128, per_32, per_4, per_1;
  int shift;  // from an element's index to its scale's
  int count;

  NK_DEVICE bool covers(uint32_t element) const { return element >> shift < count; }

  // An element past the edge gets the last scale.
  NK_DEVICE int64_t offset(uint32_t element) const {
    const uint32_t i = min(element >> shift, count - 1);
    return i / 128 * per_128 + i / 32 % 4 * per_32 + i / 4 % 8 * per_4 + i % 4 * per_1;
  }
};

// An fp32 or an e8m0 scale, by its size. An operand with none has a size of 0.
template <bool PastL1 = false>
NK_DEVICE float read_scale(const char* at, int bytes) {
  using Byte = Conditional<PastL1, const volatile uint8_t, const uint8_t>;
  using Real = Conditional<PastL1, const volatile float, const float>;
  if (bytes == sizeof(e8m0)) return to_float(e8m0{*reinterpret_cast<Byte*>(at)});
  return bytes ? *reinterpret_cast<Real*>(at) : 1;
}

}  // namespace nk
