// Passes a warp's accumulators through shared memory, a few rows at a time, so that lanes hold
// whole vectors and the functor is compiled only a few times.
#pragma once

#include "nk/gemm/common/vector_epilogue.cuh"
#include "nk/primitives/shared.cuh"

namespace nk::gemm {

template <class Traits, class Accums>
class WarpEpilogue {
  using Params = typename Traits::Params;
  using Accum = typename Traits::Functor::Accum;
  using Vectorized = VectorEpilogue<typename Traits::Functor>;
  template <class Element>
  using Vector = typename Vectorized::template Vector<Element>;
  static constexpr int kStagedRows = Accums::kStagedRows, kProducts = Accums::kProducts;
  static constexpr int kRowBytes = (Accums::kColumns + 8) * sizeof(Accum);  // no bank conflicts
  static constexpr int kLanesPerRow = Accums::kResultColumns / Vectorized::kWidth;
  static constexpr int kPassRows = kWarpSize / kLanesPerRow, kPasses = kStagedRows / kPassRows;

  using Op = typename Vectorized::Op;
  using Finished = typename Vectorized::Finished;
  using Matrices = typename Vectorized::Matrices;
  template <class Element>
  using Pointer = Element*;
  using Places = typename Matrices::template Each<Pointer>;  // of a lane's next vector in each
  using Reducer =
      VectorReducer<typename Traits::Functor, Accums::kRows, kLanesPerRow, Vectorized::kWidth>;
  static constexpr bool kReduces = Vectorized::Reductions::kSize > 0;

 public:
  static constexpr int kWarpBytes = kStagedRows * kRowBytes;

  template <class Scheduler>
  static NK_DEVICE Accum* find_partial(const Params& p, const Scheduler& work) {
    if constexpr (Scheduler::kSplits) {
      if (work.has_partial())
        return p.partials + int64_t{work.partial_index()} * Traits::kTileM * Traits::kTileN;
    }
    return nullptr;
  }

  // `partial` is null, or else the row-major matrix that takes the accumulators as they are.
  static NK_DEVICE void store(const Params& p, const Accums& accums, const Tile& tile,
                              Accum* partial, uint32_t buffer, int warp) {
    const int down = lane_index() / kLanesPerRow;
    const int across = lane_index() % kLanesPerRow * Vectorized::kWidth;
    const int first_row = Accums::first_row(warp), column = Accums::first_column(warp) + across;
    const int rows = min(Accums::kRows, tile.end_row - tile.row - first_row);
    Places to;
    for_each_index<Matrices::kSize>([&](auto matrix) {
      to[matrix] = Op::locate(p, matrix, tile, tile.row + first_row + down, tile.column + column);
    });
    const bool is_aligned = all_aligned(p, to, tile.column + column);
    Reducer reducer;
#pragma unroll 1
    for (int pass_row = 0; pass_row < rows; pass_row += kStagedRows) {
      spread(accums, pass_row, buffer);
      __syncwarp();
      Vector<Accum> vectors[kPasses][kProducts];
#pragma unroll
      for (int i = 0; i < kPasses * kProducts; ++i) {
        const int staged_row = down + i / kProducts * kPassRows;
        const int staged_column = across + i % kProducts * Accums::kResultColumns;
        vectors[i / kProducts][i % kProducts] = shared_at<Vector<Accum>>(
            buffer + staged_row * kRowBytes + staged_column * sizeof(Accum));
      }
      __syncwarp();
      if (tile.column + column >= p.columns && (partial || !kReduces)) continue;
      if (partial) {
        store_partial(vectors, partial + (first_row + pass_row + down) * Traits::kTileN + column);
      } else {
        finish(p, vectors, tile, tile.row + first_row + pass_row + down, tile.column + column, to,
               is_aligned, reducer);
      }
    }
    if (!partial) reducer.finish(p, tile, tile.row + first_row, tile.column + column);
  }

 private:
  // Whether a lane's first vector, and those below it, can each be stored at once.
  static NK_DEVICE bool all_aligned(const Params& p, const Places& to, int column) {
    bool is_aligned = column + Vectorized::kWidth <= p.columns;
    for_each_index<Matrices::kSize>([&](auto matrix) {
      const auto* const first = to[matrix];
      const Strides& strides = Op::strides(p, matrix);
      const uint64_t steps = reinterpret_cast<uint64_t>(first) | strides.row * sizeof(*first);
      is_aligned &= strides.column == 1 && steps % (Vectorized::kWidth * sizeof(*first)) == 0;
    });
    return is_aligned;
  }

  // Registers cannot be indexed, so each pass has stores of its own. A binary search finds them.
  template <int First = 0, int Rows = Accums::kRows>
  static NK_DEVICE void spread(const Accums& accums, int pass_row, uint32_t buffer) {
    if constexpr (Rows > kStagedRows) {
      constexpr int kHalf = Rows / kStagedRows / 2 * kStagedRows;
      pass_row < First + kHalf ? spread<First, kHalf>(accums, pass_row, buffer)
                               : spread<First + kHalf, Rows - kHalf>(accums, pass_row, buffer);
    } else {
#pragma unroll
      for (int row = 0; row < Rows; row += 8) {
        accums.write_rows((First + row) / 8, buffer + row * kRowBytes, kRowBytes);
      }
    }
  }

  static NK_DEVICE void store_partial(const Vector<Accum> (&vectors)[kPasses][kProducts],
                                      Accum* first) {
#pragma unroll
    for (int i = 0; i < kPasses * kProducts; ++i) {
      const int down = i / kProducts * kPassRows, across = i % kProducts * Traits::kTileN / 2;
      *reinterpret_cast<Vector<Accum>*>(first + down * Traits::kTileN + across) =
          vectors[i / kProducts][i % kProducts];
    }
  }

  // All results are made first, since a load of c or of an input cannot pass a store.
  static NK_DEVICE void finish(const Params& p, const Vector<Accum> (&vectors)[kPasses][kProducts],
                               const Tile& tile, int first_row, int column, Places& to,
                               bool is_aligned, Reducer& reducer) {
    Finished results[kPasses] = {};
    const auto make_results = [&](bool has_c) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = min(first_row + pass * kPassRows, tile.end_row - 1);
        results[pass] = Vectorized::finish(p, tile, row, column, has_c, false, vectors[pass]);
      }
    };
    // In one piece of code, c's addresses would be worked out even where there is none.
    if (!tile.is_padding) p.has_c ? make_results(true) : make_results(false);
    if (is_aligned && first_row + (kPasses - 1) * kPassRows < tile.end_row) {
      for_each_index<Matrices::kSize>([&](auto matrix) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          store_vector(to[matrix] + pass * kPassRows * Op::strides(p, matrix).row,
                       results[pass].matrices[matrix]);
        }
      });
    } else {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = first_row + pass * kPassRows;
        if (row < tile.end_row) Vectorized::store(p, tile, row, column, results[pass]);
      }
    }
    for_each_index<Matrices::kSize>(
        [&](auto matrix) { to[matrix] += kStagedRows * Op::strides(p, matrix).row; });
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      reducer.add(p, tile, first_row + pass * kPassRows, column, results[pass].terms);
    }
  }
};

}  // namespace nk::gemm
