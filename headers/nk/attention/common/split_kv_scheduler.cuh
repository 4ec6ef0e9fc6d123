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

  NK_DEVICE void advance() {
    if (Traits::kChainsSplits && link_ > 0) return;
    unit_ = gridDim.x + claim(&p_.plan->claimed);
  }

  NK_DEVICE void find(Work& work) {
    const PlanEntry& entry = p_.plan->entries[b_];
    const uint32_t index = unit_ - entry.first.units, whole = index / entry.units;
    const uint32_t group = whole / entry.tiles, tile = entry.tiles - 1 - whole % entry.tiles;
    Sequence at = entry.sequence;
    at.h = group * p_.group_heads;
    find_work<Traits>(p_, work, at, tile * p_.tile_queries, entry.first.tiles + tile, group);
    work.tokens = entry.tokens;
    work.partial = Work::kWhole;
    work.split = 0;
    work.merged_splits = 1;
    if (entry.splits == 1) return;

    const bool is_chained = Traits::kChainsSplits && entry.units == 1;
    const uint32_t split = is_chained ? link_ : index % entry.units;
    const uint32_t splits = cut_keys<Traits::kTileN>(work, split, entry.splits);
    const uint32_t partial = entry.first.partials + index;
    if (splits > 1 && split < splits) work.partial = partial;
    if (split >= splits) work.tokens.queries = 0;
    if (is_chained) {
      work.merged_splits = splits;
      link_ = split + 1 < splits ? split + 1 : 0;
    }
    describe_partial(work, partial, splits, !is_chained && work.partial != Work::kWhole);
  }

 private:
  NK_DEVICE void describe_partial(const Work& work, uint32_t partial, int splits,
                                  bool is_combined) const {
    const int queries = min(work.tokens.queries - work.first_query, int(p_.tile_queries));
    p_.partial_infos[partial] = {work.sequence.b,
                                 work.sequence.h,
                                 work.tokens.first_query + work.first_query,
                                 is_combined ? queries : 0,
                                 work.split,
                                 splits,
                                 Traits::kHasScales ? work.scales.of_result : 1};
  }

  const Params& p_;
  uint32_t unit_, b_ = 0;
  uint32_t link_ = 0;  // the next split of a chain
};

}  // namespace nk::attention
