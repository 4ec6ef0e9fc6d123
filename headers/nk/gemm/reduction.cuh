// The second kernel of a split-K GEMM: adds up each tile's parts in order, and finishes them.
#pragma once

#include "nk/gemm/outcome.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

// A part is a row-major matrix of sums. With paired operands it holds both products, `pair_offset`
// apart. A thread takes one vector of a row.
template <class Functor>
NK_DEVICE void add_up_parts(const typename Functor::Params& p) {
  using Out = Outcome<Functor>;
  using Sum = typename Out::Sum;
  constexpr int kWidth = 16 / sizeof(Sum), kProducts = Functor::kPaired ? 2 : 1;
  struct alignas(16) Vector {
    Sum sums[kWidth];
  };
  let_next_kernel_start();

  const PatchShape shape = {p.patch[0], p.patch[1], p.patch[2], p.patch[3]};
  const uint32_t slot = blockIdx.x, vector = blockIdx.y * blockDim.x + threadIdx.x;
  const Tile tile =
      find_tile(p, shape, p.whole_patches + slot / shape.blocks(), slot % shape.blocks());
  const int down = vector * kWidth / shape.tile_columns;
  const int across = vector * kWidth % shape.tile_columns;
  const int row = tile.row + down, column = tile.column + across;
  wait_for_previous_kernel();
  if (down >= shape.tile_rows || row >= p.rows || column >= p.columns) return;

  const Sum* from = p.parts + slot * p.part_size + down * p.part_columns + across;
  Vector totals[kProducts] = {};
  // Loads go out in batches, since each takes as long as a hundred additions.
  constexpr int kBatch = 16 / kProducts;
#pragma unroll 1
  for (int first = 0; first < p.splits; first += kBatch) {
    Vector parts[kBatch][kProducts];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, from += gridDim.x * p.part_size) {
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        const auto at = reinterpret_cast<const Vector*>(from + product * p.pair_offset);
        parts[i][product] = first + i < p.splits ? *at : Vector{};
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch * kProducts * kWidth; ++i) {
      const int product = i / kWidth % kProducts;
      totals[product].sums[i % kWidth] += parts[i / kWidth / kProducts][product].sums[i % kWidth];
    }
  }

  typename Out::Result results[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const bool adds_c = p.has_c && column + i < p.columns;
    const auto acc = [&](Sum sum) {
      return adds_c ? Out::scaled(p, sum, *Out::locate(p.c, p.c_strides, tile, row, column + i))
                    : Out::scaled(p, sum);
    };
    results[i] = round_to<typename Out::Result>(Out::value(
        p, acc(totals[0].sums[i]), acc(totals[kProducts - 1].sums[i]), tile, row, column + i));
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (column + i < p.columns) *Out::locate(p.d, p.d_strides, tile, row, column + i) = results[i];
  }
}

}  // namespace nk::gemm
