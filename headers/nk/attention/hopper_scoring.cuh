// Scoring, with a bias that may come through shared memory.
#pragma once

#include "nk/attention/hopper_memory.cuh"
#include "nk/attention/scoring.cuh"
#include "nk/hopper/chunk.cuh"

namespace nk::attention {

template <class Traits>
class HopperScoring : public Scoring<Traits> {
  using Memory = HopperMemory<Traits>;

 public:
  using Scoring<Traits>::Scoring;

  NK_DEVICE void apply_score(Accumulator<Traits::kTileN>& scores, const Work& work, int key) {
    if constexpr (Traits::kStagedBytes > 0) {
      const float scale = this->scale(work);
      using Staged = Chunk<typename Traits::Staged>;
      const auto slot = staging_.take();
      const uint32_t rows = slot.data + this->first_row_ * kSlabRowBytes;
#pragma unroll
      for (int slab = 0; slab < Memory::TileStaged::kSlabs; ++slab) {
        Staged staged;
        staged.read(rows + slab * Memory::TileStaged::kSlabBytes);
#pragma unroll
        for (int i = 0; i < Staged::kValues; ++i) {
          this->rescore(scores, slab * Staged::kValues + i, work, key, scale, to_float(staged[i]));
        }
      }
      fence_async_proxy();
      __syncwarp();
      Memory::Staging::release(slot);
    } else {
      Scoring<Traits>::apply_score(scores, work, key);
    }
  }

 private:
  typename Memory::Staging staging_ = Memory::staging();
};

}  // namespace nk::attention
