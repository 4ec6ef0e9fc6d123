// Deals out the tiles of a GEMM whose groups lie along K. Each group gives one matrix.
#pragma once

#include "nk/gemm/common/group_offsets.cuh"
#include "nk/gemm/common/rasterization.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

// A whole warp holds this cursor.
template <class Traits>
class KGroupScheduler {
  using Params = typename Traits::Params;
  static constexpr int kBlocks = Traits::tile_shape().blocks();

 public:
  static constexpr bool kSplits = false;

  NK_DEVICE explicit KGroupScheduler(const Params& p) : p_(p), index_(blockIdx.x / kBlocks) {
    wait_for_previous_kernel();
    find_span();
  }

  NK_DEVICE bool has_tile() const { return group() < p_.groups; }

  NK_DEVICE void advance() {
    index_ += gridDim.x / kBlocks;
    find_span();
  }

  // An empty group takes one step, of zeros.
  NK_DEVICE Steps steps() const {
    const int depth = span_.end - span_.start, count = divide_up(max(depth, 1), Traits::kTileK);
    return {0, count, span_.start, depth};
  }

  NK_DEVICE Tile tile() const {
    return find_tile(p_, Traits::tile_shape(), index_, blockIdx.x % kBlocks);
  }

 private:
  NK_DEVICE uint32_t group() const { return index_ / (p_.cluster_tiles_m * p_.cluster_tiles_n); }

  NK_DEVICE void find_span() {
    if (!has_tile() || group() < groups_read_) return;
    span_ = find_group(p_, group(), p_.depth, groups_read_, span_.end);
    groups_read_ = group() + 1;
  }

  const Params& p_;
  uint32_t index_, groups_read_ = 0;
  Span span_ = {};
};

}  // namespace nk::gemm
