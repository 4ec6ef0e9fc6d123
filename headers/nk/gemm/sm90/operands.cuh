// The pipeline that TMA fills with tiles of A and B, and that every Hopper mainloop drains.
#pragma once

#include "nk/gemm/sm90/accumulators.cuh"
#include "nk/gemm/sm90/row_gather.cuh"
#include "nk/gemm/sm90/tma_source.cuh"
#include "nk/primitives/sm90/pipeline.cuh"

namespace nk::gemm {

template <class Traits>
struct HopperOperands {
  using Params = typename Traits::Params;
  using Accums = TileAccumulators<Traits>;
  static constexpr int kClusterM = Traits::tile_shape().cluster_rows;
  static constexpr int kClusterN = Traits::tile_shape().cluster_columns;
  static constexpr int kClusterSize = Traits::kRuntimeWidth ? kAsLaunched : kClusterM * kClusterN;
  static constexpr int kTensorsA = Traits::kTileM / Traits::tile_shape().tile_rows;
  static constexpr int kStretchB = Traits::kInterleaved ? 2 : 1;  // B's columns for a result's
  static constexpr int kTensorsB = Traits::kTileN / Traits::tile_shape().tile_columns / kStretchB;

  using TileA = OperandTile<typename Traits::ElementA, Traits::kMajorA, Traits::kTileM,
                            Traits::kTileK, kTensorsA>;
  using TileB = OperandTile<typename Traits::ElementB, Traits::kMajorB, Traits::kTileN,
                            Traits::kTileK, kTensorsB>;
  using SourceA = TmaSource<TileA, Traits::kTrimsA>;
  using SourceB = TmaSource<TileB, Traits::kTrimsB>;
  using Gather = RowGather<Traits, TileA>;
  using Stages = Pipeline<Traits::kMaxStages, TileA::kBytes + TileB::kBytes, kClusterSize>;
  static_assert(TileA::kBoxRows == Traits::kBoxRowsA && TileB::kBoxRows == Traits::kBoxRowsB);
  static constexpr int kDepth = kMmaDepth<typename Traits::ElementB>;

  // If no block has a second tile, the pipeline may also take the epilogue's buffers.
  static NK_DEVICE bool is_one_wave(const Params& p) {
    const uint32_t clusters = gridDim.x >> Traits::launched(p).blocks_log2();
    if constexpr (Traits::kRuntimeWidth) return p.units <= clusters;
    return false;
  }

  // A narrower tile takes less room, so the pipeline holds more of them.
  static NK_DEVICE Stages stages(const Params& p, uint32_t data, uint32_t barriers) {
    if constexpr (!Traits::kRuntimeWidth) return {data, barriers};
    const int count = is_one_wave(p) ? p.one_wave_stages : p.stages;
    return Stages(data, barriers, count, TileA::kBytes + p.tile_columns * kSlabRowBytes);
  }

  // The byte offset in A's tile of a consumer warp's strip, as an MMA takes it.
  static NK_DEVICE int strip_offset(int warp, int strip) {
    return TileA::offset(warp / kWarpsPerGroup * kMmaRows, 0) +
           TileA::offset(strip * Accums::kStripRows, 0);
  }

  static NK_DEVICE void prefetch_maps(const Params& p) {
    const TileShape shape = Traits::launched(p);
    if constexpr (!Traits::kGathers) SourceA::prefetch_first_maps(p.a, shape.tile_rows, p.rows);
    SourceB::prefetch_first_maps(p.b, shape.tile_columns, p.columns);
  }

  static NK_DEVICE void load(const Params& p, Stages& stages, Tile tile, Steps steps) {
    const TileShape shape = Traits::launched(p);
    // A group may start anywhere, so its last tile has no box of its own. None is taller than A.
    const int box_rows = Traits::kGroupsAlongM ? min(shape.tile_rows, p.rows) : shape.tile_rows;
    const SourceA a(p.a, tile.row, box_rows, p.rows, sharers_of_a(shape));
    const SourceB b(p.b, kStretchB * tile.column, kStretchB * shape.tile_columns,
                    kStretchB * p.columns, sharers_of_b(shape));
    if constexpr (!Traits::kRuntimeWidth) {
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
  // With groups along K, a map's inner batch axis moves the start of K, and steps count back from
  // the group's end. So the first step's surplus lies before the map's start, and TMA gives zeros.
  template <bool SharesA, bool SharesB>
  static NK_DEVICE void fill(Stages& stages, Tile tile, Steps steps, SourceA a, SourceB b) {
    const int surplus =
        Traits::kGroupsAlongK ? steps.count * Traits::kTileK - steps.group_depth : 0;
    if constexpr (Traits::kGroupsAlongK) tile.inner_batch = steps.group_start;
#pragma unroll 1
    for (int step = steps.first; step < steps.first + steps.count; ++step) {
      const auto stage = stages.producer_acquire((Traits::kGathers ? 0 : a.bytes()) + b.bytes());
      if constexpr (!Traits::kGathers)
        a.template load<SharesA>(stage.data, step, surplus, tile, stage.full);
      b.template load<SharesB>(stage.data + TileA::kBytes, step, surplus, tile, stage.full);
    }
  }
};

}  // namespace nk::gemm
