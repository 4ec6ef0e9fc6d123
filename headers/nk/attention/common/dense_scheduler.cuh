// Deals tiles of queries to a persistent grid. A whole warp runs this.
#pragma once

#include "nk/attention/common/find_work.cuh"
#include "nk/attention/common/lengths.cuh"

namespace nk::attention {

// Heads are taken in sections whose keys and values fit in L2 together. Within a section the last
// queries come first, because under a causal mask they take longest. Where tiles differ in length,
// blocks claim them from a counter; otherwise they are dealt round-robin.
template <class Traits>
class DenseScheduler {
  using Params = typename Traits::Params;

 public:
  NK_DEVICE explicit DenseScheduler(const Params& p) : p_(p), tile_(blockIdx.x) {}

  NK_DEVICE bool has_tile() const { return tile_ < p_.tiles; }

  NK_DEVICE void advance() {
    if (p_.claimed) tile_ = claim(p_.claimed);
    tile_ += gridDim.x;
  }

  NK_DEVICE void find(Work& work) const {
    // The odd heads come first, so that the last section is long enough to even out the blocks.
    const uint32_t odd_tiles = p_.odd_heads * p_.query_tiles;
    const bool odd = tile_ < odd_tiles;
    const uint32_t width = odd ? p_.odd_heads : p_.section_heads;
    const uint32_t per_section = width * p_.query_tiles, index = odd ? tile_ : tile_ - odd_tiles;
    const uint32_t before = (odd ? 0 : p_.odd_heads) + index / per_section * width;
    const uint32_t within = index % per_section;
    const uint32_t tile = p_.query_tiles - 1 - within / width;
    const Sequence at = sequence(before + within % width);
    find_work<Traits>(p_, work, at, tile * Traits::kTileM, at.b * p_.query_tiles + tile, at.h);
  }

 private:
  NK_DEVICE Sequence sequence(uint32_t index) const {
    const uint32_t inner = p_.batch_is_inner ? p_.batch : p_.heads;
    const int b = p_.batch_is_inner ? index % inner : index / inner;
    const int h = p_.batch_is_inner ? index / inner : index % inner;
    return read_sequence(p_, b, h, p_.seq_q, p_.seq_kv);
  }

  const Params& p_;
  uint32_t tile_;
};

}  // namespace nk::attention
