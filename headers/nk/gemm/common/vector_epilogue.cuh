// Finishes and stores accumulators in vectors of 16 bytes, each within a row.
#pragma once

#include "nk/gemm/common/epilogue_op.cuh"

namespace nk::gemm {

template <class Functor>
struct VectorEpilogue {
  using Params = typename Functor::Params;
  using Op = EpilogueOp<Functor>;
  using Accum = typename Op::Accum;
  using Result = typename Op::Result;
  static constexpr int kWidth = 16 / sizeof(Accum), kProducts = Functor::kPaired ? 2 : 1;

  template <class Element>
  using Vector = AlignedArray<Element, kWidth>;

  // `is_transposed` is for a functor that serves a product and its transpose.
  template <class Total>
  static NK_DEVICE Vector<Result> finish(const Params& p, const Tile& tile, int row,
                                         int first_column, bool has_c, bool is_transposed,
                                         const Vector<Total>* totals) {
    Vector<Result> results;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int column = first_column + i;
      const auto acc = [&](Total sum) {
        return has_c && column < p.columns
                   ? Op::scaled(p, sum, *Op::locate(p.c, p.c_strides, tile, row, column))
                   : Op::scaled(p, sum);
      };
      results.values[i] = round_to<Result>(
          Op::value(p, acc(totals[0].values[i]), acc(totals[kProducts - 1].values[i]), tile,
                    is_transposed ? column : row, is_transposed ? row : column));
    }
    return results;
  }

  static NK_DEVICE void store(const Params& p, const Tile& tile, int row, int column,
                              Vector<Result> results) {
    Result* const to = Op::locate(p.d, p.d_strides, tile, row, column);
    const int left = p.columns - column;
    if (left >= kWidth && p.d_strides[3] == 1 &&
        reinterpret_cast<uint64_t>(to) % sizeof(results) == 0) {
      *reinterpret_cast<Vector<Result>*>(to) = results;
      return;
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < left) to[i * p.d_strides[3]] = results.values[i];
    }
  }
};

}  // namespace nk::gemm
