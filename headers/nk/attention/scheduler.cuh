// Deals tiles of queries to a persistent grid. A whole warp runs this.
#pragma once

#include "nk/attention/lengths.cuh"
#include "nk/quantize/scales.cuh"

namespace nk::attention {

// Heads are taken in sections whose keys and values fit in L2 together. Within a section the last
// queries come first, because under a causal mask they take longest. Where tiles differ in length,
// blocks claim them from a counter; otherwise they take turns.
template <class Traits>
class Scheduler {
  using Params = typename Traits::Params;
  static constexpr int kKeyAlignment = 16;  // a staged tile's columns must start on 16 bytes

 public:
  NK_DEVICE explicit Scheduler(const Params& p) : p_(p), tile_(blockIdx.x) {}

  NK_DEVICE bool has_tile() const { return tile_ < p_.tiles; }

  NK_DEVICE void advance() {
    if (p_.claimed) {
      tile_ = uniform(lane_index() == 0 ? atomicAdd(p_.claimed, 1) : 0);
    }
    tile_ += gridDim.x;
  }

  NK_DEVICE Work work() const {
    // The odd heads come first, so that the last section is long enough to even out the blocks.
    const uint32_t odd_tiles = p_.odd_heads * p_.query_tiles;
    const bool odd = tile_ < odd_tiles;
    const uint32_t width = odd ? p_.odd_heads : p_.section_heads;
    const uint32_t per_section = width * p_.query_tiles, index = odd ? tile_ : tile_ - odd_tiles;
    const uint32_t before = (odd ? 0 : p_.odd_heads) + index / per_section * width;
    const uint32_t within = index % per_section;
    const int first = (p_.query_tiles - 1 - within / width) * Traits::kTileM;
    const Sequence at = sequence(before + within % width);

    if constexpr (Traits::kListsKeys) {
      const int64_t head = int64_t{at.b} * p_.listed_heads + (p_.listed_heads > 1 ? at.h : 0);
      const int* list =
          p_.lists + (head * p_.query_tiles + first / Traits::kTileM) * p_.list_stride;
      return {{0, list[0] * Traits::kTileN}, {}, at, first, scales(at), list + 1};
    }
    const int last = min(first + Traits::kTileM, at.len_q) - 1;
    KeyRange keys = {Traits::first_key(p_, at, first), Traits::end_key(p_, at, last)};
    if (last < first || keys.empty()) keys = {};
    keys.first -= keys.first % kKeyAlignment;
    return {keys,
            {Traits::first_key(p_, at, last), Traits::end_key(p_, at, first)},
            at,
            first,
            scales(at)};
  }

 private:
  NK_DEVICE Sequence sequence(uint32_t index) const {
    const uint32_t inner = p_.batch_is_inner ? p_.batch : p_.heads;
    const int b = p_.batch_is_inner ? index % inner : index / inner;
    const int h = p_.batch_is_inner ? index / inner : index % inner;
    return read_sequence(p_, b, h);
  }

  NK_DEVICE HeadScales scales(const Sequence& at) const {
    if constexpr (Traits::kHasScales) {
      const auto read = [&](const char* scales, int which, uint32_t head) {
        const int64_t offset =
            at.b * p_.scale_batch_strides[which] + head * p_.scale_head_strides[which];
        return read_scale(scales + offset, p_.scale_bytes[which]);
      };
      return {p_.scale * read(p_.q_scales, 0, at.h) * read(p_.k_scales, 1, at.h / p_.heads_per_k),
              read(p_.v_scales, 2, at.h / p_.heads_per_v),
              __fdividef(1, read(p_.out_scales, 3, at.h))};
    }
    return {};
  }

  const Params& p_;
  uint32_t tile_;
};

}  // namespace nk::attention
