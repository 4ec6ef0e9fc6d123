// Where a row of K or V lies in global memory, and how one of FP8 is widened once it is copied.
#pragma once

#include "nk/primitives/numeric.cuh"
#include "nk/primitives/shared.cuh"

namespace nk::attention {

enum Side { kKeys, kValues };

// Keys count from the start of the tensor, or of a sequence's pages.
struct KeyPlace {
  int first, end, head, b;
};

// Past the sequence's end the table is not followed, and the page is one outside the pool.
template <class Entry = int, class Params>
NK_DEVICE int find_page(const Params& p, KeyPlace at, int key) {
  if (key >= at.end) return -1;
  const Entry* const table = p.page_table;
  return table[at.b * p.table_strides[0] + (key >> p.page_shift) * p.table_strides[1]];
}

template <class Params>
NK_DEVICE int row_in_page(const Params& p, int key) {
  return key & (1 << p.page_shift) - 1;
}

// Each lane of a warp takes a run of a tile's keys that lies within one page, if any is left.
struct PagedRun {
  int row, page, within;  // in the tile, in the pool, and in the page

  template <int TileRows, class Entry = int, class Params>
  static NK_DEVICE PagedRun find(const Params& p, KeyPlace at) {
    const int row = lane_index() * p.key_alignment, key = at.first + row;
    return {row, row < TileRows ? find_page<Entry>(p, at, key) : -1, row_in_page(p, key)};
  }
};

constexpr int64_t kAbsent = 1;  // in place of a row's offset, which is a multiple of 16

template <class Traits, Side Which>
NK_DEVICE int64_t find_row(const typename Traits::Params& p, KeyPlace at, int key) {
  const int64_t* const strides = p.kv_strides + 3 * Which;
  if constexpr (Traits::kIsPaged) {
    const uint32_t page = find_page(p, at, key), within = row_in_page(p, key);
    return page < p.pages ? page * strides[0] + at.head * strides[1] + within * strides[2]
                          : kAbsent;
  }
  return key < at.end ? at.b * strides[0] + at.head * strides[1] + key * strides[2] : kAbsent;
}

// A unit of FP8 was copied to where its first half belongs, at `at + further`.
template <class Traits>
NK_DEVICE void store_widened(uint4 unit, uint32_t at, int further = 0) {
  const auto widen = widen_words<typename Traits::Element, typename Traits::Stored>;
  shared_at<uint4>(at + further) = widen(unit.x, unit.y);
  shared_at<uint4>((at ^ kUnitBytes) + further) = widen(unit.z, unit.w);
}

}  // namespace nk::attention
