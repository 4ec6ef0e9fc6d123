// Stores a tile straight from registers. It suits a result that costs little beside its MMAs.
#pragma once

#include "nk/gemm/common/epilogue_op.cuh"
#include "nk/gemm/sm90/operands.cuh"

namespace nk::gemm {

template <class Traits>
class DirectEpilogue {
  using Params = typename Traits::Params;
  using Op = EpilogueOp<typename Traits::Functor>;
  using Stages = typename HopperOperands<Traits>::Stages;
  using Accums = TileAccumulators<Traits>;
  static_assert(!Traits::kRuntimeWidth, "every column of the widest tile is stored");

  // Results are made a batch at a time, since a load of c or of an input cannot pass a store.
  static constexpr int kBatch = Accums::kResults < 16 ? Accums::kResults : 16;

 public:
  static constexpr int kSharedBytes = 0;

  static NK_DEVICE void prefetch_maps(const Params&) {}
  static NK_DEVICE void load_c(const Params&, Stages&, Tile) {}
  NK_DEVICE void store_held(const Tile&, bool) {}
  NK_DEVICE void skip() {}
  NK_DEVICE void close(const Tile&) {}

  NK_DEVICE DirectEpilogue(const Params& p, uint32_t, int warp) : p_(p), warp_(warp) {}

  NK_DEVICE void finish(const Accums& accums, Stages&, Tile tile) {
#pragma unroll
    for (int first = 0; first < Accums::kResults; first += kBatch) {
      typename Op::Addend addends[kBatch] = {};
      if (p_.has_c) {
        visit(tile, first, p_.c, p_.c_strides, [&](int i, auto& c) { addends[i] = c; });
      }
      typename Op::Result results[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) results[i] = result(accums, tile, first + i, addends[i]);
      visit(tile, first, p_.d, p_.d_strides, [&](int i, auto& d) { d = results[i]; });
    }
  }

 private:
  NK_DEVICE auto result(const Accums& accums, Tile tile, int i, typename Op::Addend c) const {
    const auto acc = [&](auto sum) {
      return p_.has_c ? Op::scaled(p_, sum, c) : Op::scaled(p_, sum);
    };
    const auto value = Op::value(p_, acc(accums[i]), acc(accums[i + Accums::kToPartner]), tile,
                                 tile.row + Accums::row(warp_, i), tile.column + Accums::column(i));
    return round_to<typename Op::Result>(tile.is_padding ? 0 : value);
  }

  template <class Element, class Visitor>
  NK_DEVICE void visit(Tile tile, int first, Element* tensor, const int64_t (&strides)[4],
                       Visitor visitor) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = tile.row + Accums::row(warp_, first + i);
      const int column = tile.column + Accums::column(first + i);
      if (row < tile.end_row && column < p_.columns) {
        visitor(i, *Op::locate(tensor, strides, tile, row, column));
      }
    }
  }

  const Params& p_;
  int warp_;
};

}  // namespace nk::gemm
