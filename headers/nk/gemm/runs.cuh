// Finishes and stores sums in runs of 16 bytes, each within a row.
#pragma once

#include "nk/gemm/outcome.cuh"

namespace nk::gemm {

template <class Functor>
struct RunFinisher {
  using Params = typename Functor::Params;
  using Out = Outcome<Functor>;
  using Sum = typename Out::Sum;
  using Result = typename Out::Result;
  static constexpr int kWidth = 16 / sizeof(Sum), kProducts = Functor::kPaired ? 2 : 1;

  template <class Element>
  using Run = AlignedRun<Element, kWidth>;

  // `is_transposed` is for a functor that serves a product and its transpose.
  template <class Total>
  static NK_DEVICE Run<Result> finish(const Params& p, const Tile& tile, int row, int first_column,
                                      bool has_c, bool is_transposed, const Run<Total>* totals) {
    Run<Result> results;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int column = first_column + i;
      const auto acc = [&](Total sum) {
        return has_c && column < p.columns
                   ? Out::scaled(p, sum, *Out::locate(p.c, p.c_strides, tile, row, column))
                   : Out::scaled(p, sum);
      };
      results.values[i] = round_to<Result>(
          Out::value(p, acc(totals[0].values[i]), acc(totals[kProducts - 1].values[i]), tile,
                     is_transposed ? column : row, is_transposed ? row : column));
    }
    return results;
  }

  static NK_DEVICE void store(const Params& p, const Tile& tile, int row, int column,
                              Run<Result> results) {
    Result* const to = Out::locate(p.d, p.d_strides, tile, row, column);
    const int left = p.columns - column;
    if (left >= kWidth && p.d_strides[3] == 1 &&
        reinterpret_cast<uint64_t>(to) % sizeof(results) == 0) {
      *reinterpret_cast<Run<Result>*>(to) = results;
      return;
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < left) to[i * p.d_strides[3]] = results.values[i];
    }
  }
};

}  // namespace nk::gemm
