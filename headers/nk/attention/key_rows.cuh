// Where a row of K or V lies in global memory.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk::attention {

enum Side { kKeys, kValues };

// Keys count from the start of the tensor, or of a sequence's pages.
struct KeyPlace {
  int first, end, head, b;
};

// Past the sequence's end the table is not followed, and the page is one outside the pool.
template <class Params>
NK_DEVICE int find_page(const Params& p, KeyPlace at, int key) {
  if (key >= at.end) return -1;
  return p.page_table[at.b * p.table_strides[0] + (key >> p.page_shift) * p.table_strides[1]];
}

constexpr int64_t kAbsent = 1;  // in place of a row's offset, which is a multiple of 16

template <class Traits, Side Which>
NK_DEVICE int64_t find_row(const typename Traits::Params& p, KeyPlace at, int key) {
  const int64_t* const strides = p.kv_strides + 3 * Which;
  if constexpr (Traits::kIsPaged) {
    const uint32_t page = find_page(p, at, key), within = key & (1 << p.page_shift) - 1;
    return page < p.pages ? page * strides[0] + at.head * strides[1] + within * strides[2]
                          : kAbsent;
  }
  return key < at.end ? at.b * strides[0] + at.head * strides[1] + key * strides[2] : kAbsent;
}

}  // namespace nk::attention
