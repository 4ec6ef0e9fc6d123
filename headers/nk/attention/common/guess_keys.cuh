// Which keys a decoding block should bring into L2, while it waits for the kernel before it.
#pragma once

#include "nk/attention/common/kv_rows.cuh"

namespace nk::attention {

// A block's first keys, and its first head of queries, if the sequences are split alike. Earlier
// kernels may still be writing the lengths and the page table. A stale value only makes a poor
// guess, and is read past L1 so that no later load sees it.
template <int TileKeys, class Params>
NK_DEVICE KeyPlace guess_keys(const Params& p, uint32_t block) {
  const uint32_t splits = p.guessed_splits, group = block / splits;
  if (group >= p.prefetched_groups) return {};
  const int b = group / p.groups, h = group % p.groups * p.group_heads;
  int end = p.seq_kv;
  if (p.seq_len_kv) {  // of an int64, the low half will do
    const char* const own = p.seq_len_kv + b * p.length_strides[1];
    end = max(0, min(*reinterpret_cast<const volatile int*>(own), end));
  }
  const int first = max(end - p.seq_q - p.left, 0) & -p.key_alignment;
  const auto start = [&](uint32_t split) -> int {
    return first + divide_up(end - first, TileKeys) * split / splits * TileKeys;
  };
  return {start(block % splits), min(start(block % splits + 1), end), h, b};
}

}  // namespace nk::attention
