// Narrow floats as storage types. Their arithmetic is in fp32.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

struct fp16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};
struct e4m3 {
  uint8_t bits;
};
struct e5m2 {
  uint8_t bits;
};
struct e8m0 {
  uint8_t bits;
};

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
template <class Real>
constexpr float kLargestFinite = kSame<Real, fp16>   ? 65504
                                 : kSame<Real, bf16> ? 0x1.fep127f
                                                     : 0x1.fffffep127f;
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

// The exponent field alone would make 0x00 zero rather than 2^-127, and 0xFF infinite, not NaN.
NK_DEVICE float to_float(e8m0 value) {
  const bool at_an_end = (value.bits + 1 & 0xfe) == 0;
  return __uint_as_float(uint32_t{value.bits} << 23 | uint32_t{at_an_end} << 22);
}

constexpr bool kConvertsFp8 = kArchitecture >= 89;

// For a GPU that does not. Adding a large enough power of two rounds off the bits that must go.
template <class Narrow>
NK_DEVICE uint32_t fp8_bits(float value) {
  constexpr bool kIsE4m3 = kSame<Narrow, e4m3>;
  constexpr uint32_t kDropped = kIsE4m3 ? 20 : 21, kBias = kIsE4m3 ? 7 : 15;
  const float size = fminf(fabsf(value), kIsE4m3 ? 448 : 57344);
  const uint32_t exponent = max(__float_as_uint(size) >> 23, 128 - kBias);
  const float large = __uint_as_float(exponent + kDropped << 23);
  const float rounded = __fsub_rn(__fadd_rn(size, large), large);
  const uint32_t bits = __float_as_uint(rounded * __uint_as_float(kBias << 23)) >> kDropped;
  return value != value ? 0x7f : bits | __float_as_uint(value) >> 31 << 7;
}

// The same, from FP8 to fp16. An e5m2 is the top half of an fp16.
template <class Narrow>
NK_DEVICE uint32_t fp16_bits(uint16_t bytes) {
  uint32_t pair = __byte_perm(bytes, 0, 0x1404);
  if constexpr (kSame<Narrow, e4m3>) {
    constexpr uint32_t kSigns = 0x80008000, kTwice256 = 0x5c005c00;
    const uint32_t sizes = (pair & ~kSigns) >> 1;
    const uint32_t nans = sizes + 0x00800080 & 0x40004000;  // only all ones carry that far
    asm("mul.rn.f16x2 %0, %1, %2;"
        : "=r"(pair)
        : "r"(pair & kSigns | sizes | nans), "r"(kTwice256));
  }
  return pair;
}

// Rounds two values to nearest even, with `low` in the lowest bits. FP8 saturates.
template <class Narrow>
NK_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair = 0;
  uint16_t bytes = 0;
  if constexpr (kSame<Narrow, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kSame<Narrow, fp16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (!kConvertsFp8) {
    bytes = fp8_bits<Narrow>(low) | fp8_bits<Narrow>(high) << 8;
  } else if constexpr (kSame<Narrow, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  } else {
    static_assert(kSame<Narrow, e5m2>);
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  }
  return sizeof(Narrow) == 1 ? bytes : pair;
}

// Two results of `pack` for FP8, as one word. Spelled so, ptxas merges them as it converts.
NK_DEVICE uint32_t join_pairs(uint16_t low, uint16_t high) {
  uint32_t word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
}

// The inverse. Spelled so, this costs no instruction.
NK_DEVICE uint16_t half_of(uint32_t word, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[half];
}

// Two values of FP8 in 16 bits, which hold them exactly.
template <class Wide, class Narrow>
NK_DEVICE uint32_t widen_pair(uint16_t bytes) {
  uint32_t pair;
  if constexpr (!kConvertsFp8) {
    pair = fp16_bits<Narrow>(bytes);
  } else if constexpr (kSame<Narrow, e4m3>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  } else {
    static_assert(kSame<Narrow, e5m2>);
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  }
  if constexpr (kSame<Wide, fp16>) return pair;
  const auto bits = [](uint16_t half) { return __float_as_uint(to_float(fp16{half})); };
  return __byte_perm(bits(pair), bits(pair >> 16), 0x7632);
}

template <class Wide, class Narrow>
NK_DEVICE uint4 widen_words(uint32_t low, uint32_t high) {
  const auto pair = [](uint32_t word, int half) {
    return widen_pair<Wide, Narrow>(half_of(word, half));
  };
  return {pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)};
}

// The tensor cores alone would truncate.
NK_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

template <class Narrow>
NK_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (sizeof(Narrow) == 2) {
    return {to_float(Narrow{static_cast<uint16_t>(pair)}),
            to_float(Narrow{static_cast<uint16_t>(pair >> 16)})};
  } else if constexpr (kSame<Narrow, int8_t>) {
    // A byte in the lowest bits of 2^23 adds to it. This is faster than a conversion.
    const auto widened = [raised = pair ^ 0x8080](uint32_t byte) {
      return __uint_as_float(__byte_perm(raised, 0x4b000000, 0x7440 | byte)) - (0x1p23f + 128);
    };
    return {widened(0), widened(1)};
  } else {
    return unpack<fp16>(widen_pair<fp16, Narrow>(pair));
  }
}

NK_DEVICE float to_float(e4m3 value) { return unpack<e4m3>(value.bits).x; }
NK_DEVICE float to_float(e5m2 value) { return unpack<e5m2>(value.bits).x; }

// A stored value, as a type that has arithmetic.
template <class Number, class Element>
NK_DEVICE Number widen(Element value) {
  if constexpr (__is_class(Element)) {
    return to_float(value);
  } else {
    return value;
  }
}

// To nearest even. Integers and FP8 saturate.
template <class Element, class Number>
NK_DEVICE Element round_to(Number value) {
  if constexpr (kSame<Element, Number> || kIsReal<Element> || kSame<Element, bool>) {
    return value;
  } else if constexpr (__is_class(Element)) {
    return {static_cast<decltype(Element::bits)>(pack<Element>(value, 0))};
  } else if constexpr (kSame<Element, int8_t>) {
    return max(-128, min(round_to<int>(value), 127));
  } else if constexpr (kSame<Element, int64_t>) {
    return __double2ll_rn(value);
  } else if constexpr (kSame<Number, float>) {
    return __float2int_rn(value);
  } else if constexpr (kSame<Number, double>) {
    return __double2int_rn(value);
  } else {
    return max(-0x80000000LL, min(static_cast<int64_t>(value), 0x7fffffffLL));
  }
}

}  // namespace nk
