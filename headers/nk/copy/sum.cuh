// Sums a strided fp32 tensor over some of its axes, in a fixed order, and rounds the result.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/numeric.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::copy {

// Axes are listed from the innermost. A long sum takes a warp, and a short one a thread.
template <class To, class Params>
NK_DEVICE void sum(const Params& p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const uint32_t lanes = p.by_warp ? kWarpSize : 1, per_block = blockDim.x / lanes;
  for (uint64_t index = uint64_t{blockIdx.x} * per_block + threadIdx.x / lanes; index < p.size;
       index += uint64_t{gridDim.x} * per_block) {
    const float* from = p.source;
    To* to = p.destination;
    uint64_t rest = index;
#pragma unroll 1
    for (int axis = 0; axis < p.rank; ++axis) {
      const uint64_t next = axis + 1 < p.rank ? rest / p.shape[axis] : 0;
      const int64_t place = rest - next * p.shape[axis];
      from += place * p.source_strides[axis];
      to += place * p.destination_strides[axis];
      rest = next;
    }
    float total = 0;
#pragma unroll 1
    for (int64_t outer = 0; outer < p.summed_shape[1]; ++outer, from += p.summed_strides[1]) {
#pragma unroll 4
      for (int64_t i = threadIdx.x % lanes; i < p.summed_shape[0]; i += lanes) {
        total += from[i * p.summed_strides[0]];
      }
    }
    if (p.by_warp) total = join_lanes(total, Add());
    if (threadIdx.x % lanes == 0) *to = round_to<To>(total);
  }
}

}  // namespace nk::copy
