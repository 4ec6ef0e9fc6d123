// The second kernel of a split-K GEMM: adds up each tile's splits in order, then the epilogue.
#pragma once

#include "nk/gemm/common/vector_epilogue.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

// A partial result is a row-major matrix of accumulators. With paired operands it holds both
// products, `pair_offset` apart. A thread takes `Vectors` vectors of 16 bytes, each within a row.
// After swap-AB it is the result's columns that are contiguous, and the vectors make a square.
// If the epilogue has reductions, a warp takes a block of 16 rows, four lanes wide.
template <class Functor, int Vectors, bool IsSwapAB = false>
class SplitKReduce {
  using Params = typename Functor::Params;
  using Accum = typename Functor::Accum;
  // Only each split fits int32.
  using Total = Conditional<kIsReal<Accum>, Accum, int64_t>;
  using Vectorized = VectorEpilogue<Functor>;
  static constexpr int kWidth = Vectorized::kWidth, kProducts = Vectorized::kProducts;
  using Finished = typename Vectorized::Finished;
  static constexpr bool kReduces = Functor::Reductions::kSize > 0;
  static constexpr int kBlockLanes = 4, kPassRows = kWarpSize / kBlockLanes;
  // Loads go out in batches, since each takes as long as a hundred additions.
  static constexpr int kLoads = Vectors * kProducts, kBatch = 16 / kLoads;

  template <class Element>
  using Vector = typename Vectorized::template Vector<Element>;

  struct Place {
    int row, column, in_partial;
    bool is_live;
  };

 public:
  static NK_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    const TileShape shape = {p.tile_shape[0], p.tile_shape[1], p.tile_shape[2], p.tile_shape[3]};
    const uint32_t partial_index = blockIdx.x;
    const Tile tile = find_tile(p, shape, p.whole_tiles + partial_index / shape.blocks(),
                                partial_index % shape.blocks());
    Place places[Vectors];
#pragma unroll
    for (int i = 0; i < Vectors; ++i) {
      const auto [down, across] = IsSwapAB   ? swap_ab_vector(shape, i)
                                  : kReduces ? block_vector(shape, i)
                                             : plain_vector(shape, i);
      const int row = tile.row + down, column = tile.column + across;
      places[i] = {row, column, down * p.partial_columns + across,
                   down < shape.tile_rows && across < shape.tile_columns && row < p.rows &&
                       column < p.columns};
    }
    wait_for_previous_kernel();

    Vector<Total> totals[kLoads] = {};
    add_up(p, p.partials + partial_index * p.partial_size, places, totals);
    Finished results[Vectors] = {};
#pragma unroll
    for (int i = 0; i < Vectors; ++i) {
      if (!places[i].is_live) continue;
      results[i] = Vectorized::finish(p, tile, places[i].row, places[i].column, p.has_c,
                                      p.is_transposed, totals + i * kProducts);
    }
    if constexpr (IsSwapAB) {
      store_transposed(p, tile, places[0], results);
    } else {
#pragma unroll
      for (int i = 0; i < Vectors; ++i) {
        const Place& place = places[i];
        if (place.is_live) Vectorized::store(p, tile, place.row, place.column, results[i]);
      }
    }
    if (kReduces && places[0].row < tile.row + shape.tile_rows) {
      VectorReducer<Functor, Vectors * kPassRows, kBlockLanes, kWidth> reducer;
#pragma unroll
      for (int i = 0; i < Vectors; ++i) {
        reducer.add(p, tile, places[i].row, places[i].column, results[i].terms);
      }
      reducer.finish(p, tile, places[0].row - lane_index() / kBlockLanes, places[0].column);
    }
  }

 private:
  struct Start {
    int down, across;
  };

  static NK_DEVICE Start plain_vector(TileShape shape, int vector) {
    const uint32_t first = ((blockIdx.y * Vectors + vector) * blockDim.x + threadIdx.x) * kWidth;
    return {int(first / shape.tile_columns), int(first % shape.tile_columns)};
  }

  static NK_DEVICE Start block_vector(TileShape shape, int vector) {
    const uint32_t warp = (blockIdx.y * blockDim.x + threadIdx.x) / kWarpSize;
    const uint32_t warps_across = shape.tile_columns / (kBlockLanes * kWidth);
    return {int((warp / warps_across * Vectors + vector) * kPassRows + lane_index() / kBlockLanes),
            int((warp % warps_across * kBlockLanes + lane_index() % kBlockLanes) * kWidth)};
  }

  // A warp takes 32 x 16 accumulators, so that it both reads and writes 64 bytes at a stretch.
  static NK_DEVICE Start swap_ab_vector(TileShape shape, int vector) {
    const uint32_t warp = (blockIdx.y * blockDim.x + threadIdx.x) / kWarpSize;
    const uint32_t warps_down = shape.tile_rows / 32, lane = threadIdx.x % kWarpSize;
    return {int(warp % warps_down * 32 + lane % 8 * Vectors + vector),
            int(warp / warps_down * 16 + lane / 8 * kWidth)};
  }

  // After swap-AB, a result's columns start and end on 16 bytes.
  static NK_DEVICE void store_transposed(const Params& p, const Tile& tile, Place corner,
                                         const Finished (&results)[Vectors]) {
    using Result = ElementOf<typename Functor::Matrices, Index<0>>;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      AlignedArray<Result, Vectors> column;
#pragma unroll
      for (int vector = 0; vector < Vectors; ++vector)
        column.values[vector] = results[vector].matrices.first.values[i];
      if (corner.is_live && corner.column + i < p.columns) {
        Result* const to =
            Vectorized::Op::locate(p, Index<0>{}, tile, corner.row, corner.column + i);
        *reinterpret_cast<decltype(column)*>(to) = column;
      }
    }
  }

  static NK_DEVICE void add_up(const Params& p, const Accum* partial,
                               const Place (&places)[Vectors], Vector<Total> (&totals)[kLoads]) {
#pragma unroll 1
    for (int first = 0; first < p.splits; first += kBatch) {
      Vector<Accum> loaded[kBatch][kLoads];
#pragma unroll
      for (int split = 0; split < kBatch; ++split, partial += gridDim.x * p.partial_size) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const Place& place = places[i / kProducts];
          const Accum* from = partial + place.in_partial + i % kProducts * p.pair_offset;
          const bool exists = place.is_live && first + split < p.splits;
          loaded[split][i] =
              exists ? *reinterpret_cast<const Vector<Accum>*>(from) : Vector<Accum>{};
        }
      }
#pragma unroll
      for (const auto& vectors : loaded) {
#pragma unroll
        for (int i = 0; i < kLoads * kWidth; ++i) {
          totals[i / kWidth].values[i % kWidth] += vectors[i / kWidth].values[i % kWidth];
        }
      }
    }
  }
};

}  // namespace nk::gemm
