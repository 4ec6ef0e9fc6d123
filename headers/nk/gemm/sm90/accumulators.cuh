// Where a Hopper consumer's accumulators lie in its tile.
#pragma once

#include "nk/primitives/sm90/wgmma.cuh"

namespace nk::gemm {

// A consumer warpgroup has one or two strips of 64 rows. All the first strips come before the
// second ones. With paired operands, the tile's right half or its lower half is the second product,
// so either way a value's partner is in the same thread, half of its values later.
template <class Traits, class Value = typename Traits::Functor::Accum>
struct TileAccumulators {
  using Strip = Accumulator<Traits::kTileN, Value>;
  static constexpr int kStripRows = Traits::kConsumers * kMmaRows;
  static constexpr int kStrips = Traits::kTileM / kStripRows;
  static constexpr int kSize = kStrips * Strip::kSize;
  static constexpr int kResults = Traits::Functor::kPaired ? kSize / 2 : kSize;
  static constexpr int kToPartner = kSize - kResults;

  Strip strips[kStrips];

  NK_DEVICE Value& operator[](int i) { return strips[i / Strip::kSize][i % Strip::kSize]; }
  NK_DEVICE Value operator[](int i) const { return strips[i / Strip::kSize][i % Strip::kSize]; }

  // Of the warp's 16 rows that hold value i.
  static NK_DEVICE int first_row(int warp, uint32_t i) {
    return warp * kWarpRows + i / Strip::kSize * kStripRows;
  }
  static NK_DEVICE int row(int warp, int i) { return first_row(warp, i) + Strip::row(i); }
  static NK_DEVICE int column(int i) { return Strip::column(i % Strip::kSize); }

  NK_DEVICE void pin() {
#pragma unroll
    for (Strip& strip : strips) strip.pin();
  }

  // As a partial result of split-K: a row-major matrix, less the rows that nothing will read.
  NK_DEVICE void store_partial(Value* partial, int warp, int rows) const {
    using Pair = AlignedArray<Value, 2>;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      Value* const to = partial + row(warp, i) * Traits::kTileN + column(i);
      // Copies, or the store would tie each value to a register bank, and slow the FP8 mainloop.
      const Pair pair = {(*this)[i] + 0, (*this)[i + 1] + 0};
      if (row(warp, i % kResults) < rows) *reinterpret_cast<Pair*>(to) = pair;
    }
  }
};

}  // namespace nk::gemm
