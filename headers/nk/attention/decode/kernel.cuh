// Attention for tiles of 16 rows, on mma.sync. So few rows cannot keep four warps busy, so the
// warps divide the keys and the head instead, and merge their results at the end.
#pragma once

#include "nk/attention/common/scoring.cuh"
#include "nk/attention/decode/loader.cuh"
#include "nk/attention/decode/merge.cuh"
#include "nk/attention/decode/products.cuh"
#include "nk/attention/decode/scheduler.cuh"

namespace nk::attention {

template <class Traits>
class DecodeKernel {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;
  using Loader = DecodeLoader<Traits>;
  using Products = DecodeProducts<Traits>;
  using Scores = typename Products::Scores;
  using Softmax = LazySoftmax<typename Products::Operand>;
  using Merge = DecodeMerge<Traits>;
  static constexpr bool kGuesses = kArchitecture >= 90 && !Traits::kHasDropout;

 public:
  static constexpr int kThreads = kWarpgroupSize, kSharedBytes = Layout::kBytes;

  // Without a plan, the work is found while the kernel before still runs. That one may change the
  // lengths, so the work is found again once the first loads are on their way, and rarely differs.
  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    const Layout layout(warp);
    const Work& work = Layout::work();
    DecodeScheduler<Traits> tiles(p);
    bool is_guess = kGuesses && !p.plan;
    if (!is_guess) wait_for_previous_kernel();
    if (p.plan) let_next_kernel_start();
    while (true) {
      const bool is_found = find_work(tiles, warp);
      if (!is_found && !is_guess) break;
      Loader loader(p, work, layout);
      if (is_guess) {
        loader.prefetch();
        wait_for_previous_kernel();
        // Clusters that were placed while these still ran would crowd onto too few SMs.
        if (gridDim.x == 1) let_next_kernel_start();
      }
      loader.fill_every_stage();
      Products products(p, work, layout.member);
      if (is_guess) {
        is_guess = false;
        if (!is_found || has_changed(tiles, work)) {
          finish_copies();
          __syncthreads();
          continue;
        }
      }
      if (!p.plan && work.sequence.len_q == 0) return store_padding(p, work, warp);
      attend(p, work, warp, loader, products);
      let_next_kernel_start();
      if (warp == 0) tiles.advance(work);
      Merge::run(p, work, warp, Softmax::kLift);
    }
  }

 private:
  static NK_DEVICE bool find_work(DecodeScheduler<Traits>& tiles, int warp) {
    bool is_found = false;
    if (warp == 0) {
      Work work = {};
      is_found = tiles.find(work);
      if (lane_index() == 0) Layout::work() = work;
    }
    return __syncthreads_or(is_found);
  }

  // The rest of the work follows from these.
  static NK_DEVICE bool has_changed(const DecodeScheduler<Traits>& tiles, const Work& guess) {
    Work work = {};
    tiles.find_own(work);
    return !same_bits(work.sequence, guess.sequence) | !same_bits(work.tokens, guess.tokens) |
           !same_bits(work.scales, guess.scales);
  }

  // All of a sequence that has no real query, such as the padding of a varlen batch.
  static NK_DEVICE void store_padding(const Params& p, Work work, int warp) {
    const int stride = gridDim.x * kWarpsPerGroup * p.tile_queries;
    for (work.first_query = (blockIdx.x * kWarpsPerGroup + warp) * p.tile_queries;
         work.first_query < work.tokens.queries; work.first_query += stride) {
      Epilogue<Traits>::store_empty(p, work);
    }
  }

  static NK_DEVICE void attend(const Params& p, const Work& work, int warp, Loader& loader,
                               Products& products) {
    const Layout layout(warp);
    products.prepare_queries(p);
    const Scoring<Traits, Layout::kTeamKeys> scoring(p, 0);
    const KeyRange places = work.keys, unmasked = work.unmasked;
    Softmax softmax;
    softmax.set_scale(scoring.softmax_scale(work));
    typename Products::AccO acc_o = {};
#pragma unroll 1
    for (int place = places.first; place < places.end; place += Traits::kTileN) {
      KeyTile keys = find_keys<Traits>(work, unmasked, place);
      keys.first += layout.first_key();
      const uint32_t slabs = loader.take();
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
