// Deals the planner's units to a persistent grid. A whole warp runs this.
#pragma once

#include "nk/attention/find_work.cuh"
#include "nk/attention/plan.cuh"

namespace nk::attention {

// Within a sequence, a group's tiles follow one another, so that they share its keys in L2. The
// last queries come first, because under a causal mask they take longest.
template <class Traits>
class PlannedScheduler {
  using Params = typename Traits::Params;

 public:
  NK_DEVICE explicit PlannedScheduler(const Params& p) : p_(p), unit_(blockIdx.x) {}

  NK_DEVICE bool has_tile() {
    const uint32_t units = p_.plan->total.units;
    seek_sequence<&PlanCounts::units>(p_, unit_, b_);
    return unit_ < units;
  }

  NK_DEVICE void advance() { unit_ = gridDim.x + claim(&p_.plan->claimed); }

  NK_DEVICE void find(Work& work) const {
    const PlanEntry& entry = p_.plan->entries[b_];
    const uint32_t index = unit_ - entry.first.units, whole = index / entry.parts;
    const uint32_t group = whole / entry.tiles, tile = entry.tiles - 1 - whole % entry.tiles;
    Sequence at = entry.sequence;
    at.h = group * p_.group_heads;
    find_work<Traits>(p_, work, at, tile * p_.tile_queries, entry.first.tiles + tile, group);
    work.tokens = entry.tokens;
    work.slot = Work::kWhole;
    work.part = 0;
    if (entry.parts > 1) split(work, index % entry.parts, entry.parts, entry.first.slots + index);
  }

 private:
  // A tile with fewer steps than parts leaves its last units with no keys and no rows.
  NK_DEVICE void split(Work& work, uint32_t part, uint32_t planned, int slot) const {
    const KeyRange keys = work.keys;
    const uint32_t steps = divide_up(keys.end - keys.first, Traits::kTileN);
    const uint32_t parts = max(1u, min(planned, steps));
    const bool is_merged = parts > 1 && part < parts;
    const int queries = min(work.tokens.queries - work.first_query, int(p_.tile_queries));
    p_.part_places[slot] = {work.sequence.b,
                            work.sequence.h,
                            work.tokens.first_query + work.first_query,
                            is_merged ? queries : 0,
                            int(part),
                            int(parts),
                            Traits::kHasScales ? work.scales.of_result : 1};
    const auto start = [&](uint32_t i) -> int {
      return min(keys.first + int(steps * i / parts) * Traits::kTileN, keys.end);
    };
    work.keys = part < parts ? KeyRange{start(part), start(part + 1)} : KeyRange{};
    if (part >= parts) work.tokens.queries = 0;
    if (is_merged) work.slot = slot;
    work.part = part;
  }

  const Params& p_;
  uint32_t unit_, b_ = 0;
};

}  // namespace nk::attention
