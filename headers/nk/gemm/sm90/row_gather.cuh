// Fills tiles of A with rows from anywhere in a matrix. TMA cannot, so three warps use cp.async.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/primitives/shared.cuh"
#include "nk/primitives/sm90/tma.cuh"

namespace nk::gemm {

// Row r of A is row `row_indices[r]` of `gathered`. Past the end of a tile's group, rows are zero.
//
// MMAs keep shared memory so busy that a shuffle, or the reuse of a copy's address register, waits
// long. So a lane keeps a pointer to each of its rows, and starts a step's copies back to back.
template <class Traits, class Layout>
class RowGather {
  using Params = typename Traits::Params;

 public:
  static constexpr int kWarps = 3;
  static constexpr int kArrivals = Traits::kGathers ? kWarps * kWarpSize : 0;  // at a full stage

  template <class Scheduler, class Stages>
  static NK_DEVICE void run(const Params& p, Stages& stages, int warp) {
    const int thread = warp * kWarpSize + lane_index();
    for (Scheduler work(p); work.has_tile(); work.advance()) {
      RowGather(p, work.tile(), thread).load(stages, work.steps().count, p.depth * kSize);
    }
    finish_copies();
  }

  // By a consumer, between the wait for a stage and its MMAs.
  static NK_DEVICE void show_to_mmas() {
    if constexpr (Traits::kGathers) fence_async_proxy();
  }

 private:
  static constexpr int kSize = sizeof(typename Traits::ElementA);
  static constexpr int kStepBytes = Layout::kDepth * kSize;
  static constexpr int kLanesPerRow = kSlabRowBytes / kUnitBytes;
  static constexpr int kPassRows = kWarps * kWarpSize / kLanesPerRow;
  static constexpr int kPasses = (Layout::kRows + kPassRows - 1) / kPassRows;

  NK_DEVICE RowGather(const Params& p, Tile tile, int thread)
      : row_(thread / kLanesPerRow), unit_(thread % kLanesPerRow) {
    rows_left_ = (tile.is_padding ? 0 : tile.end_row - tile.row) - row_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int down = pass * kPassRows;
      const uint32_t index = down < rows_left_ ? p.row_indices[tile.row + row_ + down] : 0;
      from_[pass] = p.gathered + uint64_t{index} * p.gathered_stride + unit_ * kUnitBytes;
    }
  }

  template <class Stages>
  NK_DEVICE void load(Stages& stages, int steps, int bytes_left) {
#pragma unroll 1
    for (; steps > 0; --steps, bytes_left -= kStepBytes) {
      const auto stage = stages.producer_wait();
      if (bytes_left >= kStepBytes) {
        for_each_unit(stage.data, [](uint32_t to, const char* row, int at, bool exists) {
          copy_unit_or_zeros(to, row + at, exists);
        });
      } else {
        for_each_unit(stage.data, [&](uint32_t to, const char* row, int at, bool exists) {
          const int bytes = min(bytes_left - unit_ * kUnitBytes - at, kUnitBytes);
          copy_unit_async(to, row + at, exists ? max(bytes, 0) : 0);
        });
      }
      stage.full.arrive_after_copies();
#pragma unroll
      for (const char*& row : from_) {
        // Opaque, or the compiler would add one offset to every pointer, in further registers.
        asm volatile("add.u64 %0, %0, %1;" : "+l"(row) : "n"(kStepBytes));
      }
    }
  }

  template <class Copy>
  NK_DEVICE void for_each_unit(uint32_t tile, Copy copy) const {
    const uint32_t first = tile + slab_offset(row_, unit_);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int down = pass * kPassRows;
      if (down + kPassRows > Layout::kRows && row_ + down >= Layout::kRows) break;
      // Rows move in fours, so the swizzle at most swaps the halves of a slab's row.
      const uint32_t to = (first ^ down % 8 * kUnitBytes) + down * kSlabRowBytes;
#pragma unroll
      for (int slab = 0; slab < Layout::kSlabs; ++slab) {
        copy(to + slab * Layout::kSlabBytes, from_[pass], slab * kSlabRowBytes, down < rows_left_);
      }
    }
  }

  int row_, unit_;  // of this lane's first copy in a step
  int rows_left_;   // in the group, from that row on
  const char* from_[kPasses];
};

}  // namespace nk::gemm
