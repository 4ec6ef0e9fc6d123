// Makes the MMAs' A operands, from a warp's strips of narrow weights.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk::gemm {

// Operand i is of strip i % Strips, in the slices from `first` on.
template <int Count, int Strips, class Strip>
NK_DEVICE void convert_slices(uint32_t (&operands)[Count][4], const Strip (&strips)[Strips],
                              int first) {
#pragma unroll
  for (int i = 0; i < Count; ++i) strips[i % Strips].convert(operands[i], first + i / Strips);
  if constexpr (Strip::kDefersLargeScales) {
    bool has_large_scales = false;
#pragma unroll
    for (const Strip& strip : strips) has_large_scales |= strip.has_large_scales();
    if (__builtin_expect(__any_sync(kAllLanes, has_large_scales), false)) {
#pragma unroll
      for (int i = 0; i < Count; ++i) strips[i % Strips].enlarge(operands[i], first + i / Strips);
    }
  }
}

}  // namespace nk::gemm
