// Finds the decode kernel's work. A whole warp runs this.
#pragma once

#include "nk/attention/common/split_kv_scheduler.cuh"

namespace nk::attention {

// Long or uneven work follows the planner's schedule. Short work has no planner. Then the grid is
// (splits, groups, sequences), a block reads only its own sequence's lengths, and the splits of a
// tile are one cluster.
template <class Traits>
class DecodeScheduler {
  using Params = typename Traits::Params;

 public:
  NK_DEVICE explicit DecodeScheduler(const Params& p) : p_(p), planned_(p) {}

  // False if there is no more.
  NK_DEVICE bool find(Work& work) {
    if (Traits::kBlockSparse || p_.plan) {
      if (!planned_.has_tile()) return false;
      planned_.find(work);
      return true;
    }
    return !is_done_ && find_own(work);
  }

  // Without a plan.
  NK_DEVICE bool find_own(Work& work) const {
    const PlanEntry entry = read_own_sequence();
    Sequence at = entry.sequence;
    at.h = blockIdx.y * p_.group_heads;
    find_work<Traits>(p_, work, at, first_query_, 0, 0);
    if constexpr (Traits::kIsInvariant) {
      const uint32_t wanted = divide_up(count_steps(p_, at, Traits::kTileN), p_.fixed_limit);
      work.merged_splits = cut_keys<Traits::kTileN>(work, blockIdx.x, min(wanted, gridDim.x));
    } else {
      work.keys = share_of_keys(work.keys);
    }
    work.tokens = entry.tokens;
    work.partial = Work::kWhole;
    return first_query_ < entry.tokens.queries;
  }

  NK_DEVICE void advance(const Work& last) {
    if (p_.plan) planned_.advance();
    first_query_ += p_.tile_queries;
    is_done_ = first_query_ >= last.tokens.queries;
  }

 private:
  NK_DEVICE PlanEntry read_own_sequence() const {
    const uint32_t b = blockIdx.z;
    uint32_t starts[2] = {}, ends[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      ends[side] = read_offset(p_, side, b + 1);
      if (!p_.cu_seqlens[side]) continue;
      for (uint32_t i = lane_index(); i <= b; i += kWarpSize) {
        starts[side] = max(starts[side], read_offset(p_, side, i));
      }
      starts[side] = __reduce_max_sync(kAllLanes, starts[side]);
    }
    PlanEntry entry = {};
    describe_sequence(p_, entry, b, starts, ends);
    return entry;
  }

  // Here a cluster's size is a power of two.
  static NK_DEVICE KeyRange share_of_keys(KeyRange keys) {
    const uint32_t steps = divide_up(keys.end - keys.first, Traits::kTileN);
    const auto start = [&](uint32_t split) {
      const int step = steps * split >> __popc(gridDim.x - 1);
      return min(keys.first + step * Traits::kTileN, keys.end);
    };
    return {start(blockIdx.x), start(blockIdx.x + 1)};
  }

  const Params& p_;
  SplitKvScheduler<Traits> planned_;
  int first_query_ = 0;
  bool is_done_ = false;
};

}  // namespace nk::attention
