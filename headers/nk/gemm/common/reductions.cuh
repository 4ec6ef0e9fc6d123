// An epilogue's sums and maxima. Each warp reduces a block of the result, and stores a partial
// result for each of its rows or columns. A second kernel joins those in a fixed order.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/primitives/accumulator.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/tuple.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::gemm {

struct Sum : Add {
  static constexpr float kOfNothing = 0;
};

struct Max {
  static constexpr float kOfNothing = -kInfinity;

  template <class Real>
  NK_DEVICE Real operator()(Real a, Real b) const {
    return maximum(a, b);
  }
};

// It runs down the kernel's columns, or else across its rows.
template <class Join, bool IsDown>
struct Reduction : Join {
  static constexpr bool kIsDown = IsDown;
};

// Of partial results. Those of one block of rows, or of columns, lie side by side.
struct BlockStrides {
  int64_t matrix, block;
};

// A group may start at any row. Its blocks are numbered from its first row's, plus the group's own
// number, and so never meet another's. Past the last group, every row's result is zero.
template <class Functor, int I, class Real>
NK_DEVICE void store_partial_reduction(const typename Functor::Params& p, Index<I>,
                                       const Tile& tile, int block, int line, Real value) {
  constexpr bool kIsDown = ElementOf<typename Functor::Reductions, Index<I>>::kIsDown;
  if (kIsDown ? line >= p.columns || tile.is_padding : line >= tile.end_row) return;
  const BlockStrides strides = p.reduction_strides[I];
  p.reductions[I][matrix_of(p, tile) * strides.matrix + block * strides.block + line] =
      tile.is_padding ? 0 : value;
}

// For a warp that holds a block of 16 x `Columns` terms as an MMA leaves them.
template <class Functor, int Columns>
class FragmentReducer {
  using Params = typename Functor::Params;
  using Reductions = typename Functor::Reductions;
  using Real = typename Functor::Term;
  template <class>
  using Terms = Accumulator<Columns, Real>;
  using Fragment = Terms<void>;

 public:
  template <class OfReductions>
  NK_DEVICE void set(int i, const OfReductions& terms) {
    for_each_index<Reductions::kSize>([&](auto r) { terms_[r][i] = terms[r]; });
  }

  NK_DEVICE void reduce(const Params& p, const Tile& tile, int row, int column) const {
    if (row >= tile.end_row || column >= p.columns) return;
    for_each_index<Reductions::kSize>([&](auto r) {
      using Join = ElementOf<Reductions, decltype(r)>;
      const auto store = [&](int block, int line, Real value) {
        store_partial_reduction<Functor>(p, r, tile, block, line, value);
      };
      if constexpr (Join::kIsDown) {
        down<Join>(terms_[r], tile.end_row - row,
                   [&](int across, Real value) { store(row / kWarpRows, column + across, value); });
      } else {
        across<Join>(terms_[r], p.columns - column,
                     [&](int down, Real value) { store(column / Columns, row + down, value); });
      }
    });
  }

 private:
  // Eight lanes share each column. In each round a lane hands half of its columns to a partner,
  // so there are about as many shuffles as it has columns, and not three for each.
  template <class Join, class Store>
  static NK_DEVICE void down(const Fragment& terms, int rows, Store store) {
    constexpr int kOwn = Fragment::kSize / 2, kLeft = (kOwn + 7) / 8;
    const auto term = [&](int i) { return Fragment::row(i) < rows ? terms[i] : Join::kOfNothing; };
    const auto upper = [](int own) { return own / 2 * 4 + own % 2; };
    Real totals[kOwn];
#pragma unroll
    for (int own = 0; own < kOwn; ++own)
      totals[own] = Join()(term(upper(own)), term(upper(own) + 2));
#pragma unroll
    for (int round = 0; round < 3; ++round) {
      const int bit = 16 >> round, half = kOwn >> round + 1;
      const bool keeps_second = lane_index() & bit;
#pragma unroll
      for (int own = 0; own < kOwn / 2; ++own) {
        if (own > 0 && own >= half) continue;
        const Real first = totals[own], second = totals[own + half];
        totals[own] = Join()(keeps_second ? second : first,
                             __shfl_xor_sync(kAllLanes, keeps_second ? first : second, bit));
      }
    }
#pragma unroll
    for (int own = 0; own < kLeft; ++own) {
      store(Fragment::column(upper(lane_index() / 4 * kOwn / 8 + own)), totals[own]);
    }
  }

  template <class Join, class Store>
  static NK_DEVICE void across(const Fragment& terms, int columns, Store store) {
    Real totals[2] = {Join::kOfNothing, Join::kOfNothing};
#pragma unroll
    for (int i = 0; i < Fragment::kSize; ++i) {
      Real& total = totals[Fragment::half(i)];
      if (Fragment::column(i) < columns) total = Join()(total, terms[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Real total = join_lanes<4>(totals[half], Join());
      if (lane_index() % 4 == 0) store(Fragment::row(2 * half), total);
    }
  }

  typename Reductions::template Each<Terms> terms_;
};

// For a warp that goes down a block of `Rows`, in which `Lanes` neighbours share a row and each has
// a vector of it. All its lanes take part, even those that lie past the edge.
template <class Functor, int Rows, int Lanes, int Width>
class VectorReducer {
  using Params = typename Functor::Params;
  using Reductions = typename Functor::Reductions;
  using Real = typename Functor::Term;
  template <class>
  using Vector = AlignedArray<Real, Width>;
  using Vectors = typename Reductions::template Each<Vector>;

 public:
  NK_DEVICE VectorReducer() {
    for_each_index<Reductions::kSize>([&](auto r) {
#pragma unroll
      for (Real& total : down_[r].values) total = ElementOf<Reductions, decltype(r)>::kOfNothing;
    });
  }

  NK_DEVICE void add(const Params& p, const Tile& tile, int row, int column, const Vectors& terms) {
    for_each_index<Reductions::kSize>([&](auto r) {
      using Join = ElementOf<Reductions, decltype(r)>;
      Real across = Join::kOfNothing;
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        Real& total = Join::kIsDown ? down_[r].values[i] : across;
        if (row < tile.end_row && column + i < p.columns) total = Join()(total, terms[r].values[i]);
      }
      if constexpr (!Join::kIsDown) {
        across = join_lanes<Lanes>(across, Join());
        if (lane_index() % Lanes == 0 && column < p.columns) {
          store_partial_reduction<Functor>(p, r, tile, column / (Lanes * Width), row, across);
        }
      }
    });
  }

  NK_DEVICE void finish(const Params& p, const Tile& tile, int first_row, int column) const {
    for_each_index<Reductions::kSize>([&](auto r) {
      using Join = ElementOf<Reductions, decltype(r)>;
#pragma unroll
      for (int i = 0; i < Width * Join::kIsDown; ++i) {
        Real total = down_[r].values[i];
#pragma unroll
        for (int bit = Lanes; bit < kWarpSize; bit *= 2) {
          total = Join()(total, __shfl_xor_sync(kAllLanes, total, bit));
        }
        if (lane_index() < Lanes && first_row < tile.end_row) {
          store_partial_reduction<Functor>(p, r, tile, first_row / Rows, column + i, total);
        }
      }
    });
  }

 private:
  Vectors down_;
};

}  // namespace nk::gemm
