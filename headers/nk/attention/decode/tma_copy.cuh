// Fills a team's slabs by TMA, which takes a third of the instructions out of each step.
#pragma once

#include "nk/attention/common/guess_keys.cuh"
#include "nk/attention/decode/layout.cuh"
#include "nk/primitives/sm90/tma.cuh"

namespace nk::attention {

// A lane loads a run of keys that lies within one page. The members take turns at the slabs.
template <class Traits>
class TmaCopy {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;
  static constexpr int kSlabColumns = kSlabRowBytes / sizeof(typename Traits::Stored);

 public:
  // The block must meet before it starts any copy.
  NK_DEVICE TmaCopy(const Params& p, Layout layout) : p_(p), layout_(layout) {
    if (layout.member == 0 && lane_index() < Traits::kStages) full(lane_index()).init(1);
    fence_async_proxy();
  }

  // Until the kernel before has ended, memory would stand idle.
  static NK_DEVICE void prefetch_first_keys(const Params& p, int warp) {
    if (p.seq_kv > 0 && warp == 0 && lane_index() < 2 - Traits::kIsLatent)
      prefetch(p.kv[lane_index()]);
    const uint32_t block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    KeyPlace at = guess_keys<Traits::kTileN>(p, block);
    at.end = min(at.end, at.first + p.prefetched_steps * Traits::kTileN);
    const int run_keys = Traits::kIsPaged ? p.run_keys : Layout::kTeamKeys;
    for (int key = at.first + (lane_index() * kWarpsPerGroup + warp) * run_keys; key < at.end;
         key += kWarpgroupSize * run_keys) {
      const auto [page, within] = find_page<Traits::kIsPaged, volatile int>(p, at, key);
#pragma unroll
      for (int slab = 0; slab < Layout::kTeamSlabs; ++slab) {
        const bool is_value = slab >= Layout::template kSlabs<kKeys>;
        const int column = (slab - is_value * Layout::template kSlabs<kKeys>)*kSlabColumns;
        const int head = at.head / (is_value ? p.heads_per_v : p.heads_per_k);
        prefetch_to_l2(p.kv[is_value], {column, within, head, page});
      }
    }
  }

  NK_DEVICE int own_key() const {
    return Traits::kIsPaged ? lane_index() * p_.run_keys % Layout::kTeamKeys : 0;
  }

  NK_DEVICE void start(int stage, PagedRow row, bool, const uint32_t (&heads)[2]) const {
    const bool has_one_run = !Traits::kIsPaged || p_.run_keys == Layout::kTeamKeys;
    if (has_one_run) {
      // Then the operands are uniform, and ptxas needs no loop over the lanes.
      const PagedRow first = {uniform(row.page), uniform(row.within)};
      if (elect_one()) load_run(stage, 0, first, heads);
    } else {
#pragma unroll 1
      for (int key = 0, lane = 0; key < Layout::kTeamKeys; key += p_.run_keys, ++lane) {
        const PagedRow run = from_lane(row, lane);
        if (elect_one()) load_run(stage, key, run, heads);
      }
    }
  }

  NK_DEVICE void commit() const {}
  NK_DEVICE void wait(int stage, int phase) const { full(stage).wait(phase); }

  // Rows outside [first, end) may hold NaN, which a weight of 0 would not hide. Each member clears
  // them all, so none waits for another.
  NK_DEVICE void clear_dead_values(int stage, int first, int end) const {
    if (first <= 0 && end >= Layout::kTeamKeys) return;
    constexpr int kBytes = Layout::template kSlabs<kValues> * Layout::kSlabBytes;
#pragma unroll 4
    for (int at = lane_index() * kUnitBytes; at < kBytes; at += kWarpSize * kUnitBytes) {
      const int row = at / kSlabRowBytes % Layout::kTeamKeys;
      if (row < first || row >= end) {
        shared_at<uint4>(layout_.slabs(stage) + Layout::kValuesAt + at) = {};
      }
    }
    fence_async_proxy();
    __syncwarp();
  }

 private:
  NK_DEVICE Barrier full(int stage) const {
    const int index = stage * Layout::kTeams + layout_.team;
    return {shared_memory() + Layout::kBarriersAt + index * Barrier::kBytes};
  }

  NK_DEVICE void load_run(int stage, int key, PagedRow run, const uint32_t (&heads)[2]) const {
    if (layout_.member == 0 && key == 0) full(stage).arrive_expecting(Layout::kTeamBytes);
    const uint32_t to = layout_.slabs(stage) + key * kSlabRowBytes;
    load_slabs<kKeys>(to, run, heads[kKeys], full(stage));
    if constexpr (!Traits::kIsLatent) {
      load_slabs<kValues>(to + Layout::kValuesAt, run, heads[kValues], full(stage));
    }
  }

  template <Side Which>
  NK_DEVICE void load_slabs(uint32_t to, PagedRow run, int head, Barrier landed) const {
#pragma unroll
    for (int first = 0; first < Layout::template kSlabs<Which>; first += Layout::kTeamWarps) {
      const int slab = first + layout_.member;
      if (slab >= Layout::template kSlabs<Which>) break;
      const BoxOrigin at = {slab * kSlabColumns, run.within, head, run.page};
#ifdef XPLAIN
      tma_load(to + slab * Layout::kSlabBytes, p_.kv[Which], at, landed);
#else
      tma_load(to + slab * Layout::kSlabBytes, p_.kv[Which], at, landed, evict_first());
#endif
    }
  }

  const Params& p_;
  const Layout layout_;
};

}  // namespace nk::attention
