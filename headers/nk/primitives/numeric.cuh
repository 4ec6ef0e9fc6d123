// 16-bit floats as storage types. Arithmetic is in fp32.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

struct fp16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
constexpr float kLog2E = 1.4426950408889634f;

// One instruction, good to 2 ulp. Subnormal results become 0.
NK_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

NK_DEVICE float to_float(float value) { return value; }
NK_DEVICE float to_float(bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
NK_DEVICE float to_float(fp16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Rounds two values to nearest even, with `low` in the low half.
template <class Half>
NK_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kSame<Half, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(kSame<Half, fp16>);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class Half>
NK_DEVICE float2 unpack(uint32_t pair) {
  return {to_float(Half{static_cast<uint16_t>(pair)}),
          to_float(Half{static_cast<uint16_t>(pair >> 16)})};
}

}  // namespace nk
