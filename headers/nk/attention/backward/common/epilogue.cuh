// Writes a warp's 16 rows of a gradient straight from registers.
#pragma once

#include "nk/attention/backward/common/walk.cuh"
#include "nk/attention/common/store_row.cuh"
#include "nk/primitives/accumulator.cuh"

namespace nk::attention::backward {

template <class Traits>
class Epilogue {
  using Params = typename Traits::Params;

 public:
  // Those of a unit's own tile. `first_row` is the warp's, within the tile.
  static NK_DEVICE void store_outer(const Params& p, const Unit& unit, int first_row,
                                    const Accumulator<Traits::kWidthQk>& of_scores,
                                    const Accumulator<Traits::kWidthV>& of_values) {
    constexpr Gradient kOfScores = Traits::kOuter == kKeys ? kDk : kDq;
    const int row = unit.first + first_row;
    if constexpr (Traits::kWantsV) store<kDv>(p, unit.at, unit.group, row, 0, of_values);
    if constexpr (Traits::kNeedsDs) store<kOfScores>(p, unit.at, unit.group, row, 0, of_scores);
  }

  // Where several groups share a head of K or V, each writes its part in fp32, to be summed later.
  template <Gradient Which, int Width>
  static NK_DEVICE void store(const Params& p, const Segment& at, int head, int row, int column,
                              const Accumulator<Width>& sums) {
    if constexpr (Which != kDq) {
      if (p.is_partial[Which]) return store_as<float, Which>(p, at, head, row, column, sums);
    }
    store_as<typename Traits::Element, Which>(p, at, head, row, column, sums);
  }

 private:
  template <class To, Gradient Which, int Width>
  static NK_DEVICE void store_as(const Params& p, const Segment& at, int head, int row, int column,
                                 const Accumulator<Width>& sums) {
    float factor = Which == kDv ? 1 : p.scale;
    if constexpr (Traits::kHasDropout) factor = __fdividef(factor, p.keep_share);
    const int room = at.room[Which == kDq ? kQueries : kKeys];
    const int columns = p.head_dims[Which == kDv ? kValues : kScores] - column;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + sums.row(2 * half);
      store_row<Width>(gradient_row<To>(p, Which, at, head, own) + column, columns, own < room,
                       sums.values + 2 * half, true, factor);
    }
  }
};

}  // namespace nk::attention::backward
