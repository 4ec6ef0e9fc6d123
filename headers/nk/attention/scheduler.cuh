// Deals tiles of queries to a persistent grid. A whole warp runs this.
#pragma once

#include "nk/attention/work.cuh"
#include "nk/primitives/base.cuh"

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

    const int last = min(first + Traits::kTileM, at.len_q) - 1;
    KeyRange keys = {Traits::first_key(p_, at, first), Traits::end_key(p_, at, last)};
    if (last < first || keys.empty()) keys = {};
    keys.first -= keys.first % kKeyAlignment;
    return {keys, {Traits::first_key(p_, at, last), Traits::end_key(p_, at, first)}, at, first};
  }

 private:
  NK_DEVICE Sequence sequence(uint32_t index) const {
    const uint32_t inner = p_.batch_is_inner ? p_.batch : p_.heads;
    const int b = p_.batch_is_inner ? index % inner : index / inner;
    const int h = p_.batch_is_inner ? index / inner : index % inner;
    const int len_q = length(p_.seq_len_q, 0, b, p_.seq_q, p_.seq_q);
    const int len_kv = length(p_.seq_len_kv, 1, b, p_.seq_kv, p_.seq_kv);
    const int start_kv = length(p_.start_kv, 2, b, 0, p_.seq_kv);
    return {b, h, p_.bottom_right ? len_kv - len_q : 0, len_q, len_kv, start_kv};
  }

  NK_DEVICE int length(const char* lengths, int which, int b, int absent, int most) const {
    if (!lengths) return absent;
    const char* own = lengths + b * p_.length_strides[which];
    const int64_t given = p_.length_bytes[which] == 8 ? *reinterpret_cast<const int64_t*>(own)
                                                      : *reinterpret_cast<const int*>(own);
    return given < 0 ? 0 : given > most ? most : given;
  }

  const Params& p_;
  uint32_t tile_;
};

}  // namespace nk::attention
