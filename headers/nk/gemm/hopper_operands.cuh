// The ring that TMA fills with tiles of A and B, and that every Hopper mainloop drains.
#pragma once

#include "nk/gemm/hopper_sums.cuh"
#include "nk/gemm/patches.cuh"
#include "nk/hopper/ring.cuh"
#include "nk/hopper/tile.cuh"

namespace nk::gemm {

// Where a tile of one operand comes from. TMA takes three times as long to make up a row that an
// operand lacks as to load one. So a trimmed operand has a second set of maps, whose box is just
// the last tile's rows. What is left in the slot reaches only sums that are dropped.
template <int TileBytes, int Span, int Parts, bool Trims>
struct OperandSource {
  static constexpr int kBytesPerRow = TileBytes / (Span / Parts);

  const TensorMap* maps;
  int first, bytes;

  NK_DEVICE OperandSource(const TensorMap* all_maps, int first_row, int tile_rows, int rows)
      : maps(all_maps), first(first_row), bytes(kBytesPerRow * tile_rows) {
    if constexpr (Trims) {
      // A cluster may reach past the last tile.
      if (first >= rows) first = (rows - 1) / tile_rows * tile_rows;
      if (rows - first < tile_rows) {
        maps += Parts;
        bytes = kBytesPerRow * (rows - first);
      }
    }
  }

  static NK_DEVICE void prefetch_maps(const TensorMap* all_maps, int tile_rows, int rows) {
    const TensorMap* const of_first_tile = all_maps + (Trims && rows < tile_rows ? Parts : 0);
#pragma unroll
    for (int part = 0; part < Parts; ++part) prefetch(of_first_tile[part]);
  }
};

template <class Traits>
struct HopperOperands {
  using Params = typename Traits::Params;
  using Sums = TileSums<Traits>;
  static constexpr int kClusterM = Traits::patch().cluster_rows;
  static constexpr int kClusterN = Traits::patch().cluster_columns;
  static constexpr int kPartsA = Traits::kTileM / Traits::patch().tile_rows;
  static constexpr int kPartsB = Traits::kTileN / Traits::patch().tile_columns;

  // A cluster's blocks in one row share A, and those in one column share B.
  using TileA = OperandTile<typename Traits::ElementA, Traits::kMajorA, Traits::kTileM,
                            Traits::kTileK, kClusterN, kPartsA>;
  using TileB = OperandTile<typename Traits::ElementB, Traits::kMajorB, Traits::kTileN,
                            Traits::kTileK, kClusterM, kPartsB>;
  using Stages = Ring<Traits::kMostStages, TileA::kBytes + TileB::kBytes, kClusterM * kClusterN>;
  static_assert(TileA::kBoxRows == Traits::kBoxRowsA && TileB::kBoxRows == Traits::kBoxRowsB);
  static constexpr int kDepth = kMmaDepth<typename Traits::ElementB>;

  // A narrowed tile takes less room, so the ring holds more of them.
  static NK_DEVICE Stages stages(const Params& p, uint32_t data, uint32_t barriers) {
    if constexpr (!Traits::kNarrows) return {data, barriers};
    return Stages(data, barriers, p.stages, TileA::kBytes + p.tile_columns * kSlabRowBytes);
  }

  // The byte offset in A's tile of a consumer warp's strip, as an MMA takes it.
  static NK_DEVICE int strip_offset(int warp, int strip) {
    return TileA::offset(warp / kWarpsPerGroup * kMmaRows, 0) +
           TileA::offset(strip * Sums::kStripRows, 0);
  }

  static NK_DEVICE void prefetch_maps(const Params& p) {
    SourceA::prefetch_maps(p.a, Traits::patch().tile_rows, p.rows);
    SourceB::prefetch_maps(p.b, Traits::tile_columns(p), p.columns);
  }

  static NK_DEVICE void load(const Params& p, Stages& stages, Tile tile, Steps steps) {
    // Ranks run down a column first, so a row's blocks are every kClusterM-th bit.
    constexpr int kFirstColumn = (1 << kClusterM) - 1;
    constexpr int kFirstRow = ((1 << kClusterM * kClusterN) - 1) / kFirstColumn;
    const SourceA a(p.a, tile.row, Traits::patch().tile_rows, p.rows);
    const SourceB b(p.b, tile.column, Traits::tile_columns(p), p.columns);
#pragma unroll 1
    for (int step = steps.first; step < steps.first + steps.count; ++step) {
      const auto slot = stages.acquire(a.bytes + b.bytes);
      const int k = step * Traits::kTileK;
#pragma unroll
      for (int part = 0; part < kPartsA; ++part) {
        TileA::load(slot.data, a.maps[part], a.first, k, tile.inner_batch, tile.outer_batch,
                    slot.full, cluster_column(), kFirstRow << cluster_row(), part);
      }
#pragma unroll
      for (int part = 0; part < kPartsB; ++part) {
        TileB::load(slot.data + TileA::kBytes, b.maps[part], b.first, k, tile.inner_batch,
                    tile.outer_batch, slot.full, cluster_row(),
                    kFirstColumn << cluster_column() * kClusterM, part);
      }
    }
  }

 private:
  using SourceA = OperandSource<TileA::kBytes, Traits::kTileM, kPartsA, Traits::kTrimsA>;
  using SourceB = OperandSource<TileB::kBytes, Traits::kTileN, kPartsB, Traits::kTrimsB>;

  static NK_DEVICE int cluster_row() { return blockIdx.x % kClusterM; }
  static NK_DEVICE int cluster_column() { return blockIdx.x % (kClusterM * kClusterN) / kClusterM; }
};

}  // namespace nk::gemm
