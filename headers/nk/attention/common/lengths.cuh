// Reads a batch entry's lengths, which live on the device. They are read past L1, since the decode
// kernel first looks at them while the kernel before it may still be writing them.
#pragma once

#include "nk/attention/common/work.cuh"
#include "nk/primitives/base.cuh"

namespace nk::attention {

// The entry has room for so many `queries` and `keys`.
template <class Params>
NK_DEVICE Sequence read_sequence(const Params& p, int b, int h, int queries, int keys) {
  const auto length = [&](const char* lengths, int which, int absent, int most) -> int {
    if (!lengths) return absent;
    const char* own = lengths + b * p.length_strides[which];
    const int64_t given = p.length_bytes[which] == 8
                              ? *reinterpret_cast<const volatile int64_t*>(own)
                              : *reinterpret_cast<const volatile int*>(own);
    return given < 0 ? 0 : given > most ? most : given;
  };
  const int len_q = length(p.seq_len_q, 0, queries, queries);
  const int len_kv = length(p.seq_len_kv, 1, keys, keys);
  const int start_kv = length(p.start_kv, 2, 0, keys);
  return {b, h, p.bottom_right ? len_kv - len_q : 0, len_q, len_kv, start_kv};
}

}  // namespace nk::attention
