// Finds a block's scale from its largest magnitude, and divides the block by it.
#pragma once

#include "nk/quantize/scales.cuh"

namespace nk::quantize {

// `amax` is an fp32's bits.
template <class Scale, class To>
NK_DEVICE Scale scale_for(uint32_t amax) {
  constexpr bool kIsE4m3 = kSame<To, e4m3>;
  if constexpr (kSame<Scale, e8m0>) {
    // The largest value is 1.75 times a power of two, so a mantissa above that rounds up.
    constexpr int kLargestExponent = kIsE4m3 ? 8 : 15, kRoundUp = 0x1fffff;
    if (amax >= __float_as_uint(kInfinity)) return {0xff};
    return {static_cast<uint8_t>(max(int(amax + kRoundUp >> 23) - kLargestExponent, 0))};
  } else {
    const float scale = __uint_as_float(amax) / (kIsE4m3 ? 448 : 57344);
    return scale == 0 ? 1 : scale;
  }
}

template <class Scale>
class Divisor;

// Its reciprocal is exact, and 0xFF stays 0xFF.
template <>
class Divisor<e8m0> {
 public:
  NK_DEVICE explicit Divisor(e8m0 scale) : inverse_(to_float(e8m0{uint8_t(254 - scale.bits)})) {}

  template <int Count>
  NK_DEVICE void divide(float (&values)[Count]) const {
#pragma unroll
    for (float& value : values) value *= inverse_;
  }

 private:
  float inverse_;
};

// A product with the reciprocal, corrected by its remainder, is the rounded quotient. That holds
// while no step overflows or underflows.
template <>
class Divisor<float> {
 public:
  NK_DEVICE explicit Divisor(float scale) : scale_(scale), inverse_(1 / scale) {}

  template <int Count>
  NK_DEVICE void divide(float (&values)[Count]) const {
    if (scale_ > 0x1p-60f && scale_ < 0x1p60f) {
#pragma unroll
      for (float& value : values) {
        const float near = value * inverse_;
        value = fmaf(-fmaf(near, scale_, -value), inverse_, near);
      }
    } else {
#pragma unroll
      for (float& value : values) value /= scale_;
    }
  }

 private:
  float scale_, inverse_;
};

}  // namespace nk::quantize
