// Lays V out for FP8 wgmma, which wants the summed axis contiguous: (B, H, channel, key).
#pragma once

#include "nk/attention/common/lengths.cuh"
#include "nk/primitives/global.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

// Of every 16 keys, a lane's scores are for keys 2t, 2t + 1, 2t + 8 and 2t + 9, but an FP8 MMA
// takes its weights to be for 4t to 4t + 3. Storing the keys in the first order spares the mainloop
// a shuffle. Keys that no query of the sequence sees become zeros, since they may hold NaN.
//
// A lane transposes 16 keys by 8 channels, and a warp 128 by 32, so both sides move whole sectors.
template <class Params>
NK_DEVICE void transpose_v(const Params& p) {
  constexpr int kKeys = 16, kChannels = 8, kLanesAcross = 4, kLanesDown = kWarpSize / kLanesAcross;
  const uint64_t warps = gridDim.x * (blockDim.x / kWarpSize);
  wait_for_previous_kernel();
  let_next_kernel_start();

  for (uint64_t tile = blockIdx.x * (blockDim.x / kWarpSize) + warp_index(); tile < p.tiles;
       tile += warps) {
    const uint64_t line = tile / p.tiles_across, matrix = line / p.tiles_down;
    const int channel =
        (tile % p.tiles_across * kLanesAcross + lane_index() % kLanesAcross) * kChannels;
    const int key = (line % p.tiles_down * kLanesDown + lane_index() / kLanesAcross) * kKeys;
    const Sequence at = read_sequence(p, matrix / p.heads, matrix % p.heads, p.seq_q, p.seq_kv);
    const int first = max(at.start_kv, at.delta - p.left), end = at.len_kv;
    const bool is_read = key + kKeys > first - p.overhang && key < min(end + p.overhang, p.seq_kv);
    if (!is_read || channel >= p.head_dim_v) continue;

    const uint8_t* const from = p.from + at.b * p.from_strides[0] + at.h * p.from_strides[1] +
                                key * p.from_strides[2] + channel;
    uint2 rows[kKeys] = {};
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      if (key + i >= first && key + i < end) {
        rows[i] = *reinterpret_cast<const uint2*>(from + i * p.from_strides[2]);
      }
    }

    uint8_t* const to = p.to + at.b * p.to_strides[0] + at.h * p.to_strides[1] + key;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (channel + c >= p.head_dim_v) break;
      // Two channels of two keys, so that neighbouring channels share the work.
      const auto interleave = [&](int i) {
        const uint32_t select = c % 4 < 2 ? 0x5140 : 0x7362;
        return c < 4 ? __byte_perm(rows[i].x, rows[i + 1].x, select)
                     : __byte_perm(rows[i].y, rows[i + 1].y, select);
      };
      uint32_t words[4];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        words[t] = __byte_perm(interleave(2 * t), interleave(2 * t + 8), c % 2 ? 0x7632 : 0x5410);
      }
      store_16_bytes(to + (channel + c) * p.to_strides[2], words);
    }
  }
}

}  // namespace nk::attention
