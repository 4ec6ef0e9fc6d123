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
                            Traits::kTileK, kClusterN, kPartsA>;
  using TileB = OperandTile<typename Traits::ElementB, Traits::kMajorB, Traits::kTileN,
                            Traits::kTileK, kClusterM, kPartsB>;
  using Stages = Ring<Traits::kMostStages, TileA::kBytes + TileB::kBytes, kClusterSize>;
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
    const PatchShape shape = Traits::launched(p);
    SourceA::prefetch_maps(p.a, shape.tile_rows >> shape.cluster_columns / 2, p.rows);
    SourceB::prefetch_maps(p.b, shape.tile_columns >> shape.cluster_rows / 2, p.columns);
  }

  static NK_DEVICE void load(const Params& p, Stages& stages, Tile tile, Steps steps) {
    const PatchShape shape = Traits::launched(p);
    const SourceA a(p.a, tile.row, shape.tile_rows, p.rows, sharers_of_a(shape));
    const SourceB b(p.b, tile.column, shape.tile_columns, p.columns, sharers_of_b(shape));
#pragma unroll 1
    for (int step = steps.first; step < steps.first + steps.count; ++step) {
      const auto slot = stages.acquire(a.bytes() + b.bytes());
      a.load(slot.data, step * Traits::kTileK, tile, slot.full);
      b.load(slot.data + TileA::kBytes, step * Traits::kTileK, tile, slot.full);
    }
  }

 private:
  template <class Layout, int Span, int Parts, bool Trims>
  using Source = Either<Traits::kNarrows, LaunchedSource, FixedSource<Layout, Span, Parts, Trims>>;
  using SourceA = Source<TileA, Traits::kTileM, kPartsA, Traits::kTrimsA>;
  using SourceB = Source<TileB, Traits::kTileN, kPartsB, Traits::kTrimsB>;
};

}  // namespace nk::gemm
