// The split-KV schedule, which the planner writes on the device for the kernels after it.
#pragma once

#include "nk/attention/common/work.cuh"

namespace nk::attention {

// A tile holds some queries of a group of heads that share their keys. A unit of work is one split
// of a tile's keys, and a partial is room for one split's result.
struct PlanCounts {
  uint32_t units, partials, tiles;  // the last, for one group
};

struct alignas(16) PlanEntry {
  PlanCounts first;
  uint32_t splits;  // of each of its tiles
  Sequence sequence;
  Tokens tokens;
  uint32_t tiles, steps;  // the second, of its last tile
};

struct alignas(16) Plan {
  PlanCounts total;
  uint32_t claimed;  // units, beyond each block's first
  PlanEntry entries[1];
};

// What the combine kernel needs to know of a partial result.
struct alignas(16) PartialInfo {
  int b, h, first_token, queries;
  int split, splits;
  float result_scale;  // a reciprocal
};

// A whole warp moves `b` on, to the sequence that holds this unit or tile.
template <uint32_t PlanCounts::* Count, class Params>
NK_DEVICE void seek_sequence(const Params& p, uint32_t index, uint32_t& b) {
  for (uint32_t passed = kWarpSize; passed == kWarpSize; b += passed) {
    const uint32_t next = b + 1 + lane_index();
    const bool begun = next < p.sequences && p.plan->entries[next].first.*Count <= index;
    passed = __popc(__ballot_sync(kAllLanes, begun));
  }
}

}  // namespace nk::attention
