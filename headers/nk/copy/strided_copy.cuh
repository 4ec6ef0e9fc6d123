// Copies between two strided views of one shape.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk::copy {

// A warp moves one run of a row at a time. Neighbouring warps take the same run of neighbouring
// rows, so that in a transposing copy they share the sectors that they read.
template <class Traits>
NK_DEVICE void strided_copy(const typename Traits::Params& p) {
  using From = typename Traits::From;
  constexpr int kPerLane = Traits::kRunLength / kWarpSize;
  const int64_t warps = gridDim.x * (blockDim.x / kWarpSize);
  const int64_t warp = blockIdx.x * (blockDim.x / kWarpSize) + warp_index();
  wait_for_previous_kernel();
  let_next_kernel_start();

  for (int64_t run = warp; run < p.runs; run += warps) {
    const From* from = p.source;
    typename Traits::To* to = p.destination;
    // Axis 0 is the row itself. What the other axes leave of `run` is its place in the row.
    uint64_t rest = run;
#pragma unroll 1
    for (int axis = 1; axis < p.rank; ++axis) {
      const int64_t index = rest % p.shape[axis];
      rest /= p.shape[axis];
      from += index * p.source_strides[axis];
      to += index * p.destination_strides[axis];
    }
    const int64_t first = rest * Traits::kRunLength + lane_index();

    From values[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int64_t column = first + i * kWarpSize;
      if (column < p.shape[0]) values[i] = from[column * p.source_strides[0]];
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int64_t column = first + i * kWarpSize;
      if (column < p.shape[0]) to[column * p.destination_strides[0]] = Traits::convert(values[i]);
    }
  }
}

}  // namespace nk::copy
