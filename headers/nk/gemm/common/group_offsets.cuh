// Reads where groups end. A group ends at the largest offset so far, so bad offsets only make
// groups empty.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk::gemm {

struct Span {
  int start, end;
};

// By a whole warp, which knows that the group before `first_unread` ends at `known_end`.
template <class Params>
NK_DEVICE Span find_group(const Params& p, int group, int limit, int first_unread = 0,
                          int known_end = 0) {
  int start = known_end;
#pragma unroll 1
  for (int i = first_unread + lane_index(); i < group; i += kWarpSize) {
    start = max(start, p.offsets[i * p.offsets_stride]);
  }
  start = min(__reduce_max_sync(kAllLanes, start), limit);
  return {start, max(start, min(p.offsets[group * p.offsets_stride], limit))};
}

}  // namespace nk::gemm
