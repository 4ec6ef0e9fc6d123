// Deals a GEMM's output tiles to a persistent grid.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk::gemm {

struct TileOrigin {
  int row, column, inner_batch, outer_batch;
};

// A cluster takes a patch of kClusterM x kClusterN tiles at a time. Patches are numbered down a
// band of `band_rows` patch rows, then across, so that those in flight cover a near square and
// share their operands in L2. Every other band runs backwards, to start on what L2 still holds.
template <class Traits>
class Scheduler {
  static constexpr int kClusterSize = Traits::kClusterM * Traits::kClusterN;
  using Params = typename Traits::Params;

 public:
  NK_DEVICE explicit Scheduler(const Params& p) : p_(p), patch_(blockIdx.x / kClusterSize) {}

  NK_DEVICE bool has_tile() const { return patch_ < p_.patches; }
  NK_DEVICE void advance() { patch_ += gridDim.x / kClusterSize; }

  // This block's place in its cluster.
  static NK_DEVICE int cluster_row() { return blockIdx.x % Traits::kClusterM; }
  static NK_DEVICE int cluster_column() { return blockIdx.x % kClusterSize / Traits::kClusterM; }

  NK_DEVICE TileOrigin tile() const {
    const uint32_t per_matrix = p_.patch_rows * p_.patch_columns;
    const uint32_t per_band = p_.band_rows * p_.patch_columns;
    const uint32_t matrix = patch_ / per_matrix, in_matrix = patch_ % per_matrix;
    const uint32_t band = in_matrix / per_band, in_band = in_matrix % per_band;
    const uint32_t band_top = band * p_.band_rows;
    const uint32_t height = min(p_.band_rows, p_.patch_rows - band_top);
    const int row = band_top + in_band % height;
    const int column = band % 2 ? p_.patch_columns - 1 - in_band / height : in_band / height;
    return {(row * Traits::kClusterM + cluster_row()) * Traits::kTileM,
            (column * Traits::kClusterN + cluster_column()) * Traits::kTileN,
            static_cast<int>(matrix % p_.inner_batches),
            static_cast<int>(matrix / p_.inner_batches)};
  }

 private:
  const Params& p_;
  uint32_t patch_;
};

}  // namespace nk::gemm
