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

// An operand, and the tile of it that a block needs.
struct Side {
  const TensorMap* maps;
  int first_row, tile_rows, rows;
  Sharers sharers;
  int start;  // in a slot

  // A cluster may reach past the last tile.
  NK_DEVICE int first_within() const {
    return first_row < rows ? first_row : (rows - 1) / tile_rows * tile_rows;
  }
};

template <int Parts, bool Trims>
NK_DEVICE void prefetch_first_maps(const TensorMap* maps, int box_rows, int rows) {
  const TensorMap* const of_first_tile = maps + (Trims && rows < box_rows ? Parts : 0);
#pragma unroll
  for (int part = 0; part < Parts; ++part) prefetch(of_first_tile[part]);
}

// For a tile whose size and sharers are built in. If it is shared, it is not trimmed.
template <class Layout, int Span, int Parts, bool Trims>
class FixedSource {
  static constexpr int kBytesPerRow = Layout::kBytes / (Span / Parts);

 public:
  NK_DEVICE explicit FixedSource(const Side& side)
      : maps_(side.maps),
        first_(side.first_row),
        start_(side.start),
        bytes_(Layout::kBytes),
        sharers_(side.sharers) {
    if constexpr (Trims) {
      first_ = side.first_within();
      if (side.rows - first_ < side.tile_rows) {
        maps_ += Parts;
        bytes_ = kBytesPerRow * (side.rows - first_);
      }
    }
  }

  NK_DEVICE int bytes() const { return bytes_; }

  NK_DEVICE void load(uint32_t slot, int k, const Tile& tile, Barrier landed) const {
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      Layout::load(slot + start_, maps_[part], first_, k, tile.inner_batch, tile.outer_batch,
                   landed, sharers_.own_index, sharers_.ranks, part);
    }
  }

 private:
  const TensorMap* maps_;
  int first_, start_, bytes_;
  Sharers sharers_;
};

enum class Share { kAll, kSome, kNone };

// For a K-major tile of one slab, whose size and sharers are given at launch. Each share is
// trimmed, so the last may be empty.
class LaunchedSource {
 public:
  Share share;

  NK_DEVICE explicit LaunchedSource(const Side& side) : ranks_(side.sharers.ranks) {
    const int first = side.first_within(), box_rows = side.tile_rows >> side.sharers.count / 2;
    start_ = side.start + side.sharers.own_index * box_rows * kSlabRowBytes;
    first_ = first + side.sharers.own_index * box_rows;
    map_ = side.maps + (side.rows - first_ < box_rows);
    bytes_ = min(side.rows - first, side.tile_rows) * kSlabRowBytes;
    share = side.sharers.count == 1 ? Share::kAll
            : first_ < side.rows    ? Share::kSome
                                    : Share::kNone;
  }

  NK_DEVICE LaunchedSource with(Share known) const {
    LaunchedSource copy = *this;
    copy.share = known;
    return copy;
  }

  NK_DEVICE int bytes() const { return bytes_; }

  NK_DEVICE void load(uint32_t slot, int k, const Tile& tile, Barrier landed) const {
    const BoxOrigin at = {k, first_, tile.inner_batch, tile.outer_batch};
    if (share == Share::kAll) tma_load(slot + start_, *map_, at, landed);
    if (share == Share::kSome) tma_multicast(slot + start_, *map_, at, landed, ranks_);
  }

 private:
  const TensorMap* map_;
  int first_, start_, bytes_;
  uint16_t ranks_;
};

}  // namespace nk::gemm
