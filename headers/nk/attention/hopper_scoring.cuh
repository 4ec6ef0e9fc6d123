// Applies the score and mask functors to a warp's products of queries and keys.
#pragma once

#include "nk/attention/hopper_memory.cuh"
#include "nk/attention/softmax.cuh"
#include "nk/hopper/chunk.cuh"

namespace nk::attention {

template <class Traits>
class HopperScoring {
  using Params = typename Traits::Params;
  using Memory = HopperMemory<Traits>;
  using Scores = Accumulator<Traits::kTileN>;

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
      scores[i] = Traits::score(p_, work.sequence, query_of(work, i), key + Scores::column(i),
                                scores[i] * scale, staged);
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

  NK_DEVICE void apply_mask(Scores& scores, const Work& work, int key) const {
    const Sequence at = work.sequence;
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const bool visible = Traits::mask(p_, at, query_of(work, i), key + Scores::column(i));
      scores[i] = visible ? scores[i] : -kInfinity;
    }
  }

 private:
  NK_DEVICE float scale(const Work& work) const {
    return Traits::kHasScales ? work.scales.of_scores : p_.scale;
  }

  NK_DEVICE int query_of(const Work& work, int i) const {
    return work.first_query + first_row_ + Scores::row(i);
  }

  const Params& p_;
  const int first_row_;
  typename Memory::Staging staging_ = Memory::staging();
};

}  // namespace nk::attention
