// int64 arithmetic that stops at the ends of its range. Expressions use it where they could wrap.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk::saturating {

NK_DEVICE int64_t end_towards(int64_t sign) { return sign >> 63 ^ 0x7fffffffffffffff; }

NK_DEVICE int64_t add(int64_t a, int64_t b) {
  const int64_t sum = static_cast<uint64_t>(a) + b;
  return ((a ^ sum) & (b ^ sum)) < 0 ? end_towards(a) : sum;
}

NK_DEVICE int64_t subtract(int64_t a, int64_t b) {
  const int64_t difference = static_cast<uint64_t>(a) - b;
  return ((a ^ b) & (a ^ difference)) < 0 ? end_towards(a) : difference;
}

NK_DEVICE int64_t multiply(int64_t a, int64_t b) {
  const int64_t low = static_cast<uint64_t>(a) * b, high = __mul64hi(a, b);
  return high == low >> 63 ? low : end_towards(high);
}

NK_DEVICE int64_t negate(int64_t a) { return subtract(0, a); }
NK_DEVICE int64_t abs(int64_t a) { return a < 0 ? negate(a) : a; }

}  // namespace nk::saturating
