// Joins two results of attention over separate keys, by their LSE.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk {

// A row belongs to `lanes_per_row` lanes of one warp, which read its LSE before any is written.
// So a result may take the place of a part.
template <class Element, class Params>
NK_DEVICE void merge_attention(const Params& p) {
  constexpr int kWidth = 16 / sizeof(Element), kResult = 2;
  using Vector = AlignedArray<Element, kWidth>;
  let_next_kernel_start();
  wait_for_previous_kernel();

  const uint32_t rows_per_block = blockDim.x / p.lanes_per_row;
  for (int64_t first = int64_t{blockIdx.x} * rows_per_block; first < p.rows;
       first += int64_t{gridDim.x} * rows_per_block) {
    const bool exists = first + threadIdx.x / p.lanes_per_row < p.rows;
    const uint64_t row = exists ? first + threadIdx.x / p.lanes_per_row : first;
    const uint64_t line = row / p.inner, inner = row % p.inner;
    const uint64_t outer = line / p.middle, middle = line % p.middle;
    const auto offset = [&](const int64_t* strides) -> int64_t {
      return outer * strides[0] + middle * strides[1] + inner * strides[2];
    };
    const auto stat = [&](int i) -> float& { return p.lse[i][offset(p.lse_strides + 3 * i)]; };
    const auto vectors = [&](int i) {
      return reinterpret_cast<Vector*>(p.o[i] + offset(p.o_strides + 3 * i));
    };

    const float logs[2] = {stat(0), stat(1)}, top = fmaxf(logs[0], logs[1]);
    float weights[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) weights[i] = logs[i] == -kInfinity ? 0 : expf(logs[i] - top);
    const float total = weights[0] + weights[1];
    __syncwarp();
    if (!exists) continue;

    const int lane = threadIdx.x % p.lanes_per_row;
    if (lane == 0) stat(kResult) = top + logf(total);
    for (int i = lane; i * kWidth < p.head_dim; i += p.lanes_per_row) {
      const Vector parts[2] = {vectors(0)[i], vectors(1)[i]};
      Vector merged;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        float sum = 0;  // an empty part may hold anything
        if (weights[0] != 0) sum += weights[0] / total * to_float(parts[0].values[j]);
        if (weights[1] != 0) sum += weights[1] / total * to_float(parts[1].values[j]);
        merged.values[j] = round_to<Element>(sum);
      }
      vectors(kResult)[i] = merged;
    }
  }
}

}  // namespace nk
