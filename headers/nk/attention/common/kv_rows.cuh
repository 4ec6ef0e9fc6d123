// Where a row of K or V lies in global memory, how a misaligned one is copied, and how one of FP8
// is widened.
#pragma once

#include "nk/primitives/numeric.cuh"
#include "nk/primitives/shared.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::attention {

enum Side { kKeys, kValues };

// Keys count from the start of the tensor, or of a sequence's pages.
struct KeyPlace {
  int first, end, head, b;
};

// Without pages, a batch entry counts as one. Rows of a page outside the tensor read as zeros.
struct PagedRow {
  static constexpr int kNoPage = -1;
  int page, within;
};

// Past the sequence's end the table is not followed.
template <bool IsPaged, class Entry = int, class Params>
NK_DEVICE PagedRow find_page(const Params& p, KeyPlace at, int key) {
  if (key >= at.end) return {PagedRow::kNoPage, 0};
  if constexpr (IsPaged) {
    const int index = __umulhi(key << 4, p.page_reciprocal) >> p.page_shift;  // key < 2^28
    const Entry* const table = p.page_table;
    return {table[at.b * p.table_strides[0] + index * p.table_strides[1]],
            key - index * p.page_size};
  }
  return {at.b, key};
}

// Null if there is no such row.
template <Side Which, class Params>
NK_DEVICE const char* row_address(const Params& p, PagedRow row, uint32_t head) {
  const int64_t* const strides = p.kv_strides + 4 * Which;
  const uint32_t page = row.page, within = row.within;
  return page < p.pages ? p.kv[Which] + page * strides[0] + head * strides[1] + within * strides[2]
                        : nullptr;
}

template <class Traits, Side Which>
NK_DEVICE const char* find_row(const typename Traits::Params& p, KeyPlace at, int key) {
  return row_address<Which>(p, find_page<Traits::kIsPaged>(p, at, key), at.head);
}

// The 16 bytes from `byte` on, of a row that may have any alignment and any stride. What the row
// lacks becomes zero. This is slow, but it spares a copy of the whole pool.
template <class Traits, Side Which>
NK_DEVICE void copy_misaligned_unit(const typename Traits::Params& p, uint32_t to, const char* row,
                                    int byte) {
  using Stored = typename Traits::Stored;
  const int left = row ? p.row_bytes[Which] - byte : 0;
  if (p.kv_alignment == sizeof(uint32_t)) {
#pragma unroll
    for (int i = 0; i < kUnitBytes; i += sizeof(uint32_t)) {
      copy_word_or_zeros(to + i, row + byte + i, i < left);
    }
    return;
  }
  const int64_t stride = p.kv_strides[4 * Which + 3];
  row += byte / int(sizeof(Stored)) * stride;
#pragma unroll 4
  for (int i = 0; i < kUnitBytes; i += sizeof(Stored), row += stride) {
    shared_at<Stored>(to + i) = i < left ? *reinterpret_cast<const Stored*>(row) : Stored{};
  }
}

// A unit of FP8 was copied to where its first half belongs, at `at + further`.
template <class Traits>
NK_DEVICE void store_widened(uint4 unit, uint32_t at, int further = 0) {
  const auto widen = widen_words<typename Traits::Element, typename Traits::Stored>;
  shared_at<uint4>(at + further) = widen(unit.x, unit.y);
  shared_at<uint4>((at ^ kUnitBytes) + further) = widen(unit.z, unit.w);
}

}  // namespace nk::attention
