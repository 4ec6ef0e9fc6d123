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

  using Matrices = typename Op::Matrices;

  // Results are made a batch at a time, since a load of c or of an input cannot pass a store.
  static constexpr int kBatch = Traits::tile_shape().tile_columns < 32 ? 8 : 16;
  template <class Element>
  using Batch = Accumulator<2 * kBatch, Element>;

 public:
  static constexpr int kSharedBytes = 0;

  static NK_DEVICE void prefetch_maps(const Params&) {}
  static NK_DEVICE void load_inputs(const Params&, Stages&, const Tile&) {}
  NK_DEVICE void store_held(const Tile&, bool) {}
  NK_DEVICE void prefetch_vectors(const Tile&) const {}
  NK_DEVICE void skip() {}
  NK_DEVICE void close(const Tile&) {}

  NK_DEVICE DirectEpilogue(const Params& p, uint32_t, int warp) : p_(p), warp_(warp) {}

  NK_DEVICE void finish(const Accums& accums, Stages&, Tile tile) {
#pragma unroll
    for (int first = 0; first < Accums::kResults; first += kBatch) {
      typename Op::Addend addends[kBatch] = {};
      if (p_.has_c) {
        visit(tile, first,
              [&](int i, int row, int column) { addends[i] = Op::read_c(p_, tile, row, column); });
      }
      typename Matrices::template Each<Batch> results;
      FragmentReducer<typename Traits::Functor, 2 * kBatch> reducer;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto found = values(accums, tile, first + i, addends[i]);
        for_each_index<Matrices::kSize>([&](auto matrix) {
          using Result = ElementOf<Matrices, decltype(matrix)>;
          results[matrix][i] = round_to<Result>(tile.is_padding ? 0 : found.matrices[matrix]);
        });
        reducer.set(i, found.terms);
      }
      visit(tile, first, [&](int i, int row, int column) {
        for_each_index<Matrices::kSize>(
            [&](auto matrix) { *Op::locate(p_, matrix, tile, row, column) = results[matrix][i]; });
      });
      reducer.reduce(p_, tile, tile.row + Accums::first_row(warp_, first),
                     tile.column + first % Accums::Strip::kSize * 2);
    }
  }

 private:
  NK_DEVICE auto values(const Accums& accums, Tile tile, int i, typename Op::Addend c) const {
    const auto acc = [&](auto sum) {
      return p_.has_c ? Op::scaled(p_, sum, c) : Op::scaled(p_, sum);
    };
    return Op::values(p_, acc(accums[i]), acc(accums[i + Accums::kToPartner]), tile,
                      tile.row + Accums::row(warp_, i), tile.column + Accums::column(i));
  }

  // Those of a batch that lie within the result.
  template <class Visitor>
  NK_DEVICE void visit(Tile tile, int first, Visitor visitor) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = tile.row + Accums::row(warp_, first + i);
      const int column = tile.column + Accums::column(first + i);
      if (row < tile.end_row && column < p_.columns) visitor(i, row, column);
    }
  }

  const Params& p_;
  int warp_;
};

}  // namespace nk::gemm
