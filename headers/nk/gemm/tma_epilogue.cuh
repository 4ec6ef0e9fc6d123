// Turns a tile's sums into results: functor(alpha * sum + beta * c), rounded and stored.
#pragma once

#include "nk/gemm/coordinates.cuh"
#include "nk/gemm/hopper_operands.cuh"
#include "nk/hopper/chunk.cuh"

namespace nk::gemm {

// The last kHeldChunks of a tile wait in registers, already rounded, and leave one at a time under
// the next tile's MMAs. So the tensor cores idle only while the sums are converted, and the SMs'
// writes do not all meet in L2 at once.
template <class Traits>
class TmaEpilogue {
  using Params = typename Traits::Params;
  using Operands = HopperOperands<Traits>;
  using Stages = typename Operands::Stages;
  using Sums = typename Operands::Sums;
  using Result = Chunk<typename Traits::Result>;
  using Writer = ChunkWriter<typename Traits::Result>;

  static constexpr int kSlabs = Traits::kTileN / Result::kColumns;
  static constexpr int kChunks = kSlabs * Operands::kStrips;
  static constexpr int kHeld = Traits::kHeldChunks;
  static_assert(kHeld <= kChunks);

 public:
  static constexpr int kSharedBytes = Traits::kConsumers * kWarpsPerGroup * Writer::kBytesPerWarp;

  static NK_DEVICE void prefetch_maps(const Params& p) { prefetch(p.d); }

  // C follows a tile's operands through the ring, one slab to a slot, so it needs no memory of its
  // own and is on its way before the MMAs end.
  static NK_DEVICE void load_c(const Params& p, Stages& stages, TileOrigin tile) {
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      const auto slot = stages.acquire(Traits::kTileM * kSlabRowBytes);
      const int column = tile.column + slab * Result::kColumns;
      tma_load(slot.data, p.c, {column, tile.row, tile.inner_batch, tile.outer_batch}, slot.full);
    }
  }

  NK_DEVICE TmaEpilogue(const Params& p, uint32_t buffers, int warp)
      : p_(p), writer_(buffers, warp), first_row_(Operands::first_row(warp)) {}

  NK_DEVICE void finish(Sums& sums, Stages& stages, TileOrigin tile) {
    store_all_held();
    tile_ = tile;
    if (p_.has_c) {
      scale_and_add_c(sums, stages);
    } else if (p_.alpha != 1) {
      scale(sums);
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks - kHeld; ++chunk) store(round(sums, chunk), chunk);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = round(sums, kChunks - kHeld + i);
    next_held_ = 0;
  }

  NK_DEVICE void store_one_held() {
    if (next_held_ == kHeld) return;
    // A branch for each, because a register array cannot take a run-time index.
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i == next_held_) store(held_[i], kChunks - kHeld + i);
    }
    ++next_held_;
  }

  NK_DEVICE void close() {
    store_all_held();
    writer_.close();
  }

 private:
  NK_DEVICE void store_all_held() {
#pragma unroll 1
    while (next_held_ != kHeld) store_one_held();
  }

  NK_DEVICE void scale(Sums& sums) const {
#pragma unroll
    for (auto& strip : sums) {
#pragma unroll
      for (float& sum : strip.values) sum *= p_.alpha;
    }
  }

  NK_DEVICE void scale_and_add_c(Sums& sums, Stages& stages) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const auto slot = stages.take();
#pragma unroll
      for (int strip = 0; strip < Operands::kStrips; ++strip) {
        Result c;
        c.read(slot.data + (first_row_ + strip * kMmaRows) * kSlabRowBytes);
        float* sum = sums[strip].values + slab * Result::kValues;
#pragma unroll
        for (int i = 0; i < Result::kValues; i += 2) {
          const float2 pair = c.pair(i);
          sum[i] = fmaf(p_.alpha, sum[i], p_.beta * pair.x);
          sum[i + 1] = fmaf(p_.alpha, sum[i + 1], p_.beta * pair.y);
        }
      }
      fence_async_proxy();
      __syncwarp();
      Stages::release(slot);
    }
  }

  NK_DEVICE Result round(const Sums& sums, int chunk) const {
    const int strip = chunk / kSlabs, first = chunk % kSlabs * Result::kValues;
    Result rounded;
#pragma unroll
    for (int i = 0; i < Result::kValues; i += 2) {
      rounded.set_pair(i, apply(sums, strip, first + i), apply(sums, strip, first + i + 1));
    }
    return rounded;
  }

  NK_DEVICE float apply(const Sums& sums, int strip, int i) const {
    const int g = tile_.outer_batch * p_.inner_batches + tile_.inner_batch;
    const int row = tile_.row + first_row_ + strip * kMmaRows + sums[strip].row(i);
    const int column = tile_.column + sums[strip].column(i);
    const Coordinates at = {g, p_.transposed ? column : row, p_.transposed ? row : column};
    return Traits::epilogue(p_, sums[strip][i], at);
  }

  NK_DEVICE void store(const Result& values, uint32_t chunk) {
    const int column = tile_.column + chunk % kSlabs * Result::kColumns;
    const int row = tile_.row + first_row_ + chunk / kSlabs * kMmaRows;
    writer_.store(values, p_.d, {column, row, tile_.inner_batch, tile_.outer_batch});
  }

  const Params& p_;
  Writer writer_;
  int first_row_;  // of this warp, within the tile
  TileOrigin tile_;
  Result held_[kHeld ? kHeld : 1];
  int next_held_ = kHeld;
};

}  // namespace nk::gemm
