// The second kernel of a split-K GEMM: adds up each tile's parts in order, and finishes them.
#pragma once

#include "nk/gemm/runs.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

// A part is a row-major matrix of sums. With paired operands it holds both products, `pair_offset`
// apart. A thread takes `Runs` runs of 16 bytes, each within a row. After a turned product it is
// the result's columns that are contiguous, and the runs make a square.
template <class Functor, int Runs, bool IsTurned = false>
class Reduction {
  using Params = typename Functor::Params;
  using Sum = typename Functor::Sum;
  using Total = Conditional<kIsReal<Sum>, Sum, int64_t>;  // only each part fits int32
  using Result = typename Functor::Result;
  using Finisher = RunFinisher<Functor>;
  static constexpr int kWidth = Finisher::kWidth, kProducts = Finisher::kProducts;
  // Loads go out in batches, since each takes as long as a hundred additions.
  static constexpr int kLoads = Runs * kProducts, kBatch = 16 / kLoads;

  template <class Element>
  using Run = typename Finisher::template Run<Element>;

  struct Place {
    int row, column, in_part;
    bool is_live;
  };

 public:
  static NK_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    const PatchShape shape = {p.patch[0], p.patch[1], p.patch[2], p.patch[3]};
    const uint32_t slot = blockIdx.x;
    const Tile tile =
        find_tile(p, shape, p.whole_patches + slot / shape.blocks(), slot % shape.blocks());
    Place places[Runs];
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      const auto [down, across] = IsTurned ? turned_run(shape, i) : plain_run(shape, i);
      const int row = tile.row + down, column = tile.column + across;
      places[i] = {row, column, down * p.part_columns + across,
                   down < shape.tile_rows && across < shape.tile_columns && row < p.rows &&
                       column < p.columns};
    }
    wait_for_previous_kernel();

    Run<Total> totals[kLoads] = {};
    add_up(p, p.parts + slot * p.part_size, places, totals);
    Run<Result> results[Runs] = {};
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      if (!places[i].is_live) continue;
      results[i] = Finisher::finish(p, tile, places[i].row, places[i].column, p.has_c,
                                    p.is_transposed, totals + i * kProducts);
    }
    if constexpr (IsTurned) {
      store_turned(p, tile, places[0], results);
    } else {
#pragma unroll
      for (int i = 0; i < Runs; ++i) {
        const Place& place = places[i];
        if (place.is_live) Finisher::store(p, tile, place.row, place.column, results[i]);
      }
    }
  }

 private:
  struct Start {
    int down, across;
  };

  static NK_DEVICE Start plain_run(PatchShape shape, int run) {
    const uint32_t first = ((blockIdx.y * Runs + run) * blockDim.x + threadIdx.x) * kWidth;
    return {int(first / shape.tile_columns), int(first % shape.tile_columns)};
  }

  // A warp takes 32 x 16 sums, so that it both reads and writes 64 bytes at a stretch.
  static NK_DEVICE Start turned_run(PatchShape shape, int run) {
    const uint32_t warp = (blockIdx.y * blockDim.x + threadIdx.x) / kWarpSize;
    const uint32_t warps_down = shape.tile_rows / 32, lane = threadIdx.x % kWarpSize;
    return {int(warp % warps_down * 32 + lane % 8 * Runs + run),
            int(warp / warps_down * 16 + lane / 8 * kWidth)};
  }

  // A turned result's columns start and end on 16 bytes.
  static NK_DEVICE void store_turned(const Params& p, const Tile& tile, Place corner,
                                     const Run<Result> (&results)[Runs]) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      AlignedRun<Result, Runs> column;
#pragma unroll
      for (int run = 0; run < Runs; ++run) column.values[run] = results[run].values[i];
      if (corner.is_live && corner.column + i < p.columns) {
        Result* const to =
            Finisher::Out::locate(p.d, p.d_strides, tile, corner.row, corner.column + i);
        *reinterpret_cast<decltype(column)*>(to) = column;
      }
    }
  }

  static NK_DEVICE void add_up(const Params& p, const Sum* part, const Place (&places)[Runs],
                               Run<Total> (&totals)[kLoads]) {
#pragma unroll 1
    for (int first = 0; first < p.splits; first += kBatch) {
      Run<Sum> loaded[kBatch][kLoads];
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn, part += gridDim.x * p.part_size) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const Place& place = places[i / kProducts];
          const Sum* from = part + place.in_part + i % kProducts * p.pair_offset;
          const bool exists = place.is_live && first + turn < p.splits;
          loaded[turn][i] = exists ? *reinterpret_cast<const Run<Sum>*>(from) : Run<Sum>{};
        }
      }
#pragma unroll
      for (const auto& runs : loaded) {
#pragma unroll
        for (int i = 0; i < kLoads * kWidth; ++i) {
          totals[i / kWidth].values[i % kWidth] += runs[i / kWidth].values[i % kWidth];
        }
      }
    }
  }
};

}  // namespace nk::gemm
