// Rows of a tile that are padding may hold NaN, which a weight of 0 would not hide.
#pragma once

#include "nk/attention/common/work.cuh"
#include "nk/primitives/sm90/tile.cuh"

namespace nk::attention {

// A warpgroup zeroes the rows outside [first, end), and meets at its own named barrier. Each
// consumer clears them all, so none waits for another.
template <class Tile>
NK_DEVICE void clear_rows_outside(uint32_t tile, int first, int end, int barrier) {
  constexpr int kUnitsPerRow = kSlabRowBytes / kUnitBytes;
  const int thread = threadIdx.x % kWarpgroupSize;
#pragma unroll 1
  for (int rows = 0; rows < Tile::kRows; rows += kWarpgroupSize / kUnitsPerRow) {
    const int row = rows + thread / kUnitsPerRow;
    if (row >= first && row < end) continue;
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      shared_at<uint4>(tile + slab * Tile::kSlabBytes + rows * kSlabRowBytes + thread * 16) = {};
    }
  }
  fence_async_proxy();
  NamedBarrier<kWarpgroupSize>{barrier}.sync();
}

// Those that no query of the sequence sees, in the tile from `key` on. TMA has zeroed those past
// the tensor.
template <class Traits, class Tile>
NK_DEVICE void clear_dead_values(const typename Traits::Params& p, const Work& work, int key,
                                 uint32_t tile, int barrier) {
  const Sequence& at = work.sequence;
  const int first = uniform(Traits::first_key(p, at, 0)) - key, end = uniform(at.len_kv) - key;
  if (first <= 0 && end >= min(Tile::kRows, p.seq_kv - key)) return;
  clear_rows_outside<Tile>(tile, first, end, barrier);
}

}  // namespace nk::attention
