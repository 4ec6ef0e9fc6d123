// Deals the tiles of a grouped GEMM to a persistent grid, from offsets that lie on the device.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/primitives/global.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::gemm {

// A whole warp holds this cursor: a window of 32 groups, one to a lane. A group ends at the largest
// offset so far, within the rows, so bad offsets only make groups empty. One more group holds the
// rows past the last offset.
template <class Traits>
class GroupScheduler {
  using Params = typename Traits::Params;
  static constexpr int kBlocks = Traits::tile_shape().blocks();
  static constexpr int kClusterTileRows =
      Traits::tile_shape().tile_rows * Traits::tile_shape().cluster_rows;

 public:
  static constexpr bool kSplits = false;

  NK_DEVICE explicit GroupScheduler(const Params& p) : p_(p), index_(blockIdx.x / kBlocks) {
    wait_for_previous_kernel();
    // Otherwise each window would wait for L2 in turn.
    if (lane_index() * kWarpSize < p.groups)
      prefetch_to_l1(p.offsets + lane_index() * kWarpSize * p.offsets_stride);
    read_window();
    find_window();
  }

  NK_DEVICE bool has_tile() const { return first_group_ <= p_.groups; }

  NK_DEVICE void advance() {
    index_ += gridDim.x / kBlocks;
    find_window();
  }

  NK_DEVICE Steps steps() const { return {0, is_padding(lane_of_group()) ? 1 : p_.k_steps}; }

  NK_DEVICE Tile tile() const {
    const int lane = lane_of_group();
    const int start = lane ? from_lane(end_row_, lane - 1) : start_row_;
    const int end = from_lane(end_row_, lane);
    const uint32_t rows = count_tile_rows(start, end), rank = blockIdx.x % kBlocks;
    const uint32_t in_group = index_ - (from_lane(end_tile_, lane) - rows * p_.cluster_tiles_n);
    // Each swizzle group reads all the weights again, so none is left with just a row or two.
    const uint32_t swizzle =
        divide_up(rows, max((rows + p_.swizzle_rows / 2) / p_.swizzle_rows, 1u));
    const auto place = rasterize(in_group, rows, p_.cluster_tiles_n, swizzle);
    return {start + Traits::tile_shape().first_row(place, rank),
            Traits::tile_shape().first_column(place, rank),
            is_padding(lane) ? 0 : static_cast<int>(first_group_ + lane),
            0,
            end,
            is_padding(lane)};
  }

 private:
  static NK_DEVICE uint32_t count_tile_rows(uint32_t start, uint32_t end) {
    return (end - start + kClusterTileRows - 1) / kClusterTileRows;
  }

  NK_DEVICE bool is_padding(int lane) const { return first_group_ + lane >= p_.groups; }
  NK_DEVICE int lane_of_group() const {
    return __popc(__ballot_sync(kAllLanes, end_tile_ <= index_));
  }

  NK_DEVICE void find_window() {
#pragma unroll 1
    while (has_tile() && lane_of_group() == kWarpSize) {
      index_ -= from_lane(end_tile_, kWarpSize - 1);
      start_row_ = from_lane(end_row_, kWarpSize - 1);
      first_group_ += kWarpSize;
      read_window();
    }
  }

  NK_DEVICE void read_window() {
    const int lane = lane_index();
    const int offset =
        is_padding(lane) ? p_.rows : p_.offsets[(first_group_ + lane) * p_.offsets_stride];
    end_row_ = start_row_, end_tile_ = 0;
    if (!__any_sync(kAllLanes, offset > start_row_)) return;  // as most are, with few rows
    end_row_ = scan_lanes(max(start_row_, min(offset, p_.rows)), Larger());
    const int start = from_lane_below(end_row_, start_row_);
    end_tile_ = scan_lanes(count_tile_rows(start, end_row_) * p_.cluster_tiles_n, Add());
  }

  const Params& p_;
  uint32_t index_;  // of a cluster tile. This and end_tile_ count from the window's first.
  uint32_t first_group_ = 0;
  int start_row_ = 0;
  int end_row_;
  uint32_t end_tile_;
};

}  // namespace nk::gemm
