// Deals the tiles of a batch of equal matrices to a persistent grid.
#pragma once

#include "nk/gemm/common/rasterization.cuh"

namespace nk::gemm {

// The first `whole_tiles` are computed whole. The rest, which would leave SMs idle, are each cut
// along K into splits of `split_steps`, and a second kernel adds those up. Neighbouring clusters
// take the same split of different tiles, so that they still share their operands in L2.
//
// Or else every tile is split, along the grid's y. A tile's splits are then one cluster, which adds
// them up itself.
template <class Traits>
class BatchScheduler {
  using Params = typename Traits::Params;

 public:
  static constexpr bool kSplits = true;

  NK_DEVICE explicit BatchScheduler(const Params& p)
      : p_(p), unit_(blockIdx.y * gridDim.x + (blockIdx.x >> blocks_log2())) {}

  NK_DEVICE bool is_joined() const { return gridDim.y > 1; }

  NK_DEVICE bool has_tile() const { return unit_ < p_.units; }
  NK_DEVICE void advance() { unit_ += gridDim.y * gridDim.x >> blocks_log2(); }

  NK_DEVICE bool has_partial() const { return is_split() && !is_joined(); }

  // Where this block's partial result goes, among all of them.
  NK_DEVICE uint32_t partial_index() const { return (split_unit() << blocks_log2()) + rank(); }

  NK_DEVICE Steps steps() const {
    if (!is_split()) return {0, p_.k_steps};
    const int first = split_unit() / p_.split_tiles * p_.split_steps;
    return {first, min(p_.split_steps, p_.k_steps - first)};
  }

  NK_DEVICE Tile tile() const {
    const uint32_t index = is_split() ? p_.whole_tiles + split_unit() % p_.split_tiles : unit_;
    return find_tile(p_, Traits::launched(p_), index, rank());
  }

 private:
  NK_DEVICE bool is_split() const { return unit_ >= p_.whole_tiles; }
  NK_DEVICE int blocks_log2() const { return Traits::launched(p_).blocks_log2(); }
  NK_DEVICE uint32_t rank() const { return Traits::launched(p_).own_rank(); }
  NK_DEVICE uint32_t split_unit() const { return unit_ - p_.whole_tiles; }

  const Params& p_;
  uint32_t unit_;
};

}  // namespace nk::gemm
