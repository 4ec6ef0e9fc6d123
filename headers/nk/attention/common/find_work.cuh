// What both schedulers work out for a tile of queries.
#pragma once

#include "nk/attention/common/dropout.cuh"
#include "nk/attention/common/rows.cuh"
#include "nk/primitives/warp.cuh"
#include "nk/quantize/scales.cuh"

namespace nk::attention {

template <class Params>
NK_DEVICE HeadScales read_head_scales(const Params& p, const Sequence& at) {
  const auto read = [&](const char* scales, int which, uint32_t head) {
    const int64_t offset = at.b * p.scale_batch_strides[which] + head * p.scale_head_strides[which];
    return read_scale<true>(scales + offset, p.scale_bytes[which]);  // as the lengths are
  };
  return {p.scale * read(p.q_scales, 0, at.h) * read(p.k_scales, 1, at.h / p.heads_per_k),
          read(p.v_scales, 2, at.h / p.heads_per_v), __fdividef(1, read(p.out_scales, 3, at.h))};
}

// `tile` counts through the batch, for one group of heads.
template <class Traits, class Params>
NK_DEVICE void find_work(const Params& p, Work& work, const Sequence& at, int first_query,
                         uint32_t tile, uint32_t group) {
  work.sequence = at;
  work.first_query = first_query;
  if constexpr (Traits::kBlockSparse) {
    const int64_t index = int64_t{tile} * p.listed_groups + (p.listed_groups > 1 ? group : 0);
    const int* const list = p.block_lists + index * p.block_list_stride;
    work.keys = {0, list[0] * Traits::kTileN};
    work.block_list = list + 1;
  } else {
    const int last = min(first_query + Rows<Traits>::tile_queries(p), at.len_q) - 1;
    KeyRange keys = {Traits::first_key(p, at, first_query), Traits::end_key(p, at, last)};
    if (last < first_query || keys.empty()) keys = {};
    // Where they can, tiles count from the first real key, so that left padding changes no bit.
    constexpr bool kSkipsPadding = Traits::kSplitKv && !Traits::kIsPaged && !Traits::kHasDropout;
    const int origin = kSkipsPadding && !keys.empty() ? at.start_kv : 0;
    work.keys = {origin + (keys.first - origin & -p.key_alignment), keys.end};
    work.unmasked = {Traits::first_key(p, at, last), Traits::end_key(p, at, first_query)};
  }
  if constexpr (Traits::kHasScales) work.scales = read_head_scales(p, at);
  if constexpr (Traits::kHasDropout) work.dropout_origin = dropout_origin(p, at.b, at.h);
}

}  // namespace nk::attention
