// Finishes and stores accumulators in vectors of 16 bytes, each within a row.
#pragma once

#include "nk/gemm/common/epilogue_op.cuh"

namespace nk::gemm {

template <class Functor>
struct VectorEpilogue {
  using Params = typename Functor::Params;
  using Op = EpilogueOp<Functor>;
  using Accum = typename Op::Accum;
  using Matrices = typename Op::Matrices;
  using Reductions = typename Op::Reductions;
  static constexpr int kWidth = 16 / sizeof(Accum), kProducts = Functor::kPaired ? 2 : 1;

  template <class Element>
  using Vector = AlignedArray<Element, kWidth>;
  template <class>
  using Terms = Vector<typename Functor::Term>;
  using Finished =
      Values<typename Matrices::template Each<Vector>, typename Reductions::template Each<Terms>>;

  // `is_transposed` is for a functor that serves a product and its transpose.
  template <class Total>
  static NK_DEVICE Finished finish(const Params& p, const Tile& tile, int row, int first_column,
                                   bool has_c, bool is_transposed, const Vector<Total>* totals) {
    Finished finished;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int column = first_column + i;
      const auto acc = [&](Total sum) {
        return has_c && column < p.columns ? Op::scaled(p, sum, Op::read_c(p, tile, row, column))
                                           : Op::scaled(p, sum);
      };
      const auto values =
          Op::values(p, acc(totals[0].values[i]), acc(totals[kProducts - 1].values[i]), tile,
                     is_transposed ? column : row, is_transposed ? row : column);
      for_each_index<Matrices::kSize>([&](auto matrix) {
        using Result = ElementOf<Matrices, decltype(matrix)>;
        finished.matrices[matrix].values[i] = round_to<Result>(values.matrices[matrix]);
      });
      for_each_index<Reductions::kSize>(
          [&](auto r) { finished.terms[r].values[i] = values.terms[r]; });
    }
    return finished;
  }

  static NK_DEVICE void store(const Params& p, const Tile& tile, int row, int column,
                              const Finished& finished) {
    const int left = p.columns - column;
    for_each_index<Matrices::kSize>([&](auto matrix) {
      auto results = finished.matrices[matrix];
      auto* const to = Op::locate(p, matrix, tile, row, column);
      const int64_t stride = Op::strides(p, matrix).column;
      if (left >= kWidth && stride == 1 && reinterpret_cast<uint64_t>(to) % sizeof(results) == 0) {
        return store_vector(to, results);
      }
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i < left) to[i * stride] = results.values[i];
      }
    });
  }
};

}  // namespace nk::gemm
