// Stores a warp's transposed accumulators by TMA, so that they leave under the next tile's MMAs.
#pragma once

#include "nk/gemm/common/epilogue_op.cuh"
#include "nk/primitives/shared.cuh"
#include "nk/primitives/sm90/tma.cuh"

namespace nk::gemm {

// For one result of 16 bits, with no addend. A warp's buffer holds all or half of its results, in
// rows of 32 or 64 bytes with the swizzle of that width.
template <class Traits, class Accums>
class TransposingEpilogue {
  using Params = typename Traits::Params;
  using Op = EpilogueOp<typename Traits::Functor>;
  using Strip = typename Accums::Strip;
  static constexpr int kProducts = Accums::kProducts, kStrips = Accums::kStrips / kProducts;
  static constexpr int kRowBytes = Accums::kResultColumns * 2;

 public:
  static constexpr int kRoundRows = Traits::kStoredRows, kWarpBytes = kRoundRows * kRowBytes;

  // TMA stops at the end of the matrix, but not at the end of a group.
  static NK_DEVICE bool can_store(const Params& p, const Tile& tile) {
    const bool is_whole = tile.row + Accums::kRows <= tile.end_row || tile.end_row == p.rows;
    return p.has_d_map && is_whole && !tile.is_padding;
  }

  static NK_DEVICE void store(const Params& p, Accums& accums, const Tile& tile, uint32_t buffer,
                              int warp) {
    if (p.alpha != 1) {
#pragma unroll
      for (Strip& strip : accums.strips) {
#pragma unroll
        for (float& sum : strip.values) sum = Op::scaled(p, sum);
      }
    }
    // All results are made first, since a load of an input cannot pass a store.
    const int column = tile.column + Accums::first_column(warp);
    uint32_t pairs[kStrips][Strip::kSize / 2];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Strip* const products = accums.strips + strip * kProducts;
      const auto value = [&](int i) {
        return Op::values(p, products[0][i], products[kProducts - 1][i], tile,
                          tile.row + Strip::column(i), column + strip * kWarpRows + Strip::row(i))
            .matrices.first;
      };
#pragma unroll
      for (int i = 0; i < Strip::kSize; i += 2) {
        using Result = ElementOf<typename Op::Matrices, Index<0>>;
        pairs[strip][i / 2] = pack<Result>(value(i), value(i + 1));
      }
    }
#pragma unroll
    for (int first = 0; first < Accums::kRows; first += kRoundRows) {
      if (first) await_buffer();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
        for (int row = 0; row < kRoundRows; row += 16) {
          store_transposed_matrices(buffer + row * kRowBytes + own_offset(strip),
                                    pairs[strip] + (first + row) / 4);
        }
      }
      fence_async_proxy();
      __syncwarp();
      if (elect_one())
        tma_store(p.d_map, {column, tile.row + first, tile.inner_batch, tile.outer_batch}, buffer);
    }
  }

  // Before the buffer is used again, or the block ends.
  static NK_DEVICE void await_buffer() {
    tma_store_wait<0>();
    __syncwarp();
  }

 private:
  // The address that this lane supplies, within 16 rows.
  static NK_DEVICE uint32_t own_offset(int strip) {
    const uint32_t lane = lane_index(), row = lane / 16 * 8 + lane % 8;
    const uint32_t plain = row * kRowBytes + (2 * strip + lane / 8 % 2) * kUnitBytes;
    return plain ^ plain / kSlabRowBytes * kUnitBytes % kRowBytes;
  }
};

}  // namespace nk::gemm
