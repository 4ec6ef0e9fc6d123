// Turns cu_seqlens into the bounds of segments: a 0, the offsets, and the number of tokens. As in
// the forward pass, each is the largest so far, so bad offsets only make sequences empty.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::attention::backward {

// A warp for each axis.
template <class Params>
NK_DEVICE void write_cuts(const Params& p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int axis = warp_index(), tokens = axis == 0 ? p.seq_q : p.seq_kv, count = p.batch + 3;
  int reached = 0;
  for (int i = lane_index(); i - lane_index() < count; i += kWarpSize) {
    int cut = i == 0 ? 0 : tokens;
    if (i > 0 && i < count - 1)
      cut = min(cut, p.cu_seqlens[axis][(i - 1) * p.cu_seqlens_strides[axis]]);
    cut = scan_lanes(max(cut, reached), Larger());
    if (i < count) p.cuts[axis][i] = cut;
    reached = __shfl_sync(kAllLanes, cut, kWarpSize - 1);
  }
}

}  // namespace nk::attention::backward
