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
    const bool is_split = Traits::kHasClusters && work.merged_splits > 1;
    __syncthreads();
    if (p.plan || work.split < work.merged_splits) {
      for_each_row(p, work, warp, kWarpsPerGroup, [&](int i, Row row) {
        RunShare sums[kRuns] = {};
        ExpSum total = add_up<Layout::kTeams, false>(
            sums, Layout::kTeams, [&](int team) -> const Result& { return result(team, i); });
        const float norm = Epilogue<Traits>::close_row(p, work, row, total, lift);
        if (is_split) return keep(result(0, i), sums, total, norm);
        Epilogue<Traits>::store_whole_row(p, work, row, sums, total, norm);
      });
    }
    if constexpr (Traits::kHasClusters) {
      if (is_split) return combine_splits(p, work, warp);
    }
    __syncthreads();
  }

 private:
  // As the combine kernel would. The rows are dealt to the cluster's blocks, and then to their
  // warps.
  static NK_DEVICE void combine_splits(const Params& p, const Work& work, int warp) {
    sync_cluster();
    const int first = blockIdx.x + gridDim.x * warp;
    for_each_row(p, work, first, gridDim.x * kWarpsPerGroup, [&](int i, Row row) {
      RunShare sums[kRuns] = {};
      const ExpSum total = add_up<8 / kRuns, true>(
          sums, work.merged_splits,
          [&](int split) -> const Result& { return in_block(result(0, i), split); });
      Epilogue<Traits>::store_whole_row(p, work, row, sums, total, total.norm());
    });
    sync_cluster();
  }

  template <class Visit>
  static NK_DEVICE void for_each_row(const Params& p, const Work& work, int first, int stride,
                                     Visit visit) {
#pragma unroll 1
    for (int i = first; i < kWarpRows; i += stride) {
      const Row row = Rows<Traits>::locate(p, work, i);
      if (row.query >= Rows<Traits>::end_query(p, work)) break;
      visit(i, row);
    }
  }

  template <int Batch, bool AreNormalised, class Part>
  static NK_DEVICE ExpSum add_up(RunShare (&sums)[kRuns], int count, Part part) {
    return add_partials<Batch, AreNormalised>(
        sums, count, [&](int index) { return part(index).total; },
        [&](int index, int run) {
          return *reinterpret_cast<const RunShare*>(part(index).sums + own_column(run));
        });
  }

  // A split's partial result, where the cluster can read it.
  static NK_DEVICE void keep(Result& row, RunShare (&sums)[kRuns], ExpSum total, float norm) {
    __syncwarp();
    if (lane_index() == 0) row.total = total;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (float& sum : sums[run].values) sum = normalise(sum, norm);
      if (run * kRunColumns + lane_index() * kLaneColumns < Traits::kHeadDimV)
        *reinterpret_cast<RunShare*>(row.sums + own_column(run)) = sums[run];
    }
  }

  // Lanes past the end of the head repeat its last columns.
  static NK_DEVICE int own_column(int run) {
    return min(run * kRunColumns + lane_index() * kLaneColumns, Traits::kHeadDimV - kLaneColumns);
  }
};

}  // namespace nk::attention
