// Under batch invariance a tile's keys are split even if one block takes them all. That block then
// adds up the splits as it goes, in the combine kernel's arithmetic.
#pragma once

#include "nk/attention/common/epilogue.cuh"

namespace nk::attention {

// The sums so far wait in the tile's partial result, where each thread reads only what it wrote.
template <class Traits>
class ChainedSplits {
  using Params = typename Traits::Params;
  using Stores = Epilogue<Traits>;

 public:
  // Takes the columns from `first` on of a split's accumulators, with its rows' `lses` and `norms`.
  // Leaves in their place what the epilogue should store, for the work that it returns.
  template <class AccO>
  NK_DEVICE Work add(const Params& p, Work work, int first_row, int first, AccO& acc_o,
                     const ExpSum (&lses)[2], float (&norms)[2]) {
    const bool is_last = work.split + 1 == work.merged_splits;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = Stores::own_row(p, work, first_row, half);
      const bool exists = Stores::exists(p, work, row);
      if (work.split == 0) totals_[half] = {-kInfinity, 0};
      const Blend blend = totals_[half].take_in<true>(lses[half]);
      const float last_norm = is_last ? totals_[half].norm() : 1;
      const float* const sums = Stores::partial_row(p, work, row) + first + AccO::column(0);
      const int columns = exists && work.split > 0 ? p.head_dim_v - first : 0;
#pragma unroll
      for (int i = 2 * half; i < AccO::kSize; i += 4) {
        const int column = i / 4 * 8;
        const float2 pair =
            column < columns ? *reinterpret_cast<const float2*>(sums + column) : float2{};
        acc_o[i] = blend(pair.x, normalise(acc_o[i], norms[half])) * last_norm;
        acc_o[i + 1] = blend(pair.y, normalise(acc_o[i + 1], norms[half])) * last_norm;
      }
      norms[half] = last_norm != 0;
      if (is_last && exists && first == 0 && lane_index() % 4 == 0)
        Stores::store_final_lse(p, work, row, totals_[half]);
    }
    if (is_last) work.partial = Work::kWhole;
    return work;
  }

 private:
  ExpSum totals_[2] = {};
};

}  // namespace nk::attention
