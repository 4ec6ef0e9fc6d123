// Makes each row of a result from some rows of a source: a weighted sum in fp32, in a fixed order.
// With one term and no weights, that is a gather.
#pragma once

#include "nk/primitives/global.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk::moe {

// A thread loads `Terms` rows at a time, and `Vectors` of each, which lie `apart`. A negative row
// adds nothing. Any weights belong to the rows of the source.
template <class From, class To, int Width, int Terms, int Vectors, class Params>
NK_DEVICE void combine_vectors(const Params& p, int64_t to_row, int64_t column, int apart) {
  using Vector = AlignedArray<From, Width>;
  float totals[Vectors][Width] = {};
#pragma unroll 1
  for (int first = 0; first < p.terms; first += Terms) {
    int rows[Terms];
#pragma unroll
    for (int i = 0; i < Terms; ++i) {
      rows[i] = first + i < p.terms ? p.rows[to_row * p.terms + first + i] : -1;
    }
    Vector terms[Terms][Vectors] = {};
    float weights[Terms];
#pragma unroll
    for (int i = 0; i < Terms; ++i) {
      weights[i] = rows[i] >= 0 && p.weights ? p.weights[rows[i]] : 1;
#pragma unroll
      for (int v = 0; v < Vectors; ++v) {
        if (rows[i] < 0 || column + v * apart >= p.columns) continue;
        terms[i][v] = load_vector<Vector>(p.from + rows[i] * p.from_stride + column + v * apart);
      }
    }
#pragma unroll
    for (int i = 0; i < Terms * Vectors * Width; ++i) {
      const int term = i / (Vectors * Width), v = i / Width % Vectors, j = i % Width;
      totals[v][j] = fmaf(weights[term], widen<float>(terms[term][v].values[j]), totals[v][j]);
    }
  }
#pragma unroll
  for (int v = 0; v < Vectors; ++v) {
    if (column + v * apart >= p.columns) break;
    AlignedArray<To, Width> result;
#pragma unroll
    for (int j = 0; j < Width; ++j) result.values[j] = round_to<To>(totals[v][j]);
    store_vector(p.to + to_row * p.to_stride + column + v * apart, result);
  }
}

// Each row has a team of threads, whose size is a power of two. With few terms, a thread must take
// several vectors to keep enough loads in flight.
template <class From, class To, int Width, class Params>
NK_DEVICE void combine_rows(const Params& p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int apart = Width << p.team_log2;
#pragma unroll 1
  for (int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       thread >> p.team_log2 < p.to_rows; thread += int64_t{gridDim.x} * blockDim.x) {
    const int64_t row = thread >> p.team_log2, column = thread * Width & apart - 1;
    if (p.vectors == 1) {
      combine_vectors<From, To, Width, 8, 1>(p, row, column, apart);
    } else {
      combine_vectors<From, To, Width, 2, 4>(p, row, column, apart);
    }
  }
}

}  // namespace nk::moe
