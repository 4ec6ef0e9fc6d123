// Applies the score and mask functors to a warp's products of queries and keys.
#pragma once

#include "nk/attention/common/dropout.cuh"
#include "nk/attention/common/rows.cuh"
#include "nk/primitives/accumulator.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk::attention {

// The warp takes `Keys` at a time.
template <class Traits, int Keys = Traits::kTileN>
class Scoring {
  using Params = typename Traits::Params;
  using Scores = Accumulator<Keys>;

 public:
  // `first_row` is the warp's, within the tile.
  NK_DEVICE Scoring(const Params& p, int first_row) : p_(p), first_row_(first_row) {}

  // Without a score functor the scale is folded into the exponent, where it must be positive.
  NK_DEVICE float softmax_scale(const Work& work) const {
    return Traits::kHasScore || scale(work) == 0 ? 1 : fabsf(scale(work));
  }

  // If not, `apply_score` does nothing.
  NK_DEVICE bool rescores(const Work& work) const { return Traits::kHasScore || scale(work) <= 0; }

  NK_DEVICE void apply_score(Scores& scores, const Work& work, int key) const {
    const float scale = this->scale(work);
    if constexpr (Traits::kHasScore) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) rescore(scores, i, work, key, scale, 0);
    } else if (scale <= 0) {
#pragma unroll
      for (float& score : scores.values) score *= scale == 0 ? 0.0f : -1.0f;
    }
  }

  // Read while the scores are on their way. A lane has every 32nd key's, and its own two rows'.
  struct MaskTerms {
    typename Traits::QueryTerms queries[2];
    typename Traits::KeyTerms keys[(Keys + kWarpSize - 1) / kWarpSize];
  };

  NK_DEVICE MaskTerms read_mask_terms(const Work& work, KeyTile tile) const {
    MaskTerms terms = {};
    if (!tile.is_masked) return terms;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = row_of(work, 2 * half);
      terms.queries[half] = Traits::query_terms(p_, Rows<Traits>::sequence(work, row), row.query);
    }
#pragma unroll
    for (int key = 0; key < Keys; key += kWarpSize) {
      terms.keys[key / kWarpSize] =
          Traits::key_terms(p_, work.sequence, tile.first + key + lane_index());
    }
    return terms;
  }

  NK_DEVICE void apply_mask(Scores& scores, const Work& work, int key,
                            const MaskTerms& terms) const {
    if constexpr (!Traits::kBlockSparse) return apply_bounds(scores, work, key);
    const Row rows[2] = {row_of(work, 0), row_of(work, 2)};
    const Sequence at[2] = {Rows<Traits>::sequence(work, rows[0]),
                            Rows<Traits>::sequence(work, rows[1])};
#pragma unroll
    for (int pair = 0; pair < Scores::kSize / 2; ++pair) {
      const int upper = pair / 2 * 4 + pair % 2, column = Scores::column(upper);
      const auto of_key = terms.keys[2 * upper / kWarpSize].of_lane(column % kWarpSize);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& score = scores[upper + 2 * half];
        const int i = rows[half].query, j = within_tile<Keys>(key, column);
        score = Traits::mask(p_, at[half], i, j, terms.queries[half], of_key) ? score : -kInfinity;
      }
    }
  }

  // Turns scores into weights. If it returns true, earlier ones must be scaled by `rescale`.
  template <class Softmax>
  NK_DEVICE bool weigh(Scores& scores, Softmax& softmax, float (&rescale)[2], const Work& work,
                       KeyTile keys) const {
    apply_score(scores, work, keys.first);
    if (keys.is_masked) apply_mask(scores, work, keys.first, read_mask_terms(work, keys));
    const bool rescales = softmax.weigh(scores, rescale);
    apply_dropout(scores, work, keys.first);
    return rescales;
  }

  // After the softmax has summed the weights. With dropout, heads do not share a tile.
  NK_DEVICE void apply_dropout(Scores& weights, const Work& work, int key) const {
    if constexpr (Traits::kHasDropout) {
      draw_dropout<Keys, false>(
          work.dropout_origin, p_.dropout_threshold, work.first_query + first_row_, key,
          [&](int i, bool is_kept) { weights[i] = is_kept ? weights[i] : 0; });
    }
  }

 protected:
  // Counted from the lane's first column, each key is a constant, and takes no register.
  NK_DEVICE void apply_bounds(Scores& scores, const Work& work, int key) const {
    const int own = key + Scores::column(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = row_of(work, 2 * half).query;
      const int first = Traits::first_key(p_, work.sequence, query) - own;
      const int end = Traits::end_key(p_, work.sequence, query) - own;
#pragma unroll
      for (int i = 0; i < Scores::kSize / 2; ++i) {
        const int column = i / 2 * 8 + i % 2;
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = first <= column && column < end ? score : -kInfinity;
      }
    }
  }

  NK_DEVICE void rescore(Scores& scores, int i, const Work& work, int key, float scale,
                         float staged) const {
    const Row row = row_of(work, i);
    scores[i] = Traits::score(p_, Rows<Traits>::sequence(work, row), row.query,
                              key + Scores::column(i), scores[i] * scale, staged);
  }

  NK_DEVICE float scale(const Work& work) const {
    return Traits::kHasScales ? work.scales.of_scores : p_.scale;
  }

  NK_DEVICE Row row_of(const Work& work, int i) const {
    return Rows<Traits>::locate(p_, work, first_row_ + Scores::row(i));
  }

  const Params& p_;
  const int first_row_;
};

}  // namespace nk::attention
