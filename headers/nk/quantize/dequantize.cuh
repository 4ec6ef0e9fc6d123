// Multiplies FP8 data by its scales, in fp32, and rounds. Finite factors give a finite result.
#pragma once

#include "nk/primitives/functions.cuh"
#include "nk/quantize/patch.cuh"

namespace nk::quantize {

// Quantising may round a dtype's largest values up, to just past its range.
template <class Traits>
NK_DEVICE float saturated_product(float value, float scale) {
  float limit = fabsf(scale) == kInfinity ? kInfinity : kLargestFinite<typename Traits::To>;
  if constexpr (kSame<typename Traits::From, e5m2>) limit = fmaxf(limit, fabsf(value));
  return clip(value * scale, -limit, limit);
}

template <class Traits>
NK_DEVICE void dequantize(const typename Traits::Params& p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (uint64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    Patch<Traits> patch(p, tile);
    // Within a patch, the scales vary along one axis at most.
    const bool by_column = p.scale_columns.shift == 0;
    const ScaleAxis& varying = by_column ? p.scale_columns : p.scale_rows;
    const char* const line =
        p.scales + patch.scale_offset +
        (by_column ? p.scale_rows.offset(patch.row) : p.scale_columns.offset(patch.column));
    float scales[kPatchSide];
#pragma unroll
    for (int i = 0; i < kPatchSide; ++i) {
      const int64_t offset = varying.offset((by_column ? patch.column : patch.row) + i);
      scales[i] = read_scale(line + offset, p.scale_bytes);
    }

    patch.load();
#pragma unroll
    for (int i = 0; i < kPatchSide; ++i) {
#pragma unroll
      for (int j = 0; j < kPatchSide; ++j) {
        float& value = patch.values[i][j];
        value = saturated_product<Traits>(value, by_column ? scales[j] : scales[i]);
      }
    }
    patch.store();
  }
}

}  // namespace nk::quantize
