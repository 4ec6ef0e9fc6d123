// Where a tile of one operand comes from.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/primitives/sm90/tile.cuh"

namespace nk::gemm {

// The blocks of a cluster that need the same tile. They multicast its steps round-robin.
struct Sharers {
  int count, own_index;
  uint16_t ranks;
};

// Those in one row share A.
NK_DEVICE Sharers sharers_of_a(TileShape shape) {
  const uint32_t rank = shape.own_rank(), all = (1 << shape.blocks()) - 1;
  const uint32_t spaced = shape.cluster_rows == 1 ? 0xff : shape.cluster_rows == 2 ? 0x55 : 0x11;
  const uint32_t first_row = all & spaced;
  return {shape.cluster_columns, shape.column_of(rank), uint16_t(first_row << shape.row_of(rank))};
}

// Those in one column share B.
NK_DEVICE Sharers sharers_of_b(TileShape shape) {
  const int rank = shape.own_rank(), first_column = (1 << shape.cluster_rows) - 1;
  const int row = shape.row_of(rank);
  return {shape.cluster_rows, row, uint16_t(first_column << (rank - row))};
}

// TMA takes three times as long to make up a row that an operand lacks as to load one. So a trimmed
// operand has a second set of maps, whose box is just the last rows. What is left in the stage
// reaches only accumulators that are dropped.
template <class Layout, bool Trims>
class TmaSource {
  static constexpr int kTensors = Layout::kTensors;
  static constexpr int kBytesPerRow = Layout::kBytes / Layout::kTensorSpan;

 public:
  static NK_DEVICE void prefetch_first_maps(const TensorMap* maps, int tile_rows, int rows) {
    const TensorMap* const of_first_tile = maps + (Trims && rows < tile_rows ? kTensors : 0);
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) prefetch(of_first_tile[tensor]);
  }

  // The operand has `rows`, and the tile those from `first` on.
  NK_DEVICE TmaSource(const TensorMap* maps, int first, int tile_rows, int rows, Sharers sharers)
      : maps_(maps), first_(first), bytes_(kBytesPerRow * tile_rows), sharers_(sharers) {
    if constexpr (Trims) {
      // A cluster may reach past the last tile.
      if (first >= rows) first_ = (rows - 1) / tile_rows * tile_rows;
      if (rows - first_ < tile_rows) {
        maps_ += kTensors;
        bytes_ = kBytesPerRow * (rows - first_);
      }
    }
  }

  NK_DEVICE int bytes() const { return bytes_; }
  NK_DEVICE bool is_shared() const { return sharers_.count > 1; }

  template <bool IsShared>
  NK_DEVICE void load(uint32_t to, int step, int surplus, const Tile& tile, Barrier landed) const {
    if (IsShared && (step & (sharers_.count - 1)) != sharers_.own_index) return;
    constexpr Delivery kDelivery = IsShared ? Delivery::kMulticast : Delivery::kPlain;
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      Layout::template load<kDelivery>(to, maps_[tensor], first_, step * Layout::kDepth - surplus,
                                       tile.inner_batch, tile.outer_batch, landed, sharers_.ranks,
                                       tensor);
    }
  }

 private:
  const TensorMap* maps_;
  int first_, bytes_;
  Sharers sharers_;
};

}  // namespace nk::gemm
