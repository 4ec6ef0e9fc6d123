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
    const int box_a = shape.tile_rows >> shape.cluster_columns / 2;
    const int box_b = shape.tile_columns >> shape.cluster_rows / 2;
    prefetch_first_maps<kPartsA, Traits::kTrimsA>(p.a, box_a, p.rows);
    prefetch_first_maps<kPartsB, Traits::kTrimsB>(p.b, box_b, p.columns);
  }

  static NK_DEVICE void load(const Params& p, Stages& stages, Tile tile, Steps steps) {
    const PatchShape shape = Traits::launched(p);
    const Side a = {p.a, tile.row, shape.tile_rows, p.rows, sharers_of_a(shape), 0};
    const int width = shape.tile_columns;
    const Side b = {p.b, tile.column, width, p.columns, sharers_of_b(shape), TileA::kBytes};
    if constexpr (!Traits::kNarrows) {
      fill(stages, tile, steps, FixedSource<TileA, Traits::kTileM, kPartsA, Traits::kTrimsA>(a),
           FixedSource<TileB, Traits::kTileN, kPartsB, Traits::kTrimsB>(b));
    } else {
      // Small tiles' steps wait for this loop, so the usual cases each get one with no branch.
      const LaunchedSource from_a(a), from_b(b);
      const auto fill_if = [&](Share of_a, Share of_b) {
        if (from_a.share != of_a || from_b.share != of_b) return false;
        fill(stages, tile, steps, from_a.with(of_a), from_b.with(of_b));
        return true;
      };
      fill_if(Share::kAll, Share::kAll) || fill_if(Share::kSome, Share::kAll) ||
          fill_if(Share::kAll, Share::kSome) || fill_if(from_a.share, from_b.share);
    }
  }

 private:
  template <class SourceA, class SourceB>
  static NK_DEVICE void fill(Stages& stages, const Tile& tile, Steps steps, SourceA a, SourceB b) {
#pragma unroll 1
    for (int step = steps.first; step < steps.first + steps.count; ++step) {
      const auto slot = stages.acquire(a.bytes() + b.bytes());
      a.load(slot.data, step * Traits::kTileK, tile, slot.full);
      b.load(slot.data, step * Traits::kTileK, tile, slot.full);
    }
  }
};

}  // namespace nk::gemm
