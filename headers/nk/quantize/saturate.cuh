// Quantising may round a dtype's largest values up, to just past its range.
#pragma once

#include "nk/primitives/functions.cuh"

namespace nk::quantize {

// Finite factors give a product that is finite in `To`.
template <class To, bool ValueMayBeInfinite = false>
NK_DEVICE float saturated_product(float value, float scale) {
  float limit = fabsf(scale) == kInfinity ? kInfinity : kLargestFinite<To>;
  if constexpr (ValueMayBeInfinite) limit = fmaxf(limit, fabsf(value));
  return clip(value * scale, -limit, limit);
}

}  // namespace nk::quantize
