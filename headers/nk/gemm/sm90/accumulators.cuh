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
  static constexpr int kResultStrips = 2 * kResults / Traits::tile_shape().tile_columns;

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

  // If a pair's columns alternate, this moves the even ones to the left half of the tile, and the
  // odd ones to the right. Of 8 columns of one product, lane t of a quad starts with t and t + 4,
  // and ends with 2t and 2t + 1. In each of two shuffles, every lane sends one and gets one.
  NK_DEVICE void deinterleave() {
    const TileAccumulators mixed = *this;
    const int t = lane_index() % 4, source = t % 2 * 2 + t / 2;
#pragma unroll
    for (int i = 0; i < kResults; i += 2) {
#pragma unroll
      for (int product = 0; product < 2; ++product) {
        const int from = i / 4 * 8 + i % 4 + product, to = i + product * kToPartner;
        const Value near = mixed[from], far = mixed[from + 4];
        const Value x = __shfl_sync(kAllLanes, t % 2 ? far : near, source, 4);
        const Value y = __shfl_sync(kAllLanes, t % 2 ? near : far, source ^ 1, 4);
        (*this)[to] = t < 2 ? x : y;
        (*this)[to + 1] = t < 2 ? y : x;
      }
    }
  }

  // As a partial result of split-K: a row-major matrix, less the rows that nothing will read.
  NK_DEVICE void store_partial(Value* partial, int warp, int rows) const {
    using Pair = AlignedArray<Value, 2>;
#pragma unroll
    for (int own_row = 0; own_row < 2 * kStrips; ++own_row) {
      const int first = own_row / 2 * Strip::kSize + own_row % 2 * 2;
      if (row(warp, first % kResults) >= rows) continue;
      Value* const to = partial + row(warp, first) * Traits::kTileN;
#pragma unroll
      for (int i = first; i < first + Strip::kSize; i += 4) {
        // Copies, or the store would tie each value to a register bank, and slow the FP8 mainloop.
        *reinterpret_cast<Pair*>(to + column(i)) = {(*this)[i] + 0, (*this)[i + 1] + 0};
      }
    }
  }
};

}  // namespace nk::gemm
