// Under batch invariance a tile's keys are split even if one block takes them all. That block then
// adds up the splits as it goes, in the combine kernel's arithmetic.
#pragma once

#include "nk/attention/common/epilogue.cuh"

namespace nk::attention {

// The sums so far wait in the room of one partial result, which has all of a tile's rows. Each
// thread reads only what it wrote, so they lie as in the registers, and move in whole lines.
template <class Traits>
class ChainedSplits {
  using Params = typename Traits::Params;
  using Stores = Epilogue<Traits>;
  using Sums = AlignedArray<float, 4>;  // a lane's, of a unit of eight columns
  static constexpr int kInFlight = 8;

 public:
  // Takes the columns from `first` on of a split's accumulators, with its rows' `lses` and `norms`.
  // After the last split it returns true, and leaves the tile's result in their place.
  template <class AccO>
  NK_DEVICE bool add(const Params& p, const Work& work, int first_row, int first, AccO& acc_o,
                     const ExpSum (&lses)[2], float (&norms)[2]) {
    if (work.split == 0) totals_[0] = totals_[1] = {-kInfinity, 0};
    const Blend blends[2] = {totals_[0].take_in(lses[0]), totals_[1].take_in(lses[1])};
    const uint64_t row = uint64_t(work.partial) * Traits::kTileM + first_row;
    Sums* const kept =
        reinterpret_cast<Sums*>(p.partial_o + row * p.head_dim_v + first * kWarpRows) +
        lane_index();
    const bool is_last = work.split + 1 == work.merged_splits;
    const int units = (p.head_dim_v - first) / 8;
    const int to_read = work.split > 0 ? units : 0, to_write = is_last ? 0 : units;
    Sums in_flight[kInFlight];
#pragma unroll
    for (int unit = -kInFlight; unit < AccO::kSize / 4; ++unit) {
      Sums& sums = in_flight[(unit + kInFlight) % kInFlight];
      if (unit >= 0) {
        float* const own = acc_o.values + 4 * unit;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          own[i] = blends[i / 2](sums.values[i], normalise(own[i], norms[i / 2]));
        if (unit < to_write) store_floats(kept + unit * kWarpSize, own);
      }
      const int next = unit + kInFlight;
      sums = {};
      if (next < AccO::kSize / 4 && next < to_read)
        load_floats(sums.values, kept + next * kWarpSize);
    }
    if (is_last) close(p, work, first_row, first == 0, acc_o, norms);
    return is_last;
  }

 private:
  // The sums are rounded before any scale of the result's, as in the combine kernel.
  template <class AccO>
  NK_DEVICE void close(const Params& p, const Work& work, int first_row, bool stores_lse,
                       AccO& acc_o, float (&norms)[2]) const {
    acc_o.scale_rows({totals_[0].norm(), totals_[1].norm()});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = Stores::own_row(p, work, first_row, half);
      norms[half] = totals_[half].weight != 0;
      if (stores_lse && lane_index() % 4 == 0 && Stores::exists(p, work, row))
        Stores::store_final_lse(p, work, row, totals_[half]);
    }
  }

  ExpSum totals_[2] = {};
};

}  // namespace nk::attention
