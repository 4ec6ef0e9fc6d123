// Sums a strided fp32 tensor over some of its axes, in a fixed order, and rounds the result.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/numeric.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::copy {

// Axes are listed from the innermost. A long sum takes a warp, and `Width` short ones a thread.
template <int Width, class To, class Params>
NK_DEVICE void sum_runs(const Params& p) {
  using Run = AlignedArray<float, Width>;
  const uint32_t lanes = p.by_warp ? kWarpSize : 1, per_block = blockDim.x / lanes;
  for (uint64_t index = uint64_t{blockIdx.x} * per_block + threadIdx.x / lanes;
       index < p.size / Width; index += uint64_t{gridDim.x} * per_block) {
    const float* from = p.source;
    To* to = p.destination;
    uint64_t rest = index * Width;
#pragma unroll 1
    for (int axis = 0; axis < p.rank; ++axis) {
      const uint64_t next = axis + 1 < p.rank ? rest / p.shape[axis] : 0;
      const int64_t place = rest - next * p.shape[axis];
      from += place * p.source_strides[axis];
      to += place * p.destination_strides[axis];
      rest = next;
    }
    Run totals = {};
#pragma unroll 1
    for (int64_t outer = 0; outer < p.summed_shape[1]; ++outer, from += p.summed_strides[1]) {
#pragma unroll 4
      for (int64_t i = threadIdx.x % lanes; i < p.summed_shape[0]; i += lanes) {
        const Run terms = *reinterpret_cast<const Run*>(from + i * p.summed_strides[0]);
#pragma unroll
        for (int n = 0; n < Width; ++n) totals.values[n] += terms.values[n];
      }
    }
    if (p.by_warp) totals.values[0] = join_lanes(totals.values[0], Add());
#pragma unroll
    for (int n = 0; n < Width; ++n) {
      if (threadIdx.x % lanes == 0)
        to[n * p.destination_strides[0]] = round_to<To>(totals.values[n]);
    }
  }
}

template <class To, class Params>
NK_DEVICE void sum(const Params& p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  p.by_fours ? sum_runs<4, To>(p) : sum_runs<1, To>(p);
}

}  // namespace nk::copy
