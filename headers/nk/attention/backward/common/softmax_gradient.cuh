// The elementwise part of one step: from S to P, and from P and dP to dS.
#pragma once

#include "nk/attention/backward/common/walk.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/shared.cuh"

namespace nk::attention::backward {

// A warp has 16 rows of the outer tile. If those are keys, it works on S and dP transposed.
// The epilogue applies the scale, and divides by the share that dropout keeps.
template <class Traits>
class SoftmaxGradient {
  using Params = typename Traits::Params;
  using Element = typename Traits::Element;
  using Stats = RowPair<Traits>;
  static constexpr bool kRowsAreKeys = Traits::kOuter == kKeys;

 public:
  using Scores = Accumulator<Traits::kInnerRows>;
  using Rounded = uint32_t[Scores::kSize / 2];  // as an MMA takes its first operand

  // `first_row` is the warp's, within the tile. `stats` is the tile of queries' in shared memory.
  // This needs no scores, so it can run while they are on their way.
  NK_DEVICE SoftmaxGradient(const Params& p, const Sequence& at, const Step& step, int first_row,
                            uint32_t stats)
      : p_(p), at_(at), step_(step), first_row_(first_row), stats_(stats) {
    at_.h = step.h;
    if (step.visit.is_masked()) find_visible();
    if constexpr (Traits::kHasDropout) find_kept();
  }

  // Gives P after dropout. `scores` become P, times the score functor's derivative.
  NK_DEVICE void weigh(Scores& scores, Rounded& weights) const {
    step_.visit.is_masked() ? weigh<true>(scores, weights) : weigh<false>(scores, weights);
  }

  // A kernel that had no room to keep P after dropout gets it again here, in `weights`.
  template <bool GivesWeights = false>
  NK_DEVICE void differentiate(const Scores& weighed, const Scores& dp, Rounded& ds,
                               uint32_t* weights = nullptr) const {
    static_assert(!GivesWeights || !Traits::kHasScore);
    const auto kept = [&](int i) { return is_kept(i) ? weighed[i] : 0; };
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 2) {
      ds[i / 2] = pack<Element>(weighed[i] * centred(dp, i), weighed[i + 1] * centred(dp, i + 1));
      if constexpr (GivesWeights) weights[i / 2] = pack<Element>(kept(i), kept(i + 1));
    }
  }

  // Calls `use(index, at, i, j, s, ds)` for each visible score. `s` is the score functor's
  // argument, and `ds` is the gradient of its result.
  template <class Use>
  NK_DEVICE void each_score(const Scores& scores, const Scores& dp, Use use) const {
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      float slope, ds = weight(scores, i, slope) * centred(dp, i);
      if constexpr (Traits::kHasDropout) ds = __fdividef(ds, p_.keep_share);
      if (visible_ >> i & 1) use(i, at_, query(i), key(i), scores[i] * p_.scale, ds);
    }
  }

 private:
  using Flags = Conditional<(Scores::kSize > 32), uint64_t, uint32_t>;
  static constexpr int kRunColumns =
      Traits::kInnerRows < kWarpSize ? Traits::kInnerRows : kWarpSize;

  NK_DEVICE int outer_start() const { return kRowsAreKeys ? step_.key : step_.query; }
  NK_DEVICE int inner_start() const { return kRowsAreKeys ? step_.query : step_.key; }
  NK_DEVICE int row(int i) const { return outer_start() + first_row_ + Scores::row(i); }
  NK_DEVICE int column(int i) const { return inner_start() + Scores::column(i); }
  NK_DEVICE int query(int i) const { return kRowsAreKeys ? column(i) : row(i); }
  NK_DEVICE int key(int i) const { return kRowsAreKeys ? row(i) : column(i); }

  template <bool OfKey>
  NK_DEVICE auto mask_terms(int index) const {
    if constexpr (OfKey) {
      return Traits::key_terms(p_, at_, index);
    } else {
      return Traits::query_terms(p_, at_, index);
    }
  }

  // A lane reads the mask's terms for its two rows and for every 32nd column, all at once.
  NK_DEVICE void find_visible() {
    constexpr int kRuns = Traits::kInnerRows / kRunColumns;
    const decltype(mask_terms<kRowsAreKeys>(0)) of_rows[2] = {mask_terms<kRowsAreKeys>(row(0)),
                                                              mask_terms<kRowsAreKeys>(row(2))};
    decltype(mask_terms<!kRowsAreKeys>(0)) of_columns[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      of_columns[run] = mask_terms<!kRowsAreKeys>(inner_start() + run * kRunColumns + lane_index());
    visible_ = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll 2
      for (int right = 0; right < kRunColumns; right += 8) {
        uint32_t four = 0;
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const auto of_column = of_columns[run].of_lane(right + Scores::column(n));
          const int across = column(n) + run * kRunColumns + right;
          if constexpr (kRowsAreKeys) {
            four |= is_visible(across, row(n), of_column, of_rows[n / 2]) << n;
          } else {
            four |= is_visible(row(n), across, of_rows[n / 2], of_column) << n;
          }
        }
        visible_ |= Flags{four} << (run * kRunColumns + right) / 2;
      }
    }
  }

  NK_DEVICE bool is_visible(int i, int j, typename Traits::QueryTerms query,
                            typename Traits::KeyTerms key) const {
    return Traits::mask(p_, at_, i, j, query, key) & (i < at_.len_q);
  }

  // A few draws at a time, since each takes registers.
  NK_DEVICE void find_kept() {
#pragma unroll 1
    for (int column = 0; column < Traits::kInnerRows; column += kRunColumns) {
      uint32_t some = 0;
      draw_dropout<kRunColumns, kRowsAreKeys>(step_.dropout_origin, p_.dropout_threshold,
                                              outer_start() + first_row_, inner_start() + column,
                                              [&](int i, bool is_kept) { some |= is_kept << i; });
      kept_ |= Flags{some} << column / 2;
    }
  }

  template <bool IsMasked>
  NK_DEVICE void weigh(Scores& scores, Rounded& weights) const {
    float pair[2];
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const bool is_seen = !IsMasked || visible_ >> i & 1;
      float slope = 1;
      const float probability = weight(scores, i, slope);
      scores[i] = is_seen ? probability * slope : 0;
      pair[i % 2] = is_seen && is_kept(i) ? probability : 0;
      if (i % 2) weights[i / 2] = pack<Element>(pair[0], pair[1]);
    }
  }

  NK_DEVICE float weight(const Scores& scores, int i, float& slope) const {
    if constexpr (Traits::kHasScore) {
      const float2 score = Traits::score_and_slope(p_, at_, query(i), key(i), scores[i] * p_.scale);
      slope = score.y;
      float excess = 0;
      if constexpr (Traits::kHasExcess) excess = stat(Stats::kExcess, i);
      return fast_exp2(fmaf(score.x - stat(Stats::kLse, i), kLog2E, -excess));
    }
    return fast_exp2(fmaf(scores[i], p_.scale * kLog2E, -stat(Stats::kLse, i)));
  }

  NK_DEVICE float centred(const Scores& dp, int i) const {
    return (is_kept(i) ? dp[i] : 0) - stat(Stats::kDelta, i);
  }

  NK_DEVICE bool is_kept(int i) const { return !Traits::kHasDropout || kept_ >> i & 1; }

  NK_DEVICE float stat(int which, int i) const {
    if constexpr (kRowsAreKeys) {
      const uint32_t own = stats_ + lane_index() % 4 * sizeof(Stats);
      const float2 pair = shared_at<Stats>(own + i / 4 * 4 * sizeof(Stats)).stats[which];
      return i % 2 ? pair.y : pair.x;
    }
    const uint32_t own = first_row_ + Scores::row(i);
    return (&shared_at<Stats>(stats_ + own / 2 * sizeof(Stats)).stats[which].x)[own % 2];
  }

  const Params& p_;
  Sequence at_;
  const Step step_;
  const int first_row_;
  const uint32_t stats_;
  Flags visible_ = ~Flags{}, kept_ = 0;
};

}  // namespace nk::attention::backward
