// The three ways in which a tile of K or V reaches its stage.
#pragma once

#include "nk/attention/common/kv_rows.cuh"
#include "nk/primitives/sm90/tile.cuh"

namespace nk::attention {

template <class Traits>
constexpr Delivery kKeyDelivery = Traits::kReadsKeysOnce ? Delivery::kReadOnce : Delivery::kPlain;

// One thread loads the whole tile by TMA.
template <class Traits>
struct TmaLoad {
  template <class Tile, Side Which, class Stages>
  static NK_DEVICE void load(const typename Traits::Params& p, Stages& stages, KeyPlace at) {
    const auto stage = stages.producer_acquire(Tile::kBytes);
    Tile::template load<kKeyDelivery<Traits>>(
        stage.data, p.kv[Which], Which == kKeys ? at.first : 0, Which == kKeys ? 0 : at.first,
        at.head, at.b, stage.full);
  }
};

// Each lane of a warp loads a run of keys within one page, by TMA. Outside the pool, they are zero.
template <class Traits>
struct PagedTmaLoad {
  template <class Tile, Side Which, class Stages>
  static NK_DEVICE void load(const typename Traits::Params& p, Stages& stages, KeyPlace at) {
    const auto [row, page, within] = PagedRun::find<Tile::kRows>(p, at);
    const auto stage = stages.producer_wait();
    if (lane_index() == 0) stage.full.arrive_expecting(Tile::kBytes);
    if (row < Tile::kRows) {
      Tile::template load<kKeyDelivery<Traits>>(
          stage.data + row * kSlabRowBytes, p.kv[Which], Which == kKeys ? within : 0,
          Which == kKeys ? 0 : within, at.head, page, stage.full);
    }
    __syncwarp();
  }
};

// A warp copies the tile in units of 16 bytes, which suits pages of any size. A unit of FP8 lands
// where its first half belongs, and the lane that copied it then widens it in place.
template <class Traits>
class CpAsyncLoad {
  using Params = typename Traits::Params;
  using Stored = typename Traits::Stored;
  static constexpr int kWidening = sizeof(typename Traits::Element) / sizeof(Stored);
  static constexpr int kSlabBytes = kSlabRowBytes / kWidening;
  static constexpr int kLanesPerRow = kSlabBytes / kUnitBytes,
                       kRowsAtOnce = kWarpSize / kLanesPerRow;

 public:
  template <class Tile, Side Which, class Stages>
  static NK_DEVICE void load(const Params& p, Stages& stages, KeyPlace at) {
    int64_t next = find_row<Traits, Which>(p, at, at.first + lane_index());
    const auto stage = stages.producer_wait();
#pragma unroll 1
    for (int first = 0; first < Tile::kRows; first += kWarpSize) {
      const int64_t rows = next;
      next = find_row<Traits, Which>(p, at, at.first + first + kWarpSize + lane_index());
      copy_rows<Tile, Which>(p, stage.data, first, rows);
    }
    finish_copies();
    if constexpr (kWidening > 1) widen_rows<Tile>(stage.data);
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) stage.full.arrive();
  }

 private:
  // Each lane has brought the offset of one of these 32 rows.
  template <class Tile, Side Which>
  static NK_DEVICE void copy_rows(const Params& p, uint32_t tile, int first, int64_t rows) {
    const int unit = lane_index() % kLanesPerRow;
#pragma unroll 2
    for (int down = 0; down < kWarpSize; down += kRowsAtOnce) {
      if (Tile::kRows % kWarpSize && first + down >= Tile::kRows) break;
      const int row = down + lane_index() / kLanesPerRow;
      const int64_t offset = __shfl_sync(kAllLanes, rows, row);
      const bool exists = !(offset & kAbsent);
      const char* const from = p.kv[Which] + (offset & ~kAbsent) + unit * kUnitBytes;
      const uint32_t to = tile + slab_offset(first + row, unit * kWidening);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const int left = p.row_bytes[Which] - slab * kSlabBytes - unit * kUnitBytes;
        copy_unit_async(to + slab * Tile::kSlabBytes, from + slab * kSlabBytes,
                        exists ? max(0, min(left, kUnitBytes)) : 0);
      }
    }
  }

  template <class Tile>
  static NK_DEVICE void widen_rows(uint32_t tile) {
    // Loads go out together, since the compiler will not move one past a store.
    constexpr int kBatch = Traits::kProducers > 1 && Tile::kRows % 32 == 0 ? 4 : 2;
    uint32_t at = tile + slab_offset(lane_index() / kLanesPerRow, lane_index() % kLanesPerRow * 2);
    constexpr int kApart = kRowsAtOnce * kSlabRowBytes;
#pragma unroll 2
    for (int done = 0; done < Tile::kBytes; done += kBatch * kApart, at += kBatch * kApart) {
      uint4 units[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) units[i] = shared_at<uint4>(at + i * kApart);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store_widened<Traits>(units[i], at, i * kApart);
    }
  }
};

}  // namespace nk::attention
