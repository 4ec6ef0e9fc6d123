// A consumer's half of one step's share of dQ, in a pass over keys.
#pragma once

#include "nk/attention/backward/common/epilogue.cuh"
#include "nk/attention/backward/sm90/shared_storage.cuh"

namespace nk::attention::backward {

// The share is dS @ K over the keys of both consumers, so dS comes through shared memory. It is two
// blocks of 64 x 64, which lie side by side or one above the other.
template <class Traits>
class DqBlock {
  using Params = typename Traits::Params;
  using Smem = SharedStorage<Traits>;
  using Sums = Accumulator<kMmaRows>;
  static constexpr int kBlocksAcross = Traits::kOuterColumns / kMmaRows;

 public:
  // Writes a warp's 16 keys of a step's dS.
  static NK_DEVICE void share_ds(const uint32_t* ds, int warp, uint32_t step) {
    const int row = warp * kWarpRows + lane_index() % 16;
    const uint32_t own = Smem::ds(step) + slab_offset(row, lane_index() / 16);
#pragma unroll
    for (int query = 0; query < Traits::kTileM; query += 16) {
      store_matrices((own ^ query % 64 * 2) + query / 64 * Smem::TileDs::kSlabBytes,
                     ds + query / 4);
    }
    fence_async_proxy();
  }

  // Starts the MMAs.
  NK_DEVICE DqBlock(int warp, uint32_t step) : warp_(warp), step_(step) {
    using TileDs = typename Smem::TileDs::Transposed;
    using TileK = typename Smem::template Outer<kScores>::Transposed;
    const uint32_t ds = Smem::ds(step) + TileDs::offset(first_row(), 0);
    const uint32_t keys = Smem::template outer_tile<kScores>() + TileK::offset(first_column(), 0);
    mma_begin();
#pragma unroll
    for (int key = 0; key < Traits::kTileN; key += kMmaDepth<typename Traits::Element>) {
      mma<typename Traits::DqAtom>(sums_, TileDs::descriptor(ds, 0, key),
                                   TileK::descriptor(keys, 0, key), key > 0);
    }
    mma_commit();
  }

  // Once those have ended, gives the block to the step's writer. If it is the last share of its
  // queries, this instead adds the earlier ones and writes the result.
  NK_DEVICE void hand_over(const Params& p, const Segment& at) {
    sums_.pin();
    const Step& step = Smem::step_order(step_).step;
    const Visit visit = {uint32_t(uniform(step.visit.bits))};
    const auto buffer = Smem::dq(step_ % Traits::kDqStages);
    // The buffer keeps the accumulators' own order, which has no bank conflicts.
    const int row = first_row() + warp_ % kWarpsPerGroup * kWarpRows;
    const int place = row / kWarpRows * kBlocksAcross + first_column() / kMmaRows;
    const uint32_t own =
        buffer.data + place * kWarpSize * sizeof(Sums) + lane_index() * sizeof(float4);
    const auto four = [&](int i) -> float4& {
      return shared_at<float4>(own + i * kWarpSize * sizeof(float));
    };

    buffer.ready.wait(step_ / Traits::kDqStages % 2);
    if (visit.is_last()) {
      Sums total;
#pragma unroll
      for (int i = 0; i < Sums::kSize; i += 4) {
        const float4 earlier = visit.rank() > 0 ? four(i) : float4{};
        total[i] = sums_[i] + earlier.x, total[i + 1] = sums_[i + 1] + earlier.y;
        total[i + 2] = sums_[i + 2] + earlier.z, total[i + 3] = sums_[i + 3] + earlier.w;
      }
      Epilogue<Traits>::template store<kDq>(p, at, step.h, step.query + row, first_column(), total);
    } else {
#pragma unroll
      for (int i = 0; i < Sums::kSize; i += 4)
        four(i) = {sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]};
    }
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) buffer.filled.arrive();
  }

 private:
  NK_DEVICE int first_row() const { return warp_ / kWarpsPerGroup / kBlocksAcross * kMmaRows; }
  NK_DEVICE int first_column() const { return warp_ / kWarpsPerGroup % kBlocksAcross * kMmaRows; }

  const int warp_;
  const uint32_t step_;
  Sums sums_;
};

}  // namespace nk::attention::backward
