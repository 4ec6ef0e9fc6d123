// What expressions call, where C++ has no operator with Python's meaning.
#pragma once

#include "nk/primitives/numeric.cuh"
#include "nk/primitives/saturating.cuh"

namespace nk {

// An expression is int32 only where that cannot overflow.
NK_DEVICE int times(int a, int b) { return static_cast<uint32_t>(a) * b; }
NK_DEVICE int64_t times(int64_t a, int64_t b) { return saturating::multiply(a, b); }

// An integer divided by zero gives 0.
template <class Number>
NK_DEVICE Number modulo(Number a, Number b) {
  Number rest;
  if constexpr (kIsReal<Number>) {
    rest = fmod(a, b);
  } else {
    rest = b == 0 || b == -1 ? 0 : a % b;
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class Number>
NK_DEVICE Number floor_divide(Number a, Number b) {
  if constexpr (kIsReal<Number>) {
    // Not floor(a / b), whose quotient may round up to a whole number.
    if (b == 0) return a / b;
    const Number rest = fmod(a, b);
    return rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
  } else {
    if (b == 0 || b == -1) return times(a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
}

// An integer's exponent is not negative.
template <class Number>
NK_DEVICE Number power(Number base, Number exponent) {
  if constexpr (kIsReal<Number>) {
    if (exponent == 2) return base * base;
    return exponent == 3 ? base * base * base : pow(base, exponent);
  } else {
    Number result = 1;
    for (; exponent > 0; exponent /= 2, base = times(base, base)) {
      if (exponent % 2) result = times(result, base);
    }
    return result;
  }
}

// A negative count shifts by nothing.
template <class Integer>
NK_DEVICE Integer shift_right(Integer value, Integer count) {
  return value >> max(Integer{0}, min(count, Integer{8 * sizeof(Integer) - 1}));
}

template <class Integer>
NK_DEVICE Integer shift_left(Integer value, Integer count) {
  const Integer shifted = static_cast<uint64_t>(value) << max(Integer{0}, min(count, Integer{63}));
  if constexpr (sizeof(Integer) == 4) return shifted;
  return shift_right(shifted, count) == value ? shifted : saturating::end_towards(value);
}

// Unlike fmin and fmax, these keep a NaN.
template <class Number>
NK_DEVICE Number minimum(Number a, Number b) {
  return a < b || a != a ? a : b;
}

template <class Number>
NK_DEVICE Number maximum(Number a, Number b) {
  return a > b || a != a ? a : b;
}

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
NK_DEVICE Number clip(Number x, Number least, Number most) {
  return minimum(maximum(x, least), most);
}

template <class Number>
NK_DEVICE Number relu(Number x) {
  return maximum(x, Number{});
}

NK_DEVICE double fast_exp2(double x) { return exp2(x); }

// 1 / (1 + 2^x), in two special-function instructions.
NK_DEVICE float falling_step(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + fast_exp2(x)));
  return inverse;
}

NK_DEVICE float sigmoid(float x) { return falling_step(-kLog2E * x); }
NK_DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

template <class Real>
NK_DEVICE Real silu(Real x) {
  return x * sigmoid(x);
}

constexpr float kFarthestTail = 16;

// Phi(-distance), from a minimax fit to its logarithm: a third of the instructions of erfcf, and
// within 1.4e-7 everywhere.
NK_DEVICE float normal_tail(float distance) {
  constexpr float kFit[] = {1.9897308e-05f, -8.8582485e-05f, -0.0003862207f, 0.0074077966f,
                            -0.05274668f,   -0.45912313f,    -1.1511148f,    -1};
  float log2_tail = -1.2863962e-06f;
#pragma unroll
  for (const float coefficient : kFit) log2_tail = fmaf(log2_tail, distance, coefficient);
  return fast_exp2(log2_tail);
}

NK_DEVICE float ndtr(float x) {
  const float tail = normal_tail(minimum(fabsf(x), kFarthestTail));
  return x > 0 ? 1 - tail : tail;
}

NK_DEVICE double ndtr(double x) { return 0.5 * erfc(-0.7071067811865476 * x); }

NK_DEVICE float gelu(float x) {
  const float distance = fminf(fabsf(x), kFarthestTail);
  return fmaf(-distance, normal_tail(distance), relu(x));
}

NK_DEVICE double gelu(double x) { return x < -40 ? 0 : x * ndtr(x); }

// 1 + tanh(y) is 2 * sigmoid(2 * y).
constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = 0.044715 * kGeluLinear;

NK_DEVICE float gelu_tanh(float x) {
  constexpr float kLinear = -kLog2E * kGeluLinear, kCubic = -kLog2E * kGeluCubic;
  return x * falling_step(x * fmaf(x * x, kCubic, kLinear));
}

NK_DEVICE double gelu_tanh(double x) {
  return x * sigmoid(x * fma(x * x, kGeluCubic, kGeluLinear));
}

__device__ const uint64_t kZeroBytes = 0;

// Moves a pointer to an element of a strided tensor, and returns whether that lies inside it.
template <class Element, int Rank, class... Index>
NK_DEVICE bool move_to_element(Element*& data, const int (&shape)[Rank],
                               const int64_t (&strides)[Rank], Index... index) {
  int axis = 0;
  bool inside = true;
  const auto step = [&](auto i) {
    // As unsigned, a negative index is too large.
    inside &= sizeof(i) == 4 ? static_cast<uint32_t>(i) < shape[axis]
                             : static_cast<uint64_t>(i) < shape[axis];
    data += i * strides[axis++];
  };
  (step(index), ...);
  return inside;
}

// That element, or 0 for an index outside the tensor. The load is unconditional, so that the
// compiler merges repeats of it.
template <class Number, class Element, int Rank, class... Index>
NK_DEVICE Number element(const Element* data, const int (&shape)[Rank],
                         const int64_t (&strides)[Rank], Index... index) {
  const bool inside = move_to_element(data, shape, strides, index...);
  const Number value =
      widen<Number>(*(inside ? data : reinterpret_cast<const Element*>(&kZeroBytes)));
  return kSame<Element, e8m0> && !inside ? 0 : value;  // that has no zero
}

// For a tensor with dense rows, at a kernel's own coordinates. Those lie outside it only where the
// value is dropped, so any element will do there.
template <class Element, int Rank, class... Index>
NK_DEVICE const Element* bare_address(const Element* data, const int (&shape)[Rank],
                                      const int64_t (&strides)[Rank], Index... index) {
  const int indices[Rank] = {index...};
#pragma unroll
  for (int axis = 0; axis < Rank; ++axis) {
    data += min(indices[axis], shape[axis] - 1) * (axis == Rank - 1 ? 1 : strides[axis]);
  }
  return data;
}

template <class Number, class... Place>
NK_DEVICE Number bare_element(const Place&... place) {
  return widen<Number>(*bare_address(place...));
}

}  // namespace nk
