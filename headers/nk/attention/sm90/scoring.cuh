// Scoring, with a bias that may come through shared memory.
#pragma once

#include "nk/attention/common/scoring.cuh"
#include "nk/attention/sm90/shared_storage.cuh"
#include "nk/primitives/sm90/chunk.cuh"

namespace nk::attention {

template <class Traits>
class HopperScoring : public Scoring<Traits> {
  using Smem = SharedStorage<Traits>;

 public:
  using Scoring<Traits>::Scoring;

  NK_DEVICE void apply_score(Accumulator<Traits::kTileN>& scores, const Work& work, int key) {
    if constexpr (Traits::kStagedBytes > 0) {
      const float scale = this->scale(work);
      using Staged = Chunk<typename Traits::Staged>;
      const auto stage = staging_.consumer_wait();
      const uint32_t rows = stage.data + this->first_row_ * kSlabRowBytes;
#pragma unroll
      for (int slab = 0; slab < Smem::TileStaged::kSlabs; ++slab) {
        Staged staged;
        staged.read(rows + slab * Smem::TileStaged::kSlabBytes);
#pragma unroll
        for (int i = 0; i < Staged::kValues; ++i) {
          this->rescore(scores, slab * Staged::kValues + i, work, key, scale, to_float(staged[i]));
        }
      }
      fence_async_proxy();
      __syncwarp();
      Smem::Staging::consumer_release(stage);
    } else {
      Scoring<Traits>::apply_score(scores, work, key);
    }
  }

 private:
  typename Smem::Staging staging_ = Smem::staging();
};

}  // namespace nk::attention
