// Deals the units of a split-KV schedule to a persistent grid. A whole warp runs this.
#pragma once

#include "nk/attention/common/find_work.cuh"
#include "nk/attention/common/split_kv_plan.cuh"

namespace nk::attention {

// Within a sequence, a group's tiles follow one another, so that they share its keys in L2. The
// last queries come first, because under a causal mask they take longest.
template <class Traits>
class SplitKvScheduler {
  using Params = typename Traits::Params;

 public:
  NK_DEVICE explicit SplitKvScheduler(const Params& p) : p_(p), unit_(blockIdx.x) {}

  NK_DEVICE bool has_tile() {
    const uint32_t units = p_.plan->total.units;
    seek_sequence<&PlanCounts::units>(p_, unit_, b_);
    return unit_ < units;
  }

  NK_DEVICE void advance() { unit_ = gridDim.x + claim(&p_.plan->claimed); }

  NK_DEVICE void find(Work& work) const {
    const PlanEntry& entry = p_.plan->entries[b_];
    const uint32_t index = unit_ - entry.first.units, whole = index / entry.splits;
    const uint32_t group = whole / entry.tiles, tile = entry.tiles - 1 - whole % entry.tiles;
    Sequence at = entry.sequence;
    at.h = group * p_.group_heads;
    find_work<Traits>(p_, work, at, tile * p_.tile_queries, entry.first.tiles + tile, group);
    work.tokens = entry.tokens;
    work.partial = Work::kWhole;
    work.split = 0;
    if (entry.splits > 1)
      cut_keys(work, index % entry.splits, entry.splits, entry.first.partials + index);
  }

 private:
  // A tile with fewer steps than splits leaves its last units with no keys and no rows.
  NK_DEVICE void cut_keys(Work& work, uint32_t split, uint32_t wanted, int partial) const {
    const KeyRange keys = work.keys;
    const uint32_t steps = divide_up(keys.end - keys.first, Traits::kTileN);
    const uint32_t splits = max(1u, min(wanted, steps));
    const bool is_combined = splits > 1 && split < splits;
    const int queries = min(work.tokens.queries - work.first_query, int(p_.tile_queries));
    p_.partial_infos[partial] = {work.sequence.b,
                                 work.sequence.h,
                                 work.tokens.first_query + work.first_query,
                                 is_combined ? queries : 0,
                                 int(split),
                                 int(splits),
                                 Traits::kHasScales ? work.scales.of_result : 1};
    const auto start = [&](uint32_t i) -> int {
      return min(keys.first + int(steps * i / splits) * Traits::kTileN, keys.end);
    };
    work.keys = split < splits ? KeyRange{start(split), start(split + 1)} : KeyRange{};
    if (split >= splits) work.tokens.queries = 0;
    if (is_combined) work.partial = partial;
    work.split = split;
  }

  const Params& p_;
  uint32_t unit_, b_ = 0;
};

}  // namespace nk::attention
