// Stores a tile straight from registers, with any strides. It suits a result that is small beside
// its operands.
#pragma once

#include "nk/gemm/coordinates.cuh"
#include "nk/gemm/hopper_operands.cuh"

namespace nk::gemm {

template <class Traits>
class DirectEpilogue {
  using Params = typename Traits::Params;
  using Result = typename Traits::Result;
  using Operands = HopperOperands<Traits>;
  using Stages = typename Operands::Stages;
  using Sums = typename Operands::Sums;

 public:
  static constexpr int kSharedBytes = 0;

  static NK_DEVICE void prefetch_maps(const Params&) {}
  static NK_DEVICE void load_c(const Params&, Stages&, TileOrigin) {}
  NK_DEVICE void store_one_held() {}
  NK_DEVICE void close() {}

  NK_DEVICE DirectEpilogue(const Params& p, uint32_t, int warp)
      : p_(p), first_row_(Operands::first_row(warp)) {}

  NK_DEVICE void finish(Sums& sums, Stages&, TileOrigin tile) {
    const int g = tile.outer_batch * p_.inner_batches + tile.inner_batch;
    // All of c is read first. It may be d itself, so a load could not pass a store.
    if (p_.has_c) {
      visit(sums, tile, p_.c, p_.c_strides, [&](float& sum, const Result& c, int, int) {
        sum = fmaf(p_.alpha, sum, p_.beta * to_float(c));
      });
    }
    const float alpha = p_.has_c ? 1 : p_.alpha;
    visit(sums, tile, p_.d, p_.d_strides, [&](float sum, Result& d, int row, int column) {
      const Coordinates at = {g, p_.transposed ? column : row, p_.transposed ? row : column};
      d = round_to<Result>(Traits::epilogue(p_, alpha * sum, at));
    });
  }

 private:
  template <class Element, class Visitor>
  NK_DEVICE void visit(Sums& sums, TileOrigin tile, Element* tensor, const int64_t (&strides)[4],
                       Visitor visitor) const {
    tensor += tile.outer_batch * strides[0] + tile.inner_batch * strides[1];
#pragma unroll
    for (int strip = 0; strip < Operands::kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < sums[strip].kSize; ++i) {
        const int row = tile.row + first_row_ + strip * kMmaRows + sums[strip].row(i);
        const int column = tile.column + sums[strip].column(i);
        if (row < p_.rows && column < p_.columns) {
          visitor(sums[strip][i], tensor[row * strides[2] + column * strides[3]], row, column);
        }
      }
    }
  }

  const Params& p_;
  int first_row_;  // of this warp, within the tile
};

}  // namespace nk::gemm
