// Turns an accumulator into results, whichever kernel finishes it. All of them give the same bits.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/gemm/common/reductions.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/global.cuh"
#include "nk/primitives/tuple.cuh"

namespace nk::gemm {

struct Strides {
  int64_t outer_batch, inner_batch, row, column;

  NK_DEVICE int64_t offset(const Tile& tile, int at_row, int at_column) const {
    return tile.outer_batch * outer_batch + tile.inner_batch * inner_batch + at_row * row +
           at_column * column;
  }
};

// What a functor gives for one element, before any rounding.
template <class OfMatrices, class OfReductions>
struct Values {
  OfMatrices matrices;
  OfReductions terms;
};

template <class OfMatrices, class OfReductions>
NK_DEVICE Values<OfMatrices, OfReductions> values(OfMatrices matrices, OfReductions terms) {
  return {matrices, terms};
}

template <class Functor>
struct EpilogueOp : Functor {
  using Params = typename Functor::Params;
  using Accum = typename Functor::Accum;
  using Acc = typename Functor::Acc;
  using Addend = typename Functor::Addend;
  using Matrices = typename Functor::Matrices;
  using Reductions = typename Functor::Reductions;
  using WholeInputs = typename Functor::WholeInputs;
  using Real = decltype(Params::alpha);

  // As in BLAS, an alpha of 0 leaves the product out, even if that is NaN.
  template <class Total>
  static NK_DEVICE Real counted(const Params& p, Total sum) {
    return kIsReal<Total> && p.alpha == 0 ? 0 : static_cast<Real>(sum);
  }

  template <class Total>
  static NK_DEVICE Acc scaled(const Params& p, Total sum) {
    return round_to<Acc>(p.alpha * counted(p, sum));
  }

  template <class Total>
  static NK_DEVICE Acc scaled(const Params& p, Total sum, Addend c) {
    return round_to<Acc>(fma(p.alpha, counted(p, sum), p.beta * widen<Real>(c)));
  }

  // The place may lie past the edge, where the values are dropped.
  static NK_DEVICE auto values(const Params& p, Acc first, Acc second, const Tile& tile, int row,
                               int column) {
    const int m = Functor::kTransposed ? column : row, n = Functor::kTransposed ? row : column;
    const int g = matrix_of(p, tile);
    return Functor::apply(p, first, second, Functor::read_whole_inputs(p, g, m, n), g, m, n);
  }

  template <int I>
  static NK_DEVICE const Strides& strides(const Params& p, Index<I>) {
    return p.d_strides[I];
  }

  template <int I>
  static NK_DEVICE auto* locate(const Params& p, Index<I>, const Tile& tile, int row, int column) {
    return static_cast<ElementOf<Matrices, Index<I>>*>(p.d[I]) +
           p.d_strides[I].offset(tile, row, column);
  }

  static NK_DEVICE Addend read_c(const Params& p, const Tile& tile, int row, int column) {
    return p.c[p.c_strides.offset(tile, row, column)];
  }
};

}  // namespace nk::gemm
