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

  // The rows are dealt to the cluster's blocks, and then to their warps. Under batch invariance
  // each block first makes its partial result, and the cluster then does what the combine kernel
  // would.
  static NK_DEVICE void run(const Params& p, const Work& work, int warp, int lift) {
    const int blocks = Traits::kHasClusters && work.merged_splits > 1 ? gridDim.x : 1;
    if (blocks == 1 && !p.plan && blockIdx.x > 0) return __syncthreads();
    const bool has_partials = blocks > 1 && p.fixed_limit;
    if (has_partials) keep_partial(p, work, warp, lift);
    meet(blocks);
    for_each_row(p, work, (blocks > 1) * blockIdx.x + blocks * warp, blocks * kWarpsPerGroup,
                 [&](int i, Row row) {
                   const int teams = has_partials ? 1 : Layout::kTeams;
                   RunShare sums[kRuns] = {};
                   ExpSum total = add_up(sums, work.merged_splits * teams, has_partials,
                                         [&](uint32_t index) -> const Result& {
                                           if (has_partials) index *= Layout::kTeams;
                                           const Result& own = result(index % Layout::kTeams, i);
                                           if constexpr (Traits::kHasClusters)
                                             return in_block(own, index / Layout::kTeams);
                                           return own;
                                         });
                   const float norm = has_partials
                                          ? total.norm()
                                          : Epilogue<Traits>::close_row(p, work, row, total, lift);
                   Epilogue<Traits>::store_whole_row(p, work, row, sums, total, norm);
                 });
    meet(blocks);
  }

 private:
  // It takes the place of the first team's result.
  static NK_DEVICE void keep_partial(const Params& p, const Work& work, int warp, int lift) {
    __syncthreads();
    for_each_row(p, work, warp, kWarpsPerGroup, [&](int i, Row row) {
      RunShare sums[kRuns] = {};
      ExpSum total = add_up(sums, Layout::kTeams, false,
                            [&](int team) -> const Result& { return result(team, i); });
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
  }

  static NK_DEVICE void meet(int blocks) {
    if constexpr (Traits::kHasClusters) {
      if (blocks > 1) return sync_cluster();
    }
    __syncthreads();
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

  template <class Part>
  static NK_DEVICE ExpSum add_up(RunShare (&sums)[kRuns], int count, bool are_normalised,
                                 Part part) {
    return add_partials<Layout::kTeams * 2>(
        sums, count, are_normalised, [&](int index) { return part(index).total; },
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
