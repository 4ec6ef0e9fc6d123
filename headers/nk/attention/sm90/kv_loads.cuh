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

// Each lane of a warp takes a run of a tile's keys that lies within one page, if any is left.
template <int TileRows, class Entry = int, class Params>
NK_DEVICE PagedRow find_run(const Params& p, KeyPlace at) {
  at.end = min(at.end, at.first + TileRows);
  return find_page<true, Entry>(p, at, at.first + lane_index() * p.run_keys);
}

// Each lane loads its run by TMA. Outside the pool, the keys are zero.
template <class Traits>
struct PagedTmaLoad {
  template <class Tile, Side Which, class Stages>
  static NK_DEVICE void load(const typename Traits::Params& p, Stages& stages, KeyPlace at) {
    const int row = lane_index() * p.run_keys;
    const auto [page, within] = find_run<Tile::kRows>(p, at);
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
    const char* next = find_row<Traits, Which>(p, at, at.first + lane_index());
    const auto stage = stages.producer_wait();
#pragma unroll 1
    for (int first = 0; first < Tile::kRows; first += kWarpSize) {
      const char* const rows = next;
      next = find_row<Traits, Which>(p, at, at.first + first + kWarpSize + lane_index());
      if (Traits::kIsPaged && p.kv_alignment < kUnitBytes) {
        copy_rows<Tile, Which, false>(p, stage.data, first, rows);
      } else {
        copy_rows<Tile, Which, true>(p, stage.data, first, rows);
      }
    }
    finish_copies();
    if constexpr (kWidening > 1) widen_rows<Tile>(stage.data);
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) stage.full.arrive();
  }

 private:
  // Each lane has brought the address of one of these 32 rows.
  template <class Tile, Side Which, bool IsAligned>
  static NK_DEVICE void copy_rows(const Params& p, uint32_t tile, int first, const char* rows) {
    const int unit = lane_index() % kLanesPerRow;
#pragma unroll(IsAligned ? 2 : 1)
    for (int down = 0; down < kWarpSize; down += kRowsAtOnce) {
      if (Tile::kRows % kWarpSize && first + down >= Tile::kRows) break;
      const int row = down + lane_index() / kLanesPerRow;
      const char* const from = from_lane(rows, row);
      const uint32_t to = tile + slab_offset(first + row, unit * kWidening);
#pragma unroll(IsAligned ? Tile::kSlabs : 1)
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const int byte = slab * kSlabBytes + unit * kUnitBytes;
        if constexpr (IsAligned) {
          copy_unit_async(to + slab * Tile::kSlabBytes, from + byte,
                          from ? max(0, min(p.row_bytes[Which] - byte, kUnitBytes)) : 0);
        } else {
          copy_misaligned_unit<Traits, Which>(p, to + slab * Tile::kSlabBytes, from, byte);
        }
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
