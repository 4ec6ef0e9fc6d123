// The ring that TMA fills with tiles of A and B, and that every Hopper mainloop drains.
#pragma once

#include "nk/gemm/hopper_sources.cuh"
#include "nk/gemm/hopper_sums.cuh"
#include "nk/hopper/ring.cuh"

namespace nk::gemm {

template <class Traits>
struct HopperOperands {
  using Params = typename Traits::Params;
  using Sums = TileSums<Traits>;
  static constexpr int kClusterM = Traits::patch().cluster_rows;
  static constexpr int kClusterN = Traits::patch().cluster_columns;
  static constexpr int kClusterSize = Traits::kNarrows ? kAsLaunched : kClusterM * kClusterN;
  static constexpr int kPartsA = Traits::kTileM / Traits::patch().tile_rows;
  static constexpr int kPartsB = Traits::kTileN / Traits::patch().tile_columns;

  using TileA = OperandTile<typename Traits::ElementA, Traits::kMajorA, Traits::kTileM,
                            Traits::kTileK, kPartsA>;
  using TileB = OperandTile<typename Traits::ElementB, Traits::kMajorB, Traits::kTileN,
                            Traits::kTileK, kPartsB>;
  using SourceA = Source<TileA, Traits::kTrimsA>;
  using SourceB = Source<TileB, Traits::kTrimsB>;
  using Stages = Ring<Traits::kMostStages, TileA::kBytes + TileB::kBytes, kClusterSize>;
  static_assert(TileA::kBoxRows == Traits::kBoxRowsA && TileB::kBoxRows == Traits::kBoxRowsB);
  static constexpr int kDepth = kMmaDepth<typename Traits::ElementB>;

  // If no block has a second tile, the ring may also take the epilogue's buffers.
  static NK_DEVICE bool is_one_wave(const Params& p) {
    const uint32_t clusters = gridDim.x >> Traits::launched(p).blocks_log2();
    if constexpr (Traits::kNarrows) return p.units <= clusters;
    return false;
  }

  // A narrowed tile takes less room, so the ring holds more of them.
  static NK_DEVICE Stages stages(const Params& p, uint32_t data, uint32_t barriers) {
    if constexpr (!Traits::kNarrows) return {data, barriers};
    const int count = is_one_wave(p) ? p.one_wave_stages : p.stages;
    return Stages(data, barriers, count, TileA::kBytes + p.tile_columns * kSlabRowBytes);
  }

  // The byte offset in A's tile of a consumer warp's strip, as an MMA takes it.
  static NK_DEVICE int strip_offset(int warp, int strip) {
    return TileA::offset(warp / kWarpsPerGroup * kMmaRows, 0) +
           TileA::offset(strip * Sums::kStripRows, 0);
  }

  static NK_DEVICE void prefetch_maps(const Params& p) {
    const PatchShape shape = Traits::launched(p);
    SourceA::prefetch_first_maps(p.a, shape.tile_rows, p.rows);
    SourceB::prefetch_first_maps(p.b, shape.tile_columns, p.columns);
  }

  static NK_DEVICE void load(const Params& p, Stages& stages, Tile tile, Steps steps) {
    const PatchShape shape = Traits::launched(p);
    const SourceA a(p.a, tile.row, shape.tile_rows, p.rows, sharers_of_a(shape));
    const SourceB b(p.b, tile.column, shape.tile_columns, p.columns, sharers_of_b(shape));
    if constexpr (!Traits::kNarrows) {
      fill<(kClusterN > 1), (kClusterM > 1)>(stages, tile, steps, a, b);
    } else {
      // Small tiles' steps wait for this loop, so each case has its own.
      if (!a.is_shared() && !b.is_shared()) return fill<false, false>(stages, tile, steps, a, b);
      if (!a.is_shared()) return fill<false, true>(stages, tile, steps, a, b);
      if (!b.is_shared()) return fill<true, false>(stages, tile, steps, a, b);
      fill<true, true>(stages, tile, steps, a, b);
    }
  }

 private:
  template <bool SharesA, bool SharesB>
  static NK_DEVICE void fill(Stages& stages, const Tile& tile, Steps steps, SourceA a, SourceB b) {
#pragma unroll 1
    for (int step = steps.first; step < steps.first + steps.count; ++step) {
      const auto slot = stages.acquire(a.bytes() + b.bytes());
      a.template load<SharesA>(slot.data, step, tile, slot.full);
      b.template load<SharesB>(slot.data + TileA::kBytes, step, tile, slot.full);
    }
  }
};

}  // namespace nk::gemm
