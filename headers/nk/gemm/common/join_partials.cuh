// The second kernel of an epilogue's reduction: joins each line's partial results, and rounds.
#pragma once

#include "nk/gemm/common/group_offsets.cuh"
#include "nk/gemm/common/reductions.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

// A lane has one line. The warps share its partial results, and the first joins their totals.
template <class Join, class Real, class Result, int Warps, class Params>
NK_DEVICE void join_partials(const Params& p) {
  __shared__ Real totals[Warps][kWarpSize];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int warp = warp_index();
  const uint32_t runs = divide_up(p.lines, kWarpSize);
  for (uint64_t index = blockIdx.x; index < uint64_t{runs} * p.matrices; index += gridDim.x) {
    const uint32_t matrix = index / runs, line = index % runs * kWarpSize + lane_index();
    Span blocks = {0, p.blocks};
    if (p.offsets) {
      const Span rows = find_group(p, matrix, p.rows);
      blocks.start = rows.start / p.block_rows;
      blocks.end = blocks.start + divide_up(rows.end - rows.start, p.block_rows);
    }
    const Real* const partials = p.partials + matrix * p.strides.matrix + min(line, p.lines - 1);
    Real total = Join::kOfNothing;
#pragma unroll 8
    for (int block = blocks.start + warp; block < blocks.end; block += Warps) {
      total = Join()(total, partials[block * p.strides.block]);
    }
    totals[warp][lane_index()] = total;
    __syncthreads();
    if (warp == 0 && line < p.lines) {
#pragma unroll
      for (int other = 1; other < Warps; ++other)
        total = Join()(total, totals[other][lane_index()]);
      p.result[matrix * p.result_strides[0] + line * p.result_strides[1]] = round_to<Result>(total);
    }
    __syncthreads();
  }
}

}  // namespace nk::gemm
