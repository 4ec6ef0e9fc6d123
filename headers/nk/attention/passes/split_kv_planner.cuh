// Before attention over lengths that only the device knows: lays out the batch's tiles, and
// decides how finely to split their keys so that every SM has as much to do. One block runs this.
#pragma once

#include "nk/attention/common/split_kv_plan.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::attention {

template <class Params, int Threads, bool Chains>
class SplitKvPlanner {
  static constexpr int kWarps = Threads / kWarpSize;
  // Each warp tries one limit on a split's steps, from an eighth of an SM's share upwards.
  static constexpr float kLeastShare = 0.125f, kTrialsPerOctave = 4;
  static constexpr uint32_t kNoLimit = 1u << 30;
  // In steps.
  static constexpr float kUnitCost = 1, kPartialRowCost = 1.0f / 64, kSplitCost = 1.0f / 8;

 public:
  static NK_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    read_sequences(p);
    __syncthreads();
    number_units(p, choose_limit(p));
  }

 private:
  // What comes of one limit on a split's steps.
  struct Division {
    uint32_t units, partials, longest, most_splits;

    NK_DEVICE uint32_t waves(const Params& p) const { return divide_up(units, p.blocks); }

    // Blocks claim units in order, so the last one ends within either of two bounds.
    NK_DEVICE float end(const Params& p, float share) const {
      return fminf(float(waves(p)) * longest, share + longest);
    }
  };

  static NK_DEVICE void read_sequences(const Params& p) {
    uint32_t largest[2] = {read_offset(p, 0, 0), read_offset(p, 1, 0)};
    for (uint32_t b = threadIdx.x; b - threadIdx.x < p.sequences; b += Threads) {
      const uint32_t ends[2] = {read_offset(p, 0, b + 1), read_offset(p, 1, b + 1)};
      uint32_t starts[2] = {};
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (p.cu_seqlens[side]) starts[side] = scan(ends[side], largest[side], Larger());
      }
      if (b >= p.sequences) continue;
      PlanEntry entry = {};
      describe_sequence(p, entry, b, starts, ends);
      entry.tiles = divide_up(entry.tokens.queries, p.tile_queries);
      entry.steps =
          entry.tokens.queries > p.likely_len_q ? 0 : count_steps(p, entry.sequence, p.tile_keys);
      p.plan->entries[b] = entry;
    }
  }

  static NK_DEVICE uint32_t count_splits(const Params& p, uint32_t steps, uint32_t limit) {
    return max(1u, min(divide_up(steps, limit), p.max_splits));
  }

  static NK_DEVICE uint32_t choose_limit(const Params& p) {
    if (p.fixed_limit) return p.fixed_limit;
    __shared__ float times[kWarps];
    __shared__ uint32_t limits[kWarps];
    const float share = even_share(p);
    const int warp = warp_index();
    const float tried = ceilf(share * kLeastShare * exp2f(warp / kTrialsPerOctave));
    const uint32_t limit = warp == kWarps - 1 ? kNoLimit : fminf(fmaxf(tried, 1), kNoLimit);
    const float time = estimate(p, share, limit);
    if (lane_index() == 0) {
      times[warp] = time;
      limits[warp] = limit;
    }
    __syncthreads();
    int best = kWarps - 1;
#pragma unroll
    for (int trial = kWarps - 2; trial >= 0; --trial)
      best = times[trial] < times[best] ? trial : best;
    return limits[best];
  }

  // Of the steps, for each block.
  static NK_DEVICE float even_share(const Params& p) {
    float steps = 0;
    for (uint32_t b = lane_index(); b < p.sequences; b += kWarpSize) {
      steps += float(p.plan->entries[b].tiles) * p.plan->entries[b].steps;
    }
    return join_lanes(steps, Add()) * (float(p.groups) / p.blocks);
  }

  static NK_DEVICE Division divide(const Params& p, uint32_t limit) {
    uint32_t units = 0, partials = 0, longest = 0, most_splits = 0;
    for (uint32_t b = lane_index(); b < p.sequences; b += kWarpSize) {
      const PlanEntry& entry = p.plan->entries[b];
      const uint32_t splits = count_splits(p, entry.steps, limit);
      units += entry.tiles * p.groups * splits;
      partials += splits > 1 ? entry.tiles * p.groups * splits : 0;
      most_splits = max(most_splits, splits);
      longest = max(longest, divide_up(entry.steps, splits));
    }
    return {__reduce_add_sync(kAllLanes, units), __reduce_add_sync(kAllLanes, partials),
            __reduce_max_sync(kAllLanes, longest), __reduce_max_sync(kAllLanes, most_splits)};
  }

  static NK_DEVICE float estimate(const Params& p, float share, uint32_t limit) {
    const Division way = divide(p, limit);
    if (way.partials > p.max_partials) return 1e38f;
    const float combining = p.combine_steps + kSplitCost * way.most_splits +
                            kPartialRowCost * p.partial_rows * way.partials / p.blocks;
    return way.end(p, share) + way.waves(p) * kUnitCost + (way.partials ? combining : 0);
  }

  // If the kernel can chain a tile's splits, only tiles that would then end late are spread out.
  static NK_DEVICE void number_units(const Params& p, uint32_t limit) {
    const float end = Chains ? divide(p, limit).end(p, even_share(p)) : 0;
    const float longest = Chains ? divide(p, kNoLimit).longest : 0;
    PlanCounts total = {};
    uint32_t total_steps = 0;
    for (uint32_t b = threadIdx.x; b - threadIdx.x < p.sequences; b += Threads) {
      PlanEntry& entry = p.plan->entries[min(b, p.sequences - 1)];
      const uint32_t tiles = b < p.sequences ? entry.tiles : 0;
      const uint32_t first_tile = scan(tiles, total.tiles, Add());
      const uint32_t splits = count_splits(p, entry.steps, limit);
      uint32_t units = splits;
      if constexpr (Chains) {
        // When its last tile starts, by the same two bounds.
        const float before = scan(tiles * entry.steps, total_steps, Add()) + tiles * entry.steps;
        const float start = fminf(((first_tile + tiles) * p.groups - 1) / p.blocks * longest,
                                  (before * p.groups - entry.steps) / p.blocks);
        if (start + entry.steps <= end) units = 1;
      }
      const uint32_t all_units = tiles * p.groups * units;
      const PlanCounts first = {scan(all_units, total.units, Add()),
                                scan(splits > 1 ? all_units : 0, total.partials, Add()),
                                first_tile};
      if (b >= p.sequences) continue;
      entry.first = first;
      entry.splits = splits;
      entry.units = units;
    }
    if (threadIdx.x == 0) {
      p.plan->total = total;
      p.plan->claimed = 0;
    }
  }

  // Joins `total` with the values of the threads before this one. `total` then takes in them all.
  template <class Join>
  static NK_DEVICE uint32_t scan(uint32_t value, uint32_t& total, Join join) {
    __shared__ uint32_t of_warps[kWarps];
    value = scan_lanes(value, join);
    __syncthreads();
    if (lane_index() == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    uint32_t before = from_lane_below(value, 0u);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == threadIdx.x / kWarpSize) before = join(before, total);
      total = join(total, of_warps[warp]);
    }
    return before;
  }
};

}  // namespace nk::attention
