// The K loop of a Hopper GEMM: TMA fills a ring with tiles of A and B, and wgmma drains it.
#pragma once

#include "nk/gemm/scheduler.cuh"
#include "nk/hopper/ring.cuh"
#include "nk/hopper/tile.cuh"

namespace nk::gemm {

template <class Traits>
struct HopperMainloop {
  using Params = typename Traits::Params;
  using Element = typename Traits::Element;
  static constexpr int kClusterM = Traits::kClusterM, kClusterN = Traits::kClusterN;

  // A cluster's blocks in one row share A, and those in one column share B.
  using TileA = OperandTile<Element, Traits::kMajorA, Traits::kTileM, Traits::kTileK, kClusterN>;
  using TileB = OperandTile<Element, Traits::kMajorB, Traits::kTileN, Traits::kTileK, kClusterM>;
  using Stages = Ring<Traits::kStages, TileA::kBytes + TileB::kBytes, kClusterM * kClusterN>;
  static_assert(TileA::kBoxRows == Traits::kBoxRowsA && TileB::kBoxRows == Traits::kBoxRowsB);

  // Each consumer warpgroup has a run of the tile's rows, as one or two strips of 64.
  static constexpr int kConsumerRows = Traits::kTileM / Traits::kConsumers;
  static constexpr int kStrips = kConsumerRows / kMmaRows;
  using Sums = Accumulator<Traits::kTileN>[kStrips];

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

  // One batch of MMAs stays in flight, so a slot is released a step after it was taken.
  // `meanwhile(step)` runs under each step's MMAs.
  template <class Meanwhile>
  static NK_DEVICE void multiply(const Params& p, Stages& stages, int consumer, Sums& sums,
                                 Meanwhile meanwhile) {
    typename Stages::Slot previous;
    int step = 0;
#pragma unroll 1
    do {
      const auto slot = stages.take();
      const uint32_t a = slot.data + TileA::offset(consumer * kConsumerRows, 0);
      const uint32_t b = slot.data + TileA::kBytes;
      mma_begin();
#pragma unroll
      for (int k = 0; k < Traits::kTileK; k += kMmaDepth) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma<typename Traits::Atom>(sums[strip], TileA::descriptor(a, strip * kMmaRows, k),
                                     TileB::descriptor(b, 0, k), step > 0 || k > 0);
        }
      }
      mma_commit();
      mma_wait<1>();
      if (step > 0) Stages::release(previous);
      previous = slot;
      meanwhile(step);
    } while (++step < p.k_steps);
    mma_wait<0>();
    Stages::release(previous);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) sums[strip].pin();
  }
};

}  // namespace nk::gemm
