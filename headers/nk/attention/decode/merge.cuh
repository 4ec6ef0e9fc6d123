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

  static NK_DEVICE void run(const Params& p, const Work& work, int warp, int lift) {
    if constexpr (Traits::kIsInvariant && Traits::kHasClusters) {
      if (work.merged_splits > 1) return combine_splits(p, work, warp, lift);
      if (!p.plan && work.split > 0) return __syncthreads();
    }
    const int blocks = Traits::kHasClusters && !Traits::kIsInvariant && !p.plan ? gridDim.x : 1;
    meet(blocks);
    for_each_row(p, work, warp, blocks, [&](int i, Row row) {
      RunShare sums[kRuns] = {};
      ExpSum total = add_teams(sums, i, blocks, 0);
      const float norm = Epilogue<Traits>::close_row(p, work, row, total, lift);
      Epilogue<Traits>::store_whole_row(p, work, row, sums, total, norm);
    });
    meet(blocks);
  }

 private:
  // Under batch invariance, a cluster must give the bits that the combine kernel would. So each
  // block first makes its own partial result, in the place of its first team's.
  static NK_DEVICE void combine_splits(const Params& p, const Work& work, int warp, int lift) {
    __syncthreads();
    for_each_row(p, work, warp, 1, [&](int i, Row row) {
      RunShare sums[kRuns] = {};
      ExpSum total = add_teams(sums, i, 1, blockIdx.x);
      const float norm = Epilogue<Traits>::close_row(p, work, row, total, lift);
      __syncwarp();
      if (lane_index() == 0) result(0, i).total = total;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
#pragma unroll
        for (float& sum : sums[run].values) sum = normalise(sum, norm);
        if (run * kRunColumns + lane_index() * kLaneColumns < Traits::kHeadDimV)
          *reinterpret_cast<RunShare*>(result(0, i).sums + own_column(run)) = sums[run];
      }
    });
    sync_cluster();
    for_each_row(p, work, warp, gridDim.x, [&](int i, Row row) {
      RunShare sums[kRuns] = {};
      const ExpSum total = add_up<true>(sums, work.merged_splits, [&](int split) -> const Result& {
        return in_block(result(0, i), split);
      });
      Epilogue<Traits>::store_whole_row(p, work, row, sums, total, total.norm());
    });
    sync_cluster();
  }

  static NK_DEVICE ExpSum add_teams(RunShare (&sums)[kRuns], int row, int blocks, int first_block) {
    return add_up<false>(sums, blocks * Layout::kTeams, [&](uint32_t index) -> const Result& {
      const Result& own = result(index % Layout::kTeams, row);
      if constexpr (Traits::kHasClusters)
        return in_block(own, first_block + index / Layout::kTeams);
      return own;
    });
  }

  static NK_DEVICE void meet(int blocks) {
    if constexpr (Traits::kHasClusters) {
      if (blocks > 1) return sync_cluster();
    }
    __syncthreads();
  }

  // The rows are dealt to the cluster's `blocks`, and then to their warps.
  template <class Visit>
  static NK_DEVICE void for_each_row(const Params& p, const Work& work, int warp, int blocks,
                                     Visit visit) {
#pragma unroll 1
    for (int i = (blocks > 1) * blockIdx.x + blocks * warp; i < kWarpRows;
         i += blocks * kWarpsPerGroup) {
      const Row row = Rows<Traits>::locate(p, work, i);
      if (row.query >= Rows<Traits>::end_query(p, work)) break;
      visit(i, row);
    }
  }

  template <bool AreNormalised, class Part>
  static NK_DEVICE ExpSum add_up(RunShare (&sums)[kRuns], int count, Part part) {
    return add_partials<Layout::kTeams * 2, AreNormalised>(
        sums, count, [&](int index) { return part(index).total; },
        [&](int index, int run) {
          return *reinterpret_cast<const RunShare*>(part(index).sums + own_column(run));
        });
  }

  // Lanes past the end of the head repeat its last columns.
  static NK_DEVICE int own_column(int run) {
    return min(run * kRunColumns + lane_index() * kLaneColumns, Traits::kHeadDimV - kLaneColumns);
  }
};

}  // namespace nk::attention
