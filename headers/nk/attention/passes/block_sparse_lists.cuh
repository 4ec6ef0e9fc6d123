// Before attention under a mask of the user's: lists the tiles of keys that each tile of queries
// sees.
#pragma once

#include "nk/attention/common/lengths.cuh"
#include "nk/attention/common/rows.cuh"
#include "nk/attention/common/split_kv_plan.cuh"
#include "nk/attention/passes/tile_visibility.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

// A block makes one list at a time. Its warps each judge a tile, and then one closes the gaps.
template <class Traits>
class BlockListBuilder {
  using Params = typename Traits::Params;
  static constexpr int kTileN = Traits::kTileN, kHidden = -1;

 public:
  static NK_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    uint32_t b = 0;
    for (uint32_t index = blockIdx.x; index < count_tiles(p) * p.listed_groups;
         index += gridDim.x) {
      uint32_t tile = index / p.listed_groups;
      Sequence at = find_sequence(p, tile, b);
      at.h = index % p.listed_groups * p.listed_heads;
      const int first = tile * Rows<Traits>::tile_queries(p);
      const int end = min(first + Rows<Traits>::tile_queries(p), at.len_q);
      const KeyRange keys = {Traits::first_key(p, at, first), Traits::end_key(p, at, end - 1)};
      const int start = keys.first / kTileN * kTileN;
      const int tiles = end <= first || keys.empty() ? 0 : (keys.end - start - 1) / kTileN + 1;

      int* const entries = p.block_lists + index * p.block_list_stride + 1;
      for (int i = warp_index(); i < tiles; i += blockDim.x / kWarpSize) {
        const int entry = judge(p, at, first, end, start + i * kTileN);
        if (lane_index() == 0) entries[i] = entry;
      }
      __syncthreads();
      if (warp_index() == 0) close_gaps(entries, tiles);
    }
  }

 private:
  static NK_DEVICE uint32_t count_tiles(const Params& p) {
    if constexpr (Traits::kSplitKv) {
      return p.plan->total.tiles;
    } else {
      return p.batch * p.query_tiles;
    }
  }

  // `tile` then counts within the sequence.
  static NK_DEVICE Sequence find_sequence(const Params& p, uint32_t& tile, uint32_t& b) {
    if constexpr (Traits::kSplitKv) {
      seek_sequence<&PlanCounts::tiles>(p, tile, b);
      tile -= p.plan->entries[b].first.tiles;
      return p.plan->entries[b].sequence;
    } else {
      b = tile / p.query_tiles;
      tile %= p.query_tiles;
      return read_sequence(p, b, 0, p.seq_q, p.seq_kv);
    }
  }

  static NK_DEVICE int judge(const Params& p, Sequence at, int first, int end, int key) {
    bool any = false, all = true;
#pragma unroll 1
    for (uint32_t head = 0; head < p.listed_heads; ++head, ++at.h) {
      judge_tile<Traits>(p, at, first, end, key, any, all);
    }
    return any ? KeyTile{key, !all}.as_entry() : kHidden;
  }

  static NK_DEVICE void close_gaps(int* entries, int tiles) {
    int count = 0;
    for (int first = 0; first < tiles; first += kWarpSize) {
      const int entry = first + lane_index() < tiles ? entries[first + lane_index()] : kHidden;
      const uint32_t seen = __ballot_sync(kAllLanes, entry != kHidden);
      __syncwarp();
      if (entry != kHidden) entries[count + __popc(seen & ((1u << lane_index()) - 1))] = entry;
      count += __popc(seen);
    }
    if (lane_index() == 0) entries[-1] = count;
  }
};

}  // namespace nk::attention
