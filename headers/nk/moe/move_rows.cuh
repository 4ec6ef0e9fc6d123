// Moves rows between the order of the tokens and that of the experts. `rows` has, for each of a
// token's `top` choices, its row in the experts' order, or -1 if it has none.
#pragma once

#include "nk/primitives/global.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk::moe {

// Each token has a team of threads, whose size is a power of two. A thread's vectors lie `apart`.
template <int Width, class Params, class Visitor>
NK_DEVICE void for_each_share(const Params& p, Visitor visit) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const uint32_t apart = Width << p.team_log2;
#pragma unroll 1
  for (int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       thread >> p.team_log2 < p.tokens; thread += int64_t{gridDim.x} * blockDim.x) {
    const uint32_t column = thread * Width & apart - 1;
    if (column < p.columns) visit(thread >> p.team_log2, column, apart);
  }
}

// A thread loads `Terms` rows at a time, and `Vectors` of each. No load is conditional, so that all
// are in flight at once.
template <class From, class To, int Width, int Terms, int Vectors, class Params>
NK_DEVICE void combine_share(const Params& p, int64_t token, uint32_t column, uint32_t apart) {
  using Vector = AlignedArray<From, Width>;
  using Bits = Conditional<Width == 1, uint32_t, uint4>;
  float totals[Vectors][Width] = {};
#pragma unroll 1
  for (int first = 0; first < p.top; first += Terms) {
    int rows[Terms];
#pragma unroll
    for (int i = 0; i < Terms; ++i) rows[i] = p.rows[token * p.top + min(first + i, p.top - 1)];
    Bits loaded[Terms][Vectors];
    float weights[Terms];
#pragma unroll
    for (int i = 0; i < Terms; ++i) {
      const int row = max(rows[i], 0);
      weights[i] = p.weights ? p.weights[row] : 1;
#pragma unroll
      for (int v = 0; v < Vectors; ++v) {
        const uint32_t own = column + v * apart < p.columns ? column + v * apart : column;
        loaded[i][v] = *reinterpret_cast<const Bits*>(p.from + row * p.from_stride + own);
      }
    }
#pragma unroll
    for (int i = 0; i < Terms * Vectors; ++i) {
      const int term = i / Vectors, v = i % Vectors;
      const bool counts = first + term < p.top && rows[term] >= 0;
      const auto vector = __builtin_bit_cast(Vector, loaded[term][v]);
#pragma unroll
      for (int j = 0; j < Width; ++j) {
        const float total = fmaf(weights[term], widen<float>(vector.values[j]), totals[v][j]);
        totals[v][j] = counts ? total : totals[v][j];
      }
    }
  }
#pragma unroll
  for (int v = 0; v < Vectors; ++v) {
    AlignedArray<To, Width> result;
#pragma unroll
    for (int j = 0; j < Width; ++j) result.values[j] = round_to<To>(totals[v][j]);
    if (column + v * apart < p.columns)
      store_vector(p.to + token * p.to_stride + column + v * apart, result);
  }
}

// A token's row is the sum of its choices' rows, in their order and in fp32. Any weights are in the
// experts' order. With few choices, a thread takes several vectors to keep enough loads in flight.
template <class From, class To, int Width, class Params>
NK_DEVICE void combine(const Params& p) {
  for_each_share<Width>(p, [&](int64_t token, uint32_t column, uint32_t apart) {
    if (p.vectors == 1) return combine_share<From, To, Width, 8, 1>(p, token, column, apart);
    combine_share<From, To, Width, 4, 2>(p, token, column, apart);
  });
}

// Copies each token's row to those of its choices.
template <class From, class To, int Width, class Params>
NK_DEVICE void dispatch(const Params& p) {
  for_each_share<Width>(p, [&](int64_t token, uint32_t column, uint32_t apart) {
    const bool has_second = column + apart < p.columns;
    const auto* const from =
        reinterpret_cast<const uint4*>(p.from + token * p.from_stride + column);
    const uint4 first = from[0], second = from[has_second * apart / Width];
#pragma unroll 4
    for (int choice = 0; choice < p.top; ++choice) {
      const int row = p.rows[token * p.top + choice];
      if (row >= 0) store_vector(p.to + row * p.to_stride + column, first);
      if (row >= 0 && has_second) store_vector(p.to + row * p.to_stride + column + apart, second);
    }
  });
}

}  // namespace nk::moe
