// Where a warp's accumulators lie in the tile of a portable kernel.
#pragma once

#include "nk/primitives/accumulator.cuh"

namespace nk::gemm {

// Strips of 16 rows. With paired operands, a strip's right half is the second product.
template <class Traits>
struct WarpAccumulators {
  static constexpr int kProducts = Traits::Functor::kPaired ? 2 : 1;
  static constexpr int kRows = Traits::kTileM / Traits::kWarpsDown, kStrips = kRows / kWarpRows;
  static constexpr int kColumns = Traits::kTileN / Traits::kWarpsAcross;
  static constexpr int kResultColumns = kColumns / kProducts;
  using Strip = Accumulator<kColumns, typename Traits::Functor::Accum>;

  Strip strips[kStrips];

  static NK_DEVICE int first_row(int warp) { return warp % Traits::kWarpsDown * kRows; }
  static NK_DEVICE int first_column(int warp) { return warp / Traits::kWarpsDown * kResultColumns; }
};

}  // namespace nk::gemm
