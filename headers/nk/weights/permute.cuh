// Puts the columns of each row in the order of some packed weights, or takes them out of it.
#pragma once

#include "nk/primitives/grid.cuh"

namespace nk::weights {

// The group that a row belongs to, or else the last. As in a grouped GEMM, that is the first whose
// offset lies past it.
template <class Params>
NK_DEVICE uint32_t group_of_row(const Params& p, int row) {
  uint32_t group = p.groups - 1;
  for (uint32_t i = lane_index(); i < group; i += kWarpSize) {
    if (p.offsets[i * p.offsets_stride] > row) group = i;
  }
  return __reduce_min_sync(kAllLanes, group);
}

// A block takes a row. It passes through shared memory, where scattered reads cost little.
template <class Traits>
NK_DEVICE void permute_columns(const typename Traits::Params& p) {
  using Bits = typename Traits::Bits;
  constexpr uint32_t kWindow = 32768 / sizeof(Bits), kBatch = 8;
  __shared__ Bits window[kWindow];
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (uint64_t line = blockIdx.x; line < uint64_t{p.matrices} * p.rows; line += gridDim.x) {
    const uint32_t matrix = line / p.rows, row = line % p.rows;
    const Bits* const from = p.from + matrix * p.from_strides[0] + row * p.from_strides[1];
    Bits* const to = p.to + matrix * p.to_strides[0] + row * p.to_strides[1];
    const char* const packed =
        p.packed + (p.offsets ? group_of_row(p, row) : matrix) * p.packed_stride;
    const int* const sources = reinterpret_cast<const int*>(packed + p.sources_at);
    for (uint32_t first = 0; first < p.depth; first += kWindow) {
      __syncthreads();
#pragma unroll 8
      for (uint32_t i = threadIdx.x; i < min(p.depth - first, kWindow); i += blockDim.x) {
        window[i] = from[(first + i) * p.from_strides[2]];
      }
      __syncthreads();
      // Indices are read in batches, since a load cannot pass a store.
      for (uint32_t start = threadIdx.x; start < p.depth; start += kBatch * blockDim.x) {
        uint32_t indices[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const uint32_t k = start + i * blockDim.x;
          indices[i] = k < p.depth ? sources[k] - first : kWindow;
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const uint32_t k = start + i * blockDim.x;
          if (indices[i] < kWindow) to[k * p.to_strides[2]] = window[indices[i]];
        }
      }
    }
  }
}

}  // namespace nk::weights
