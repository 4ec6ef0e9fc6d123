// The order of a GEMM's tiles. A cluster tile is the tiles that one cluster computes at a time.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk::gemm {

// Rows and columns are the kernel's, so they have changed places if it computes the transpose.
struct Tile {
  int row, column, inner_batch, outer_batch;
  int end_row;      // of the matrix, or of the tile's group
  bool is_padding;  // past the last group, where the result is zero
};

struct Steps {
  int first, count;
  int group_start, group_depth;  // if the groups lie along K
};

template <class Params>
NK_DEVICE int matrix_of(const Params& p, const Tile& tile) {
  return tile.outer_batch * p.inner_batches + tile.inner_batch;
}

struct TileCoord {
  uint32_t row, column;
};

// Cluster tiles are numbered down a swizzle group of `swizzle` rows, then across, so that those in
// flight cover a near square and share their operands in L2. Every other group runs backwards, to
// start on what L2 still holds.
NK_DEVICE TileCoord rasterize(uint32_t index, uint32_t rows, uint32_t columns, uint32_t swizzle) {
  const uint32_t group = index / (swizzle * columns), in_group = index % (swizzle * columns);
  const uint32_t height = min(swizzle, rows - group * swizzle), across = in_group / height;
  return {group * swizzle + in_group % height, group % 2 ? columns - 1 - across : across};
}

// The shape of a tile in the result, and of a cluster in tiles. A cluster's sides are 1, 2 or 4, so
// that no division is needed where its shape is given at launch.
struct TileShape {
  int tile_rows, tile_columns, cluster_rows, cluster_columns;

  NK_DEVICE constexpr int blocks() const { return cluster_rows * cluster_columns; }
  NK_DEVICE int blocks_log2() const { return cluster_rows / 2 + cluster_columns / 2; }
  NK_DEVICE uint32_t own_rank() const { return blockIdx.x & (blocks() - 1); }

  // A cluster's ranks run down a column first.
  NK_DEVICE int row_of(uint32_t rank) const { return rank & (cluster_rows - 1); }
  NK_DEVICE int column_of(uint32_t rank) const { return rank >> cluster_rows / 2; }

  NK_DEVICE int first_row(TileCoord place, uint32_t rank) const {
    return (place.row * cluster_rows + row_of(rank)) * tile_rows;
  }
  NK_DEVICE int first_column(TileCoord place, uint32_t rank) const {
    return (place.column * cluster_columns + column_of(rank)) * tile_columns;
  }
};

// In a batch of equal matrices.
template <class Params>
NK_DEVICE Tile find_tile(const Params& p, TileShape shape, uint32_t index, uint32_t rank) {
  const uint32_t count = p.cluster_tiles_m * p.cluster_tiles_n, matrix = index / count;
  const auto place = rasterize(index % count, p.cluster_tiles_m, p.cluster_tiles_n, p.swizzle_rows);
  return {shape.first_row(place, rank), shape.first_column(place, rank),
          static_cast<int>(matrix % p.inner_batches), static_cast<int>(matrix / p.inner_batches),
          p.rows};
}

}  // namespace nk::gemm
