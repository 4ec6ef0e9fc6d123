// Reads a batch entry's lengths, which live on the device.
#pragma once

#include "nk/attention/work.cuh"
#include "nk/primitives/base.cuh"

namespace nk::attention {

template <class Params>
NK_DEVICE Sequence read_sequence(const Params& p, int b, int h) {
  const auto length = [&](const char* lengths, int which, int absent, int most) -> int {
    if (!lengths) return absent;
    const char* own = lengths + b * p.length_strides[which];
    const int64_t given = p.length_bytes[which] == 8 ? *reinterpret_cast<const int64_t*>(own)
                                                     : *reinterpret_cast<const int*>(own);
    return given < 0 ? 0 : given > most ? most : given;
  };
  const int len_q = length(p.seq_len_q, 0, p.seq_q, p.seq_q);
  const int len_kv = length(p.seq_len_kv, 1, p.seq_kv, p.seq_kv);
  const int start_kv = length(p.start_kv, 2, 0, p.seq_kv);
  return {b, h, p.bottom_right ? len_kv - len_q : 0, len_q, len_kv, start_kv};
}

}  // namespace nk::attention
