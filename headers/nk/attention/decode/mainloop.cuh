// One tile of 16 rows on mma.sync. So few rows cannot keep four warps busy, so the warps divide the
// keys and the head instead, and merge their results at the end.
#pragma once

#include "nk/attention/common/epilogue.cuh"
#include "nk/attention/common/scoring.cuh"
#include "nk/attention/decode/loader.cuh"
#include "nk/attention/decode/products.cuh"

namespace nk::attention {

template <class Traits>
class DecodeMainloop {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;
  using Products = DecodeProducts<Traits>;
  using Scores = typename Products::Scores;
  using Softmax = LazySoftmax<typename Products::Operand>;

  // At the end, the stages hold each team's rows. A row has its output and then its ExpSum.
  static constexpr int kResultBytes = Traits::kHeadDimV * sizeof(float) + 2 * kUnitBytes;
  static_assert(Layout::kTeams * kWarpRows * kResultBytes <= Layout::kScoresAt);

 public:
  using Loader = DecodeLoader<Traits>;

  NK_DEVICE DecodeMainloop(const Params& p, int warp)
      : p_(p), warp_(warp), team_(warp / Layout::kTeamWarps) {}

  NK_DEVICE void run() {
    const Work& work = Loader::work();
    Loader loader(p_, warp_);
    const Products products(p_, work, warp_ % Layout::kTeamWarps);
    const Scoring<Traits, Layout::kTeamKeys> scoring(p_, 0);
    const int first_key = team_ * Layout::kTeamKeys;
    Softmax softmax;
    softmax.set_scale(scoring.softmax_scale(work));
    typename Products::AccO acc_o = {};
#pragma unroll 1
    for (int place = work.keys.first; place < work.keys.end; place += Traits::kTileN) {
      KeyTile keys = find_keys<Traits>(work, work.unmasked, place);
      keys.first += first_key;
      const uint32_t rows = loader.take() + first_key * Layout::kRowBytes;
      Scores scores = products.multiply_keys(rows);
      if constexpr (Layout::kTeamWarps > 1) sum_over_team(scores);
      float rescale[2];
      if (scoring.weigh(scores, softmax, rescale, work, keys)) acc_o.scale_rows(rescale);
      products.multiply_values(acc_o, scores, rows);
      loader.refill();
    }

    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = result_of(team_, half);
      shared_at<ExpSum>(row + Traits::kHeadDimV * sizeof(float)) =
          softmax.total(half, scoring.softmax_scale(work), Softmax::kLift);
      products.for_each_pair(acc_o, half, [&](int column, float2 pair) {
        shared_at<float2>(row + column * sizeof(float)) = pair;
      });
    }
    __syncthreads();
    merge_teams(work);
  }

 private:
  // All members add in the same order, so they agree on every weight.
  NK_DEVICE void sum_over_team(Scores& scores) const {
    using Unit = AlignedArray<float, 4>;
    const auto unit = [](int warp, int i) -> Unit& {
      return shared_at<Unit>(shared_memory() + Layout::kScoresAt + warp * Layout::kWarpScoreBytes +
                             (i / 4 * kWarpSize + lane_index()) * sizeof(Unit));
    };
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 4) {
      unit(warp_, i) = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    }
    Layout::sync_team();
#pragma unroll
    for (int member = 0; member < Layout::kTeamWarps; ++member) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; i += 4) {
        const Unit part = unit(team_ * Layout::kTeamWarps + member, i);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          scores[i + j] = member ? scores[i + j] + part.values[j] : part.values[j];
        }
      }
    }
  }

  static NK_DEVICE uint32_t result_of(int team, int half) {
    return shared_memory() + (team * kWarpRows + Scores::row(2 * half)) * kResultBytes;
  }

  // Each warp stores every fourth run of 32 columns.
  NK_DEVICE void merge_teams(const Work& work) const {
    constexpr int kRun = 32;
    using Run = Accumulator<kRun>;
    float factors[Layout::kTeams][2], norms[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ExpSum of_teams[Layout::kTeams], total = {-kInfinity, 0};
#pragma unroll
      for (int team = 0; team < Layout::kTeams; ++team) {
        of_teams[team] =
            shared_at<ExpSum>(result_of(team, half) + Traits::kHeadDimV * sizeof(float));
        total.reference = fmaxf(total.reference, of_teams[team].reference);
      }
#pragma unroll
      for (int team = 0; team < Layout::kTeams; ++team) {
        factors[team][half] = ExpSum{of_teams[team].reference, 1}.beside(total.reference);
        total.weight += factors[team][half] * of_teams[team].weight;
      }
      norms[half] = Epilogue<Traits>::close_row(p_, work, 0, half, total, Softmax::kLift);
    }
#pragma unroll 1
    for (int first = warp_ * kRun; first < Traits::kHeadDimV; first += kWarpsPerGroup * kRun) {
      Run sums = {};
#pragma unroll
      for (int team = 0; team < Layout::kTeams; ++team) {
#pragma unroll
        for (int i = 0; i < Run::kSize; i += 2) {
          const float factor = factors[team][Run::half(i)];
          const float2 pair = shared_at<float2>(result_of(team, Run::half(i)) +
                                                (first + Run::column(i)) * sizeof(float));
          sums[i] += factor * pair.x;
          sums[i + 1] += factor * pair.y;
        }
      }
      Epilogue<Traits>::store(p_, work, 0, sums, norms, first);
    }
  }

  const Params& p_;
  const int warp_, team_;
};

}  // namespace nk::attention
