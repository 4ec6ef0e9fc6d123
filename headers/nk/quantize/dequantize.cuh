// Multiplies 8-bit data by its scales, in fp32, and rounds. Finite factors give a finite result.
#pragma once

#include "nk/quantize/fragment.cuh"
#include "nk/quantize/saturate.cuh"

namespace nk::quantize {

template <class Traits>
NK_DEVICE void dequantize(const typename Traits::Params& p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (uint64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    Fragment<Traits> fragment(p, tile);
    // Within a fragment, the scales vary along one axis at most.
    const bool by_column = p.scale_columns.shift == 0;
    const ScaleAxis& varying = by_column ? p.scale_columns : p.scale_rows;
    const char* const line =
        p.scales + fragment.scale_offset +
        (by_column ? p.scale_rows.offset(fragment.row) : p.scale_columns.offset(fragment.column));
    float scales[kFragmentSide];
#pragma unroll
    for (int i = 0; i < kFragmentSide; ++i) {
      const int64_t offset = varying.offset((by_column ? fragment.column : fragment.row) + i);
      scales[i] = read_scale(line + offset, p.scale_bytes);
    }

    fragment.load();
#pragma unroll
    for (int i = 0; i < kFragmentSide; ++i) {
#pragma unroll
      for (int j = 0; j < kFragmentSide; ++j) {
        float& value = fragment.values[i][j];
        value = saturated_product<typename Traits::To, kSame<typename Traits::From, e5m2>>(
            value, by_column ? scales[j] : scales[i]);
      }
    }
    fragment.store();
  }
}

}  // namespace nk::quantize
