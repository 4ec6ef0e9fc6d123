// Before a pass under a mask of the user's: fills the table of the tiles that it visits.
#pragma once

#include "nk/attention/backward/common/row_stats.cuh"
#include "nk/attention/passes/tile_visibility.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention::backward {

// A block fills one row at a time. Its warps each judge a tile, and then one ranks them.
template <class Traits>
class VisitLister {
  using Params = typename Traits::Params;
  static constexpr int kTileM = Traits::kTileM, kTileN = Traits::kTileN;

 public:
  static NK_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (uint32_t index = blockIdx.x; index < p.padded_rows / kTileM * p.listed_heads;
         index += gridDim.x) {
      const uint32_t tile = index / p.listed_heads, h = index % p.listed_heads;
      constexpr int kPerPadded = kPaddedQueries / kTileM;
      int query;
      const Sequence at =
          Segments<Traits>::holding(p, kQueries, kPaddedQueries, tile / kPerPadded, h, query)
              .sequence;
      query += tile % kPerPadded * kTileM;
      const KeyRange keys = keys_seen<Traits>(p, at, query, kTileM);
      const int first = keys.first / kTileN, end = keys.empty() ? 0 : divide_up(keys.end, kTileN);

      uint32_t* const visits = listed_visits<Traits>(p, tile, h);
      for (int i = first + warp_index(); i < end; i += blockDim.x / kWarpSize) {
        bool any = false, all = true;
        judge_tile<Traits>(p, at, query, min(query + kTileM, at.len_q), i * kTileN, any, all);
        if (lane_index() == 0) visits[i] = any ? Visit::of(!all, false, 0).bits : 0;
      }
      __syncthreads();
      if (warp_index() == 0) rank(visits, first, end);
    }
  }

 private:
  static NK_DEVICE void rank(uint32_t* visits, int first, int end) {
    uint32_t total = 0, before = 0;
    for (int i = first + lane_index(); i < end; i += kWarpSize) total += visits[i] != 0;
    total = __reduce_add_sync(kAllLanes, total);
    for (int i = first + lane_index(); i - lane_index() < end; i += kWarpSize) {
      const Visit visit = {i < end ? visits[i] : 0};
      const uint32_t seen = __ballot_sync(kAllLanes, visit.bits);
      const uint32_t rank = before + __popc(seen & ((1u << lane_index()) - 1));
      if (visit.bits) visits[i] = Visit::of(visit.is_masked(), rank + 1 == total, rank).bits;
      before += __popc(seen);
    }
    if (lane_index() == 0) visits[-1] = total;
  }
};

}  // namespace nk::attention::backward
