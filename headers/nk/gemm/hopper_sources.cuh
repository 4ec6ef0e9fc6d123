// Where a tile of one operand comes from.
//
// TMA takes three times as long to make up a row that an operand lacks as to load one. So a trimmed
// operand has a second set of maps, whose box is just the last rows. What is left in the slot
// reaches only sums that are dropped.
#pragma once

#include "nk/gemm/patches.cuh"
#include "nk/hopper/tile.cuh"

namespace nk::gemm {

// The blocks of a cluster that need the same tile. Each loads a share, and multicasts it.
struct Sharers {
  int count, own_index;
  uint16_t ranks;
};

// Those in one row share A.
NK_DEVICE Sharers sharers_of_a(PatchShape shape) {
  const uint32_t rank = shape.own_rank(), all = (1 << shape.blocks()) - 1;
  const uint32_t first_row = shape.cluster_rows == 1 ? all : shape.cluster_rows == 2 ? all & 5 : 1;
  return {shape.cluster_columns, shape.column_of(rank), uint16_t(first_row << shape.row_of(rank))};
}

// Those in one column share B.
NK_DEVICE Sharers sharers_of_b(PatchShape shape) {
  const int rank = shape.own_rank(), first_column = (1 << shape.cluster_rows) - 1;
  const int row = shape.row_of(rank);
  return {shape.cluster_rows, row, uint16_t(first_column << (rank - row))};
}

// A cluster may reach past the last tile.
NK_DEVICE int within(int first_row, int tile_rows, int rows) {
  return first_row < rows ? first_row : (rows - 1) / tile_rows * tile_rows;
}

// For a tile whose size and sharers are built in. If it is shared, it is not trimmed.
template <class Layout, int Span, int Parts, bool Trims>
class FixedSource {
  static constexpr int kBytesPerRow = Layout::kBytes / (Span / Parts);

 public:
  NK_DEVICE FixedSource(const TensorMap* maps, int first_row, int tile_rows, int rows,
                        Sharers sharers)
      : maps_(maps), first_(first_row), bytes_(Layout::kBytes), sharers_(sharers) {
    if constexpr (Trims) {
      first_ = within(first_row, tile_rows, rows);
      if (rows - first_ < tile_rows) {
        maps_ += Parts;
        bytes_ = kBytesPerRow * (rows - first_);
      }
    }
  }

  static NK_DEVICE void prefetch_maps(const TensorMap* maps, int box_rows, int rows) {
    const TensorMap* const of_first_tile = maps + (Trims && rows < box_rows ? Parts : 0);
#pragma unroll
    for (int part = 0; part < Parts; ++part) prefetch(of_first_tile[part]);
  }

  NK_DEVICE int bytes() const { return bytes_; }

  NK_DEVICE void load(uint32_t to, int k, const Tile& tile, Barrier landed) const {
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      Layout::load(to, maps_[part], first_, k, tile.inner_batch, tile.outer_batch, landed,
                   sharers_.own_index, sharers_.ranks, part);
    }
  }

 private:
  const TensorMap* maps_;
  int first_, bytes_;
  Sharers sharers_;
};

// For a K-major tile of one slab, whose size and sharers are given at launch. Each share is
// trimmed.
class LaunchedSource {
 public:
  NK_DEVICE LaunchedSource(const TensorMap* maps, int first_row, int tile_rows, int rows,
                           Sharers sharers) {
    const int first = within(first_row, tile_rows, rows), share = tile_rows >> sharers.count / 2;
    offset_ = sharers.own_index * share * kSlabRowBytes;
    first_ = first + sharers.own_index * share;
    map_ = maps + (rows - first_ < share);
    bytes_ = min(rows - first, tile_rows) * kSlabRowBytes;
    is_empty_ = first_ >= rows;
    ranks_ = sharers.count > 1 ? sharers.ranks : 0;
  }

  static NK_DEVICE void prefetch_maps(const TensorMap* maps, int box_rows, int rows) {
    prefetch(maps[rows < box_rows]);
  }

  NK_DEVICE int bytes() const { return bytes_; }

  NK_DEVICE void load(uint32_t to, int k, const Tile& tile, Barrier landed) const {
    const BoxOrigin at = {k, first_, tile.inner_batch, tile.outer_batch};
    if (!ranks_) {
      tma_load(to, *map_, at, landed);
    } else if (!is_empty_) {
      tma_multicast(to + offset_, *map_, at, landed, ranks_);
    }
  }

 private:
  const TensorMap* map_;
  int first_, offset_, bytes_;
  bool is_empty_;
  uint16_t ranks_;
};

}  // namespace nk::gemm
