// Where a warp's accumulators lie in the tile of a portable kernel.
#pragma once

#include "nk/primitives/accumulator.cuh"
#include "nk/primitives/shared.cuh"

namespace nk::gemm {

// Strips of 16 rows. With paired operands, a strip's right half is the second product.
template <class Traits>
struct WarpAccumulators {
  static constexpr int kProducts = Traits::Functor::kPaired ? 2 : 1;
  static constexpr int kRows = Traits::kTileM / Traits::kWarpsDown, kStrips = kRows / kWarpRows;
  static constexpr int kColumns = Traits::kTileN / Traits::kWarpsAcross;
  static constexpr int kResultColumns = kColumns / kProducts, kStagedRows = 8;
  using Strip = Accumulator<kColumns, typename Traits::Functor::Accum>;

  Strip strips[kStrips];

  static NK_DEVICE int first_row(int warp) { return warp % Traits::kWarpsDown * kRows; }
  static NK_DEVICE int first_column(int warp) { return warp / Traits::kWarpsDown * kResultColumns; }

  // Writes the eight rows of block `eighth` to shared memory, as a row-major matrix.
  NK_DEVICE void write_rows(int eighth, uint32_t buffer, int row_bytes) const {
    using Two = AlignedArray<typename Traits::Functor::Accum, 2>;
    const uint32_t own = buffer + lane_index() / 4 * row_bytes + lane_index() % 4 * sizeof(Two);
    const auto* const values = strips[eighth / 2].values + eighth % 2 * 2;
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) {
      shared_at<Two>(own + block * 4 * sizeof(Two)) = {values[4 * block], values[4 * block + 1]};
    }
  }
};

}  // namespace nk::gemm
