// Attention for tiles of 16 rows, on mma.sync. So few rows cannot keep four warps busy, so the
// warps divide the keys and the head instead, and merge their results at the end.
#pragma once

#include "nk/attention/common/scoring.cuh"
#include "nk/attention/decode/loader.cuh"
#include "nk/attention/decode/merge.cuh"
#include "nk/attention/decode/products.cuh"
#include "nk/attention/decode/scheduler.cuh"

namespace nk::attention {

template <class Traits, class Copy>
class DecodeKernel {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;
  using Loader = DecodeLoader<Traits, Copy>;
  using Products = DecodeProducts<Traits>;
  using Scores = typename Products::Scores;
  using Softmax = LazySoftmax<typename Products::Operand>;
  using Merge = DecodeMerge<Traits>;

 public:
  static constexpr int kThreads = kWarpgroupSize, kSharedBytes = Layout::kBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    Loader loader(p, Layout(warp));
    DecodeScheduler<Traits> tiles(p);
    if constexpr (Traits::kPrefetchesKv) Copy::prefetch_first_keys(p, warp);
    wait_for_previous_kernel();
#ifdef XEARLY
    let_next_kernel_start();
#endif
    if (p.plan) let_next_kernel_start();
    while (true) {
      bool is_found = false;
      if (warp == 0) {
        Work work = {};
        is_found = tiles.find(work);
        if (lane_index() == 0) Layout::work() = work;
      }
      if (!__syncthreads_or(is_found)) break;
      attend(p, warp, loader);
      let_next_kernel_start();  // any sooner, and its prefetch would compete with these loads
      if (warp == 0) tiles.advance();
      Merge::run(p, Layout::work(), warp, Softmax::kLift);
    }
  }

 private:
  static NK_DEVICE void attend(const Params& p, int warp, Loader& loader) {
    const Work& work = Layout::work();
    const Layout layout(warp);
    loader.start(work);
    const Products products(p, work, layout.member);
    const Scoring<Traits, Layout::kTeamKeys> scoring(p, 0);
    const KeyRange places = work.keys, unmasked = work.unmasked;
    Softmax softmax;
    softmax.set_scale(scoring.softmax_scale(work));
    typename Products::AccO acc_o = {};
#pragma unroll 1
    for (int place = places.first; place < places.end; place += Traits::kTileN) {
      KeyTile keys = find_keys<Traits>(work, unmasked, place);
      keys.first += layout.first_key();
      const uint32_t slabs = loader.take(work, keys);
      Scores scores = products.multiply_keys(slabs);
      if constexpr (Layout::kTeamWarps > 1) sum_over_team(scores, warp);
      float rescale[2];
      if (scoring.weigh(scores, softmax, rescale, work, keys)) acc_o.scale_rows(rescale);
      products.multiply_values(acc_o, scores, slabs + Layout::kValuesAt);
      loader.refill();
    }

    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto& row = Merge::result(layout.team, Scores::row(2 * half));
      row.total = softmax.total(half, scoring.softmax_scale(work), Softmax::kLift);
      products.for_each_pair(acc_o, half, [&](int column, float2 pair) {
        *reinterpret_cast<float2*>(row.sums + column) = pair;
      });
    }
  }

  // All members add in the same order, so they agree on every weight.
  static NK_DEVICE void sum_over_team(Scores& scores, int warp) {
    using Unit = AlignedArray<float, 4>;
    const auto unit = [](int warp, int i) -> Unit& {
      return shared_at<Unit>(shared_memory() + Layout::kScoresAt + warp * Layout::kWarpScoreBytes +
                             (i / 4 * kWarpSize + lane_index()) * sizeof(Unit));
    };
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 4) {
      unit(warp, i) = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    }
    Layout::sync_team();
#pragma unroll
    for (int member = 0; member < Layout::kTeamWarps; ++member) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; i += 4) {
        const Unit part = unit(warp - Layout(warp).member + member, i);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          scores[i + j] = member ? scores[i + j] + part.values[j] : part.values[j];
        }
      }
    }
  }
};

}  // namespace nk::attention
