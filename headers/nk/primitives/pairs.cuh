// Arithmetic on two fp16 or bf16 values in one register.
#pragma once

#include "nk/primitives/numeric.cuh"

namespace nk {

template <class Wide>
struct Pair {
  uint32_t bits;

  // Both halves are 2^exponent.
  static NK_DEVICE constexpr Pair power_of_two(int exponent) {
    return {(kSame<Wide, bf16> ? 127 + exponent << 7 : 15 + exponent << 10) * 0x10001u};
  }

  static NK_DEVICE Pair rounded(float2 values) { return {pack<Wide>(values.x, values.y)}; }

  // One half, twice.
  NK_DEVICE Pair repeat(int half) const {
    const uint16_t one = half_of(bits, half);
    return {join_pairs(one, one)};
  }

  // Before Hopper, bf16 has no other instruction.
  friend NK_DEVICE Pair fused(Pair a, Pair b, Pair c) {
    Pair d;
    if constexpr (kSame<Wide, bf16>) {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d.bits) : "r"(a.bits), "r"(b.bits), "r"(c.bits));
    } else {
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d.bits) : "r"(a.bits), "r"(b.bits), "r"(c.bits));
    }
    return d;
  }

  NK_DEVICE Pair operator+(Pair other) const { return fused(*this, power_of_two(0), other); }
  NK_DEVICE Pair operator*(Pair other) const { return fused(*this, other, {0x80008000}); }
};

NK_DEVICE Pair<bf16> larger(Pair<bf16> a, Pair<bf16> b) {
  Pair<bf16> d;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(d.bits) : "r"(a.bits), "r"(b.bits));
  return d;
}

// (word & Mask) | Bits. With two constants, the compiler would take two instructions.
template <uint32_t Mask, uint32_t Bits>
NK_DEVICE uint32_t and_or(uint32_t word) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(word), "n"(Mask), "n"(Bits));
  return d;
}

}  // namespace nk
