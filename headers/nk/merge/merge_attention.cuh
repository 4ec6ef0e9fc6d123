// Joins two results of attention over separate keys, by their LSE, and gives that join's gradient.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/numeric.cuh"
#include "nk/primitives/warp.cuh"

namespace nk {

// One row of each array, which `lanes_per_row` lanes of a warp share. The two parts come first.
template <class Element, class Params>
class MergedRow {
 public:
  static constexpr int kWidth = 16 / sizeof(Element);
  using Vector = AlignedArray<Element, kWidth>;

  // The lanes read the parts' LSE before any is written, so a result may take the place of a part.
  template <class Use>
  static NK_DEVICE void each(const Params& p, Use use) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const uint32_t rows_per_block = blockDim.x / p.lanes_per_row;
    for (int64_t first = int64_t{blockIdx.x} * rows_per_block; first < p.rows;
         first += int64_t{gridDim.x} * rows_per_block) {
      const int64_t index = first + threadIdx.x / p.lanes_per_row;
      const MergedRow row(p, index < p.rows ? index : first);
      const uint32_t lanes = __ballot_sync(kAllLanes, index < p.rows);
      __syncwarp();
      if (index < p.rows) use(row, threadIdx.x % p.lanes_per_row, lanes);
    }
  }

  NK_DEVICE float& stat(int i) const { return p_.lse[i][offset(p_.lse_strides + 3 * i)]; }

  NK_DEVICE Vector* vectors(int i) const {
    return reinterpret_cast<Vector*>(p_.o[i] + offset(p_.o_strides + 3 * i));
  }

  float lse, shares[2];  // an empty part has a share of 0, and may hold anything

 private:
  NK_DEVICE MergedRow(const Params& p, uint64_t row)
      : p_(p),
        outer_(row / p.inner / p.middle),
        middle_(row / p.inner % p.middle),
        inner_(row % p.inner) {
    const float logs[2] = {stat(0), stat(1)}, top = fmaxf(logs[0], logs[1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) shares[i] = logs[i] == -kInfinity ? 0 : expf(logs[i] - top);
    const float total = shares[0] + shares[1];
    lse = top + logf(total);
#pragma unroll
    for (float& share : shares) share = share == 0 ? 0 : share / total;
  }

  NK_DEVICE int64_t offset(const int64_t* strides) const {
    return outer_ * strides[0] + middle_ * strides[1] + inner_ * strides[2];
  }

  const Params& p_;
  const uint64_t outer_, middle_, inner_;
};

template <class Element, class Params>
NK_DEVICE void merge_attention(const Params& p) {
  using Row = MergedRow<Element, Params>;
  constexpr int kResult = 2;
  Row::each(p, [&](const Row& row, int lane, uint32_t) {
    if (lane == 0) row.stat(kResult) = row.lse;
    for (int i = lane; i * Row::kWidth < p.head_dim; i += p.lanes_per_row) {
      const typename Row::Vector parts[2] = {row.vectors(0)[i], row.vectors(1)[i]};
      typename Row::Vector merged;
#pragma unroll
      for (int j = 0; j < Row::kWidth; ++j) {
        float sum = 0;
        if (row.shares[0] != 0) sum += row.shares[0] * to_float(parts[0].values[j]);
        if (row.shares[1] != 0) sum += row.shares[1] * to_float(parts[1].values[j]);
        merged.values[j] = round_to<Element>(sum);
      }
      row.vectors(kResult)[i] = merged;
    }
  });
}

// With shares w, a part's o gets w * dO, and its LSE gets w * (w' * dO . (o - o') + dstats), where
// the primes mark the other part.
template <class Element, class Params>
NK_DEVICE void merge_attention_backward(const Params& p) {
  using Row = MergedRow<Element, Params>;
  constexpr int kUpstream = 2, kResults = 3;
  Row::each(p, [&](const Row& row, int lane, uint32_t lanes) {
    float lead = 0;  // of the first part over the second
    for (int i = lane; i * Row::kWidth < p.head_dim; i += p.lanes_per_row) {
      const typename Row::Vector given[3] = {row.vectors(0)[i], row.vectors(1)[i],
                                             row.vectors(kUpstream)[i]};
      typename Row::Vector results[2];
#pragma unroll
      for (int j = 0; j < Row::kWidth; ++j) {
        const float upstream = to_float(given[kUpstream].values[j]);
        const float difference = to_float(given[0].values[j]) - to_float(given[1].values[j]);
        if (i * Row::kWidth + j < p.head_dim) lead += upstream * difference;
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          const float share = row.shares[part];
          results[part].values[j] = round_to<Element>(share == 0 ? 0 : share * upstream);
        }
      }
      row.vectors(kResults)[i] = results[0];
      row.vectors(kResults + 1)[i] = results[1];
    }
    for (int bit = 1; bit < p.lanes_per_row; bit *= 2) lead += __shfl_xor_sync(lanes, lead, bit);
    if (lane > 0) return;
    const float of_lse = p.lse[kUpstream] ? row.stat(kUpstream) : 0;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const float own = row.shares[part], other = row.shares[1 - part];
      const float pull = other == 0 ? 0 : other * (part == 0 ? lead : -lead);
      row.stat(kResults + part) = own == 0 ? 0 : own * (pull + of_lse);
    }
  });
}

}  // namespace nk
