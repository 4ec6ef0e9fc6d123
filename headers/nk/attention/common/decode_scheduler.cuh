// A split-KV schedule with no planner: each block works out its own units. A whole warp runs this.
#pragma once

#include "nk/attention/common/split_kv_scheduler.cuh"

namespace nk::attention {

// The batch is cut into sections of up to 32 sequences, so that a lane can read each one's lengths.
// A section has its own blocks, which take its units round-robin, and its own partials.
template <class Traits>
class DecodeScheduler {
  using Params = typename Traits::Params;

 public:
  NK_DEVICE explicit DecodeScheduler(const Params& p)
      : p_(p), section_(blockIdx.x / p.section_blocks), unit_(blockIdx.x % p.section_blocks) {}

  // The plan is made again for each unit, and so holds no registers meanwhile.
  NK_DEVICE bool has_tile() {
    entry_ = {};
    if (unit_ >= units_) return false;
    read_sequence();
    number_units();
    return unit_ < units_;
  }

  NK_DEVICE void advance() { unit_ += p_.section_blocks; }

  NK_DEVICE void find(Work& work) const {
    const int owner = __popc(__ballot_sync(kAllLanes, entry_.first.units <= unit_)) - 1;
    find_unit<Traits>(p_, work, from_lane(entry_, owner), unit_);
  }

 private:
  NK_DEVICE void read_sequence() {
    const uint32_t first = section_ * p_.section_sequences, b = first + lane_index();
    uint32_t starts[2] = {}, ends[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      ends[side] = read_offset(p_, side, b + 1);
      if (!p_.cu_seqlens[side]) continue;
      uint32_t before = 0;
      for (uint32_t i = lane_index(); i <= first; i += kWarpSize) {
        before = max(before, read_offset(p_, side, i));
      }
      starts[side] = max(__reduce_max_sync(kAllLanes, before),
                         from_lane_below(scan_lanes(ends[side], Larger()), 0u));
    }
    if (lane_index() < p_.section_sequences && b < p_.sequences) {
      describe_sequence(p_, entry_, b, Traits::kTileN, starts, ends);
    }
  }

  // A block alone can read several times its share of memory's rate. So splits need not be even,
  // only so short that few blocks are never left to finish much. Fewer splits are cheaper, hence
  // the rounding down.
  NK_DEVICE uint32_t count_splits(uint32_t tiles) const {
    float steps = p_.least_split_steps;
    if (!p_.is_invariant) {
      const float total = join_lanes(float(tiles) * entry_.steps, Add());
      const float share = fminf(__fdividef(total, p_.section_blocks), p_.long_split_steps);
      steps = fmaxf(steps, fmaxf(share, __fdividef(total, p_.section_partials)));
    }
    return max(1u, min(uint32_t(__fdividef(entry_.steps + 0x1p-10f, steps)), p_.max_splits));
  }

  NK_DEVICE void number_units() {
    const uint32_t tiles = entry_.tiles * p_.groups;
    entry_.splits = 1;
    if (p_.section_partials) {
      const uint32_t splits = count_splits(tiles), own = splits > 1 ? tiles * splits : 0;
      const uint32_t so_far = scan_lanes(own, Add());
      const bool fits = so_far <= p_.section_partials;
      if (fits) entry_.splits = splits;
      entry_.first.partials = section_ * p_.section_partials + so_far - own;
      const uint32_t partials = __reduce_max_sync(kAllLanes, fits ? so_far : 0);
      if (unit_ == 0 && lane_index() == 0) p_.partial_counts[section_] = partials;
    }
    const uint32_t own = tiles * entry_.splits, so_far = scan_lanes(own, Add());
    entry_.first.units = so_far - own;
    units_ = __shfl_sync(kAllLanes, so_far, kWarpSize - 1);
  }

  const Params& p_;
  const uint32_t section_;
  uint32_t unit_, units_ = ~0u;  // within the section
  PlanEntry entry_;              // of this lane's sequence
};

}  // namespace nk::attention
