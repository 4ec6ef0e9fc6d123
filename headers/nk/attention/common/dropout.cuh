// Dropout's mask, which is drawn again wherever it is needed and never stored.
#pragma once

#include "nk/primitives/accumulator.cuh"

namespace nk::attention {

// Philox2x32 (Salmon et al., 2011). Its authors know of no statistical flaw from 6 rounds on.
template <int Rounds>
NK_DEVICE uint2 philox(uint2 counter, uint32_t key) {
#pragma unroll
  for (int round = 0; round < Rounds; ++round, key += 0x9e3779b9) {
    const uint64_t product = uint64_t{0xd256d193} * counter.x;
    counter = {uint32_t(product >> 32) ^ key ^ counter.y, uint32_t(product)};
  }
  return counter;
}

// Where a head's scores start in the plane of counters.
template <class Params>
NK_DEVICE uint2 dropout_origin(const Params& p, int b, int h) {
  const uint64_t seed = p.seed ? p.seed[0] : p.seed_value;
  const uint64_t offset = p.seed ? p.seed[p.seed_stride] : 0;
  uint2 origin = philox<10>({uint32_t(seed), uint32_t(seed >> 32)}, offset);
  origin = philox<10>(origin, offset >> 32);
  return philox<10>({origin.x ^ b, origin.y ^ h}, 0);
}

// Calls `use(index, is_kept)` for each of a thread's scores in its warp's 16 rows. `row` and
// `column` are the warp's first, and multiples of 16.
//
// One draw gives 16 bits each to queries i and i + 8 on keys j and j + 8. A thread holds all four
// of those whether its rows are queries or keys, so neither orientation wastes a bit.
template <int Columns, bool RowsAreKeys, class Use>
NK_DEVICE void draw_dropout(uint2 origin, uint32_t threshold, int row, int column, Use use) {
  using Scores = Accumulator<Columns>;
#pragma unroll
  for (int draw = 0; draw < Scores::kSize / 4; ++draw) {
    const int first = draw / 2 * 8 + draw % 2;
    const uint32_t down = row + Scores::row(first), across = column + Scores::column(first);
    const uint2 at = RowsAreKeys ? uint2{across, down} : uint2{down, across};
    const uint2 bits = philox<7>({origin.x + at.x, origin.y + at.y}, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_lower = i % 2, is_right = i / 2;
      const uint32_t word = (RowsAreKeys ? is_right : is_lower) ? bits.y : bits.x;
      const bool is_later_key = RowsAreKeys ? is_lower : is_right;
      use(first + 2 * i, (is_later_key ? word : word << 16) >= threshold << 16);
    }
  }
}

}  // namespace nk::attention
