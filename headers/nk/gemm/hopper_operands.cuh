// The ring that TMA fills with tiles of A and B, and that every Hopper mainloop drains.
#pragma once

#include "nk/gemm/scheduler.cuh"
#include "nk/hopper/ring.cuh"
#include "nk/hopper/tile.cuh"

namespace nk::gemm {

template <class Traits>
struct HopperOperands {
  using Params = typename Traits::Params;
  static constexpr int kClusterM = Traits::kClusterM, kClusterN = Traits::kClusterN;

  // A cluster's blocks in one row share A, and those in one column share B.
  using TileA = OperandTile<typename Traits::ElementA, Traits::kMajorA, Traits::kTileM,
                            Traits::kTileK, kClusterN>;
  using TileB = OperandTile<typename Traits::ElementB, Traits::kMajorB, Traits::kTileN,
                            Traits::kTileK, kClusterM>;
  using Stages = Ring<Traits::kStages, TileA::kBytes + TileB::kBytes, kClusterM * kClusterN>;
  static_assert(TileA::kBoxRows == Traits::kBoxRowsA && TileB::kBoxRows == Traits::kBoxRowsB);
  static constexpr int kDepth = kMmaDepth<typename Traits::ElementB>;

  // Each consumer warpgroup has a run of the tile's rows, as one or two strips of 64.
  static constexpr int kConsumerRows = Traits::kTileM / Traits::kConsumers;
  static constexpr int kStrips = kConsumerRows / kMmaRows;
  using Sums = Accumulator<Traits::kTileN>[kStrips];

  // Of a consumer warp's first strip, within the tile.
  static NK_DEVICE int first_row(int warp) {
    return warp / kWarpsPerGroup * kConsumerRows + warp % kWarpsPerGroup * kWarpRows;
  }

  static NK_DEVICE void load(const Params& p, Stages& stages, TileOrigin tile) {
    const int row = Scheduler<Traits>::cluster_row();
    const int column = Scheduler<Traits>::cluster_column();
    // Ranks run down a column first, so a row's blocks are every kClusterM-th bit.
    constexpr int kFirstColumn = (1 << kClusterM) - 1;
    constexpr int kFirstRow = ((1 << kClusterM * kClusterN) - 1) / kFirstColumn;
#pragma unroll 1
    for (int step = 0; step < p.k_steps; ++step) {
      const auto slot = stages.acquire();
      const int k = step * Traits::kTileK;
      TileA::load(slot.data, p.a, tile.row, k, tile.inner_batch, tile.outer_batch, slot.full,
                  column, kFirstRow << row);
      TileB::load(slot.data + TileA::kBytes, p.b, tile.column, k, tile.inner_batch,
                  tile.outer_batch, slot.full, row, kFirstColumn << column * kClusterM);
    }
  }
};

}  // namespace nk::gemm
