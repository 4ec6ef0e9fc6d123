// Writes a row of accumulators straight to global memory. A quad of lanes holds the row.
#pragma once

#include "nk/primitives/global.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk::attention {

// Lane i's word j becomes lane j's word i, so that each lane holds 8 neighbouring values.
NK_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = lane_index() & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i];
      words[i + bit] = upper ? words[i + bit] : got;
    }
  }
}

// Writes the first `columns`, times `factor`, if the row `exists`. One that is not `live` becomes
// zero, even if it holds NaN. `values` starts at the row's first in an Accumulator<Width>.
template <int Width, class To>
NK_DEVICE void store_row(To* to, int columns, bool exists, const float* values, bool live,
                         float factor) {
  const int quad_lane = lane_index() % 4;
  if constexpr (sizeof(To) == 4) {
#pragma unroll
    for (int column = 0; column < Width; column += 8, values += 4) {
      const float2 pair = live ? float2{values[0] * factor, values[1] * factor} : float2{};
      if (exists && column < columns)
        *reinterpret_cast<float2*>(to + column + 2 * quad_lane) = pair;
    }
  } else {
#pragma unroll
    for (int column = 0; column < Width; column += 32, values += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = live ? pack<To>(values[4 * i] * factor, values[4 * i + 1] * factor) : 0;
      }
      transpose_in_quad(pairs);
      if (!exists || column + 8 * quad_lane >= columns) continue;
      if constexpr (sizeof(To) == 2) {
        store_16_bytes(to + column + 8 * quad_lane, pairs);
      } else {
        *reinterpret_cast<uint2*>(to + column + 8 * quad_lane) = {join_pairs(pairs[0], pairs[1]),
                                                                  join_pairs(pairs[2], pairs[3])};
      }
    }
  }
}

}  // namespace nk::attention
