// Merges what the decode kernel's teams found, in one block or across a cluster, and stores it.
#pragma once

#include "nk/attention/common/epilogue.cuh"
#include "nk/attention/decode/layout.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

template <class Traits>
class DecodeMerge {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;
  static constexpr int kRuns = (Traits::kHeadDimV + kRunColumns - 1) / kRunColumns;

 public:
  using Result = typename Layout::Result;

  static NK_DEVICE Result& result(int team, int row) {
    return shared_at<Result>(shared_memory() + (team * kWarpRows + row) * sizeof(Result));
  }

  // The rows are dealt to the cluster's blocks, and then to their warps.
  static NK_DEVICE void run(const Params& p, const Work& work, int warp, int lift) {
    const int blocks = Traits::kHasClusters && !p.plan ? gridDim.x : 1;
    meet(blocks);
#pragma unroll 1
    for (int i = (blocks > 1) * blockIdx.x + blocks * warp; i < kWarpRows;
         i += blocks * kWarpsPerGroup) {
      const Row row = Rows<Traits>::locate(p, work, i);
      if (row.query >= Rows<Traits>::end_query(p, work)) break;
      const auto part = [&](uint32_t index) -> const Result& {
        const Result& own = result(index % Layout::kTeams, i);
        if constexpr (Traits::kHasClusters) return in_block(own, index / Layout::kTeams);
        return own;
      };
      RunShare sums[kRuns] = {};
      const ExpSum total = add_partials<Layout::kTeams * 2, false>(
          sums, blocks * Layout::kTeams, [&](int index) { return part(index).total; },
          [&](int index, int run) {
            const int column = min(run * kRunColumns + lane_index() * kLaneColumns,
                                   Traits::kHeadDimV - kLaneColumns);
            return *reinterpret_cast<const RunShare*>(part(index).sums + column);
          });
      Epilogue<Traits>::store_whole_row(p, work, row, sums, total, lift);
    }
    meet(blocks);
  }

 private:
  static NK_DEVICE void meet(int blocks) {
    if constexpr (Traits::kHasClusters) {
      if (blocks > 1) return sync_cluster();
    }
    __syncthreads();
  }
};

}  // namespace nk::attention
