// Turns an accumulator into a result, whichever kernel finishes it. All of them give the same bits.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/primitives/functions.cuh"

namespace nk::gemm {

template <class Functor>
struct EpilogueOp : Functor {
  using Params = typename Functor::Params;
  using Accum = typename Functor::Accum;
  using Acc = typename Functor::Acc;
  using Addend = typename Functor::Addend;
  using Result = typename Functor::Result;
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

  // Not yet rounded. The place may lie past the edge, where the value is dropped.
  static NK_DEVICE auto value(const Params& p, Acc first, Acc second, const Tile& tile, int row,
                              int column) {
    const int g = tile.outer_batch * p.inner_batches + tile.inner_batch;
    return Functor::kTransposed ? Functor::apply(p, first, second, g, column, row)
                                : Functor::apply(p, first, second, g, row, column);
  }

  template <class Element>
  static NK_DEVICE Element* locate(Element* data, const int64_t (&strides)[4], const Tile& tile,
                                   int row, int column) {
    return data + tile.outer_batch * strides[0] + tile.inner_batch * strides[1] + row * strides[2] +
           column * strides[3];
  }
};

}  // namespace nk::gemm
