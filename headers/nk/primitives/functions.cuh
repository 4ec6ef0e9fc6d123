// What expressions call, where C++ has no operator with Python's meaning.
#pragma once

#include "nk/primitives/numeric.cuh"

namespace nk {

// An integer divided by zero gives 0.
template <class Integer>
NK_DEVICE Integer modulo(Integer a, Integer b) {
  if (b == 0 || b == -1) return 0;
  const Integer rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class Integer>
NK_DEVICE Integer floor_divide(Integer a, Integer b) {
  if (b == 0 || b == -1) return a * b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

NK_DEVICE float modulo(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Not floor(a / b), whose quotient may round up to a whole number.
NK_DEVICE float floor_divide(float a, float b) {
  if (b == 0) return a / b;
  const float rest = fmodf(a, b);
  return rintf((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

// For an exponent that is not negative.
template <class Integer>
NK_DEVICE Integer power(Integer base, Integer exponent) {
  Integer result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2) result *= base;
  }
  return result;
}

NK_DEVICE float power(float base, float exponent) { return powf(base, exponent); }

template <class Integer>
NK_DEVICE Integer minimum(Integer a, Integer b) {
  return min(a, b);
}

template <class Integer>
NK_DEVICE Integer maximum(Integer a, Integer b) {
  return max(a, b);
}

// Unlike fminf and fmaxf, these keep a NaN.
NK_DEVICE float minimum(float a, float b) {
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
  return least;
}

NK_DEVICE float maximum(float a, float b) {
  float most;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));
  return most;
}

template <class Number>
NK_DEVICE Number relu(Number x) {
  return maximum(x, Number{});
}

NK_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }
NK_DEVICE float silu(float x) { return x * sigmoid(x); }
NK_DEVICE float gelu(float x) { return 0.5f * x * erfcf(-0.70710678f * x); }

// 1 + tanh(y) is 2 * sigmoid(2 * y).
NK_DEVICE float gelu_tanh(float x) { return x * sigmoid(1.5957691f * (x + 0.044715f * x * x * x)); }

// An element of a strided tensor, or 0 for an index outside it.
template <class Element, int Rank, class... Index>
NK_DEVICE Element element(const Element* data, const int64_t (&shape)[Rank],
                          const int64_t (&strides)[Rank], Index... index) {
  const int64_t indices[Rank] = {index...};
  int64_t offset = 0;
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < Rank; ++axis) {
    inside &= static_cast<uint64_t>(indices[axis]) < static_cast<uint64_t>(shape[axis]);
    offset += indices[axis] * strides[axis];
  }
  return inside ? data[offset] : Element{};
}

}  // namespace nk
