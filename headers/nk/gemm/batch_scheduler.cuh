// Deals the tiles of a batch of equal matrices to a persistent grid.
#pragma once

#include "nk/gemm/patches.cuh"

namespace nk::gemm {

// The first `whole_patches` are computed whole. The rest, which would leave SMs idle, are each cut
// along K into parts of `part_steps`, and a second kernel adds those up. Neighbouring clusters take
// the same part of different patches, so that they still share their operands in L2.
template <class Traits>
class BatchScheduler {
  using Params = typename Traits::Params;

 public:
  static constexpr bool kSplits = true;

  NK_DEVICE explicit BatchScheduler(const Params& p) : p_(p), unit_(blockIdx.x >> blocks_log2()) {}

  NK_DEVICE bool has_tile() const { return unit_ < p_.units; }
  NK_DEVICE void advance() { unit_ += gridDim.x >> blocks_log2(); }

  NK_DEVICE bool is_part() const { return unit_ >= p_.whole_patches; }

  // Where this block's part goes, among all the parts.
  NK_DEVICE uint32_t slot() const { return (part_unit() << blocks_log2()) + rank(); }

  NK_DEVICE Steps steps() const {
    if (!is_part()) return {0, p_.k_steps};
    const int first = part_unit() / p_.split_patches * p_.part_steps;
    return {first, min(p_.part_steps, p_.k_steps - first)};
  }

  NK_DEVICE Tile tile() const {
    const uint32_t patch = is_part() ? p_.whole_patches + part_unit() % p_.split_patches : unit_;
    return find_tile(p_, Traits::launched(p_), patch, rank());
  }

 private:
  NK_DEVICE int blocks_log2() const { return Traits::launched(p_).blocks_log2(); }
  NK_DEVICE uint32_t rank() const { return Traits::launched(p_).own_rank(); }
  NK_DEVICE uint32_t part_unit() const { return unit_ - p_.whole_patches; }

  const Params& p_;
  uint32_t unit_;
};

}  // namespace nk::gemm
