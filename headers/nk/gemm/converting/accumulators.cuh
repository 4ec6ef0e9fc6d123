// Where a warp's accumulators lie, if the weights are the MMA's A and so the product is transposed.
#pragma once

#include "nk/primitives/accumulator.cuh"
#include "nk/primitives/shared.cuh"

namespace nk::gemm {

// A warp has all the rows of its tile, in one or two strips of 16 columns. With paired operands,
// the second strip is the second product.
template <class Traits>
struct TransposedAccumulators {
  static constexpr int kProducts = Traits::Functor::kPaired ? 2 : 1, kStrips = Traits::kStrips;
  static constexpr int kRows = Traits::kTileM, kColumns = kStrips * kWarpRows;
  static constexpr int kResultColumns = kColumns / kProducts;
  static constexpr int kStagedRows = kRows > 128 ? 8 : 16;  // tall tiles have no registers for 16
  static constexpr int kWarps = Traits::kTileN / kColumns;
  using Strip = Accumulator<kRows>;

  Strip strips[kStrips];

  static NK_DEVICE int first_row(int) { return 0; }
  static NK_DEVICE int first_column(int warp) { return warp * kResultColumns; }

  static NK_DEVICE int product_of(int strip) { return strip % kProducts; }
  static NK_DEVICE int column_of(int warp, int strip) {
    return first_column(warp) + strip / kProducts * kWarpRows;
  }

  // Writes the eight rows of block `eighth` to shared memory, as a row-major matrix.
  NK_DEVICE void write_rows(int eighth, uint32_t buffer, int row_bytes) const {
    float* const own = &shared_at<float>(buffer) + Strip::column(0) * row_bytes / 4 + Strip::row(0);
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i) {
      own[i % 2 * row_bytes / 4 + i / 2 * 8] = strips[i / 4][4 * eighth + i % 4];
    }
  }
};

}  // namespace nk::gemm
