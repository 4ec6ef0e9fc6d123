// Passes a warp's sums through shared memory, eight rows at a time, so that lanes hold whole runs
// and the functor is compiled only a few times.
#pragma once

#include "nk/gemm/portable_sums.cuh"
#include "nk/gemm/runs.cuh"
#include "nk/primitives/shared.cuh"

namespace nk::gemm {

template <class Traits>
class PortableEpilogue {
  using Params = typename Traits::Params;
  using Sums = WarpSums<Traits>;
  using Sum = typename Traits::Functor::Sum;
  using Result = typename Traits::Functor::Result;
  using Finisher = RunFinisher<typename Traits::Functor>;
  template <class Element>
  using Run = typename Finisher::template Run<Element>;
  static constexpr int kBandRows = 8, kProducts = Sums::kProducts;
  static constexpr int kRowBytes = (Sums::kColumns + 8) * sizeof(Sum);  // so that banks do not meet
  static constexpr int kLanesPerRow = Sums::kResultColumns / Finisher::kWidth;
  static constexpr int kPassRows = kWarpSize / kLanesPerRow, kPasses = kBandRows / kPassRows;

  using Pair = AlignedRun<Sum, 2>;

 public:
  static constexpr int kWarpBytes = kBandRows * kRowBytes;

  // `part` is null, or else the row-major matrix that takes the sums as they are.
  static NK_DEVICE void store(const Params& p, const Sums& sums, const Tile& tile, Sum* part,
                              uint32_t buffer, int warp) {
    const int down = lane_index() / kLanesPerRow;
    const int across = lane_index() % kLanesPerRow * Finisher::kWidth;
    const int first_row = Sums::first_row(warp), column = Sums::first_column(warp) + across;
    const int rows = min(Sums::kRows, tile.end_row - tile.row - first_row);
    Result* const aligned =
        find_aligned(p, tile, tile.row + first_row + down, tile.column + column);
#pragma unroll 1
    for (int band = 0; band < rows; band += kBandRows) {
      stage(sums, band, buffer);
      Run<Sum> runs[kPasses][kProducts];
#pragma unroll
      for (int i = 0; i < kPasses * kProducts; ++i) {
        const int staged_row = down + i / kProducts * kPassRows;
        const int staged_column = across + i % kProducts * Sums::kResultColumns;
        runs[i / kProducts][i % kProducts] =
            shared_at<Run<Sum>>(buffer + staged_row * kRowBytes + staged_column * sizeof(Sum));
      }
      __syncwarp();
      if (tile.column + column >= p.columns) continue;
      if (part) {
        store_part(runs, part + (first_row + band + down) * Traits::kTileN + column);
      } else {
        finish(p, runs, tile, tile.row + first_row + band + down, tile.column + column,
               aligned ? aligned + band * p.d_strides[2] : nullptr);
      }
    }
  }

 private:
  // The place of a lane's first run, if that and those below it can each be stored at once.
  static NK_DEVICE Result* find_aligned(const Params& p, const Tile& tile, int row, int column) {
    Result* const first = Finisher::Out::locate(p.d, p.d_strides, tile, row, column);
    const uint64_t steps = reinterpret_cast<uint64_t>(first) | p.d_strides[2] * sizeof(Result);
    const bool is_whole = column + Finisher::kWidth <= p.columns && p.d_strides[3] == 1;
    return is_whole && steps % sizeof(Run<Result>) == 0 ? first : nullptr;
  }

  // Registers cannot be indexed, so each band has stores of its own.
  static NK_DEVICE void stage(const Sums& sums, int band, uint32_t buffer) {
    const uint32_t own = buffer + lane_index() / 4 * kRowBytes + lane_index() % 4 * sizeof(Pair);
#pragma unroll
    for (int each = 0; each < Sums::kRows / kBandRows; ++each) {
      if (each * kBandRows != band) continue;
      const Sum* const values = sums.strips[each / 2].values + each % 2 * 2;
#pragma unroll
      for (int block = 0; block < Sums::kColumns / 8; ++block) {
        shared_at<Pair>(own + block * 8 * sizeof(Sum)) = {values[4 * block], values[4 * block + 1]};
      }
    }
    __syncwarp();
  }

  static NK_DEVICE void store_part(const Run<Sum> (&runs)[kPasses][kProducts], Sum* first) {
#pragma unroll
    for (int i = 0; i < kPasses * kProducts; ++i) {
      const int down = i / kProducts * kPassRows, across = i % kProducts * Traits::kTileN / 2;
      *reinterpret_cast<Run<Sum>*>(first + down * Traits::kTileN + across) =
          runs[i / kProducts][i % kProducts];
    }
  }

  // All results are made first, since a load of c or of an input cannot pass a store.
  static NK_DEVICE void finish(const Params& p, const Run<Sum> (&runs)[kPasses][kProducts],
                               const Tile& tile, int first_row, int column, Result* aligned) {
    Run<Result> results[kPasses] = {};
    const auto make_results = [&](bool has_c) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = min(first_row + pass * kPassRows, tile.end_row - 1);
        results[pass] = Finisher::finish(p, tile, row, column, has_c, false, runs[pass]);
      }
    };
    // In one piece of code, c's addresses would be worked out even where there is none.
    if (!tile.is_padding) p.has_c ? make_results(true) : make_results(false);
    const auto store_each = [&](auto store) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (first_row + pass * kPassRows < tile.end_row) store(pass * kPassRows, results[pass]);
      }
    };
    if (aligned) {
      store_each([&](int down, Run<Result> run) {
        *reinterpret_cast<Run<Result>*>(aligned + down * p.d_strides[2]) = run;
      });
    } else {
      store_each([&](int down, Run<Result> run) {
        Finisher::store(p, tile, first_row + down, column, run);
      });
    }
  }
};

}  // namespace nk::gemm
