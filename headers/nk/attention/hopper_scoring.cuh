// Applies the score and mask functors to a warp's products of queries and keys.
#pragma once

#include "nk/attention/hopper_memory.cuh"
#include "nk/attention/rows.cuh"
#include "nk/attention/softmax.cuh"
#include "nk/hopper/chunk.cuh"

namespace nk::attention {

template <class Traits>
class HopperScoring {
  using Params = typename Traits::Params;
  using Memory = HopperMemory<Traits>;
  using Scores = Accumulator<Traits::kTileN>;
  static constexpr int kBatch = 16, kWords = (Scores::kSize + 31) / 32;

 public:
  // `first_row` is the warp's, within the tile.
  NK_DEVICE HopperScoring(const Params& p, int first_row) : p_(p), first_row_(first_row) {}

  // Without a score functor the scale is folded into the exponent, where it must be positive.
  NK_DEVICE float softmax_scale(const Work& work) const {
    return Traits::kHasScore || scale(work) == 0 ? 1 : fabsf(scale(work));
  }

  NK_DEVICE void apply_score(Scores& scores, const Work& work, int key) {
    const float scale = this->scale(work);
    const auto rescore = [&](int i, float staged) {
      const Row row = row_of(work, i);
      scores[i] = Traits::score(p_, Rows<Traits>::sequence(work, row), row.query,
                                key + Scores::column(i), scores[i] * scale, staged);
    };
    if constexpr (Traits::kStagedBytes > 0) {
      using Staged = Chunk<typename Traits::Staged>;
      const auto slot = staging_.take();
      const uint32_t rows = slot.data + first_row_ * kSlabRowBytes;
#pragma unroll
      for (int slab = 0; slab < Memory::TileStaged::kSlabs; ++slab) {
        Staged staged;
        staged.read(rows + slab * Memory::TileStaged::kSlabBytes);
#pragma unroll
        for (int i = 0; i < Staged::kValues; ++i) {
          rescore(slab * Staged::kValues + i, to_float(staged[i]));
        }
      }
      fence_async_proxy();
      __syncwarp();
      Memory::Staging::release(slot);
    } else if constexpr (Traits::kHasScore) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) rescore(i, 0);
    } else if (scale <= 0) {
#pragma unroll
      for (float& score : scores.values) score *= scale == 0 ? 0.0f : -1.0f;
    }
  }

  // A mask that reads a tensor for each key becomes bits, a few keys at a time, while the scores
  // are on their way. All its loads at once would leave too few registers for a wide tile.
  NK_DEVICE void prepare_mask(const Work& work, int key) {
    if constexpr (Traits::kMaskReadsKeys) {
      const Row rows[2] = {row_of(work, 0), row_of(work, 2)};
      const Sequence at[2] = {Rows<Traits>::sequence(work, rows[0]),
                              Rows<Traits>::sequence(work, rows[1])};
#pragma unroll
      for (uint32_t& word : visible_) word = 0;
#pragma unroll 1
      for (int first = (Scores::kSize - 1) / kBatch * kBatch; first >= 0; first -= kBatch) {
#pragma unroll
        for (int word = kWords - 1; word >= 0; --word) {
          visible_[word] = __funnelshift_l(word ? visible_[word - 1] : 0, visible_[word], kBatch);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int half = Scores::half(i), j = key + 2 * first + Scores::column(i);
          if (Traits::mask(p_, at[half], rows[half].query, j)) visible_[0] |= 1u << i;
        }
      }
    }
  }

  NK_DEVICE void apply_mask(Scores& scores, const Work& work, int key) const {
    const Row rows[2] = {row_of(work, 0), row_of(work, 2)};
    const Sequence at[2] = {Rows<Traits>::sequence(work, rows[0]),
                            Rows<Traits>::sequence(work, rows[1])};
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const int half = Scores::half(i);
      const bool visible = Traits::kMaskReadsKeys ? visible_[i / 32] >> i % 32 & 1
                                                  : Traits::mask(p_, at[half], rows[half].query,
                                                                 key + Scores::column(i));
      scores[i] = visible ? scores[i] : -kInfinity;
    }
  }

 private:
  NK_DEVICE float scale(const Work& work) const {
    return Traits::kHasScales ? work.scales.of_scores : p_.scale;
  }

  NK_DEVICE Row row_of(const Work& work, int i) const {
    return Rows<Traits>::locate(p_, work, first_row_ + Scores::row(i));
  }

  const Params& p_;
  const int first_row_;
  uint32_t visible_[kWords];
  typename Memory::Staging staging_ = Memory::staging();
};

}  // namespace nk::attention
