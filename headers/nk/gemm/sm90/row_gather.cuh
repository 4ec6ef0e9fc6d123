// Fills tiles of A with rows from anywhere in a matrix. TMA cannot, so two warps use cp.async.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/primitives/shared.cuh"
#include "nk/primitives/sm90/tma.cuh"

namespace nk::gemm {

// Row r of A is row `row_indices[r]` of `gathered`. Past the end of a tile's group, what is left in
// the stage reaches only accumulators that are dropped.
template <class Traits, class Layout>
class RowGather {
  using Params = typename Traits::Params;
  static constexpr int kLanesPerRow = kSlabRowBytes / kUnitBytes;
  static constexpr int kOwnRows = kWarpSize / kLanesPerRow;  // that a warp copies in a pass

 public:
  static constexpr int kWarps = 2;
  static constexpr int kArrivals = Traits::kGathers ? kWarps * kWarpSize : 0;  // at a full stage

  template <class Scheduler, class Stages>
  static NK_DEVICE void run(const Params& p, Stages& stages, int warp) {
    for (Scheduler work(p); work.has_tile(); work.advance()) {
      load(p, stages, work.tile(), work.steps().count, warp);
    }
    finish_copies();
  }

  // By a consumer, between the wait for a stage and its MMAs.
  static NK_DEVICE void show_to_mmas() {
    if constexpr (Traits::kGathers) fence_async_proxy();
  }

 private:
  static constexpr int kSize = sizeof(typename Traits::ElementA), kNoRow = -1;
  static constexpr int kPassRows = kWarps * kOwnRows, kPasses = Layout::kRows / kPassRows;
  static constexpr int kBatch = kPasses < 4 ? kPasses : 4;

  // A producer has few registers, so a warp's lanes hold the indices of its rows between them.
  static constexpr int kHeldPasses = kLanesPerRow;
  using Indices = int[(kPasses + kHeldPasses - 1) / kHeldPasses];

  static NK_DEVICE int own_unit() { return lane_index() % kLanesPerRow; }
  static NK_DEVICE int own_row(int warp) { return warp * kOwnRows + lane_index() / kLanesPerRow; }

  template <class Stages>
  static NK_DEVICE void load(const Params& p, Stages& stages, Tile tile, int steps, int warp) {
    const int rows = uniform(tile.is_padding ? 0 : min(tile.end_row - tile.row, Layout::kRows));
    Indices indices;
#pragma unroll
    for (int first = 0; first < kPasses; first += kHeldPasses) {
      const int row = (first + own_unit()) * kPassRows + own_row(warp);
      indices[first / kHeldPasses] = row < rows ? p.row_indices[tile.row + row] : kNoRow;
    }
#pragma unroll 1
    for (int k = 0, end = uniform(steps) * Layout::kDepth; k < end; k += Layout::kDepth) {
      const auto stage = stages.producer_wait();
      const uint32_t to = stage.data + slab_offset(own_row(warp), own_unit());
      const char* const from = p.gathered + (int64_t{k} * kSize + own_unit() * kUnitBytes);
      if (p.depth - k >= Layout::kDepth) {
        copy_step(p, to, from, indices, rows);
      } else {
        copy_tail(p, to, from, tile.row + own_row(warp), rows - own_row(warp), p.depth - k);
      }
      stage.full.arrive_after_copies();
    }
  }

  static NK_DEVICE void copy_step(const Params& p, uint32_t to, const char* from,
                                  const Indices& indices, int rows) {
#pragma unroll
    for (int first = 0; first < kPasses; first += kBatch) {
      if (first * kPassRows >= rows) return;
      int batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pass = first + i;
        batch[i] =
            __shfl_sync(kAllLanes, indices[pass / kHeldPasses], pass % kHeldPasses, kLanesPerRow);
      }
#pragma unroll
      for (int i = 0; i < kBatch * Layout::kSlabs; ++i) {
        const int slab = i % Layout::kSlabs, index = batch[i / Layout::kSlabs];
        const int down = (first + i / Layout::kSlabs) * kPassRows;
        copy_unit_or_zeros(to + Layout::offset(down, slab * Layout::kSlabColumns),
                           row_of(p, from, index) + slab * kSlabRowBytes, index != kNoRow);
      }
    }
  }

  // For a step within which the rows end.
  static NK_DEVICE void copy_tail(const Params& p, uint32_t to, const char* from, int first_row,
                                  int rows, int depth) {
#pragma unroll 2
    for (int down = 0; down < rows; down += kPassRows) {
      const char* const row = row_of(p, from, p.row_indices[first_row + down]);
#pragma unroll
      for (int slab = 0; slab < Layout::kSlabs; ++slab) {
        const int bytes = depth * kSize - slab * kSlabRowBytes - own_unit() * kUnitBytes;
        copy_unit_async(to + down * kSlabRowBytes + slab * Layout::kSlabBytes,
                        row + slab * kSlabRowBytes, max(0, min(bytes, kUnitBytes)));
      }
    }
    __syncwarp();
  }

  static NK_DEVICE const char* row_of(const Params& p, const char* from, uint32_t index) {
    return from + uint64_t{index} * p.gathered_stride;
  }
};

}  // namespace nk::gemm
