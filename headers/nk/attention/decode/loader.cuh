// The decode kernel has no producer. Each warp copies its own rows of K and V by cp.async, and
// fills a stage again as soon as its team has read it. That serves pages of any size, lets a tile
// start at any key, and turns padding into zeros. On long caches it is also faster than TMA.
#pragma once

#include "nk/attention/decode/layout.cuh"

namespace nk::attention {

template <class Traits>
class DecodeLoader {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;
  static constexpr int kRows = Layout::kTeamKeys / Layout::kTeamWarps;  // of each warp
  static constexpr int kLanesPerRow = kSlabRowBytes / kUnitBytes;
  static constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;

 public:
  NK_DEVICE DecodeLoader(const Params& p, const Work& work, Layout layout)
      : p_(p),
        layout_(layout),
        heads_{work.sequence.h / p.heads_per_k, work.sequence.h / p.heads_per_v},
        before_(work.tokens.first_key),
        end_place_(work.keys.end),
        at_{0, before_ + (Traits::kBlockSparse ? work.sequence.len_kv : end_place_), 0,
            work.sequence.b},
        place_(work.keys.first) {}

  // Brings the first tile into L2. The kernel before may still be writing it, and the page table.
  NK_DEVICE void prefetch() const {
    if (p_.kv_alignment < kUnitBytes) return;
    const PagedRow row =
        find_page<Traits::kIsPaged, volatile int>(p_, at_, before_ + own_key(place_));
    prefetch_rows<kKeys>(row);
    if constexpr (!Traits::kIsLatent) prefetch_rows<kValues>(row);
  }

  NK_DEVICE void fill_every_stage() {
    look_up();
#pragma unroll 1
    for (int i = 0; i < Traits::kStages; ++i) fill();
  }

  // The team's slabs in the next stage, once they are full.
  NK_DEVICE uint32_t take() const {
    await_copies<Traits::kStages - 1>();
    Layout::sync_team();
    return layout_.slabs(stage_);
  }

  NK_DEVICE void refill() {
    Layout::sync_team();
    fill();
  }

 private:
  NK_DEVICE int own_key(int first) const {
    return first + layout_.first_key() + layout_.member * kRows + lane_index() % kRows;
  }

  // A lane finds one row's page, a step before it is needed.
  NK_DEVICE void look_up() {
    if (place_ >= end_place_) return;
    const Work& work = Layout::work();
    const int key =
        own_key(Traits::kBlockSparse ? work.listed_block(place_, Traits::kTileN).first : place_);
    row_ = find_page<Traits::kIsPaged>(p_, at_, before_ + key);
    // Only these kernels' tiles start before the first key that their queries see.
    if constexpr (Traits::kBlockSparse || Traits::kHasDropout) {
      if (key < Traits::first_key(p_, work.sequence, 0)) row_.page = PagedRow::kNoPage;
    }
  }

  NK_DEVICE void fill() {
    if (place_ < end_place_) {
      const PagedRow row = row_;
      place_ += Traits::kTileN;
      look_up();  // first, or its load would queue behind these copies
      copy<kKeys>(layout_.slabs(stage_), row);
      if constexpr (!Traits::kIsLatent)
        copy<kValues>(layout_.slabs(stage_) + Layout::kValuesAt, row);
    }
    commit_copies();
    stage_ = stage_ + 1 == Traits::kStages ? 0 : stage_ + 1;
  }

  // A copy of one unit fetches its whole line. Prefetch instructions gained nothing here, and a
  // load would hold up the warp.
  template <Side Which>
  NK_DEVICE void prefetch_rows(PagedRow own_row) const {
    const char* const row = row_address<Which>(p_, own_row, heads_[Which]);
    const uint32_t unread = shared_memory() + Layout::kUnreadAt + threadIdx.x * kUnitBytes;
#pragma unroll
    for (int slab = 0; slab < Layout::template kSlabs<Which>; slab += kWarpSize / kRows) {
      const int byte = (slab + lane_index() / kRows) * kSlabRowBytes;
      if (row && byte < p_.row_bytes[Which]) copy_unit_or_zeros(unread, row + byte, true);
    }
  }

  template <Side Which>
  NK_DEVICE void copy(uint32_t slabs, PagedRow own_row) const {
    const char* const own = row_address<Which>(p_, own_row, heads_[Which]);
    if (__builtin_expect(p_.kv_alignment < kUnitBytes, 0)) {
      for_each_unit<Which, false>(slabs, own, [&](uint32_t to, const char* row, int byte) {
        copy_misaligned_unit<Traits, Which>(p_, to, row, byte);
      });
    } else {
      for_each_unit<Which, true>(slabs, own, [&](uint32_t to, const char* row, int byte) {
        copy_unit_or_zeros(to, row + byte, row && byte < p_.row_bytes[Which]);
      });
    }
  }

  template <Side Which, bool Unrolls, class Copy>
  NK_DEVICE void for_each_unit(uint32_t slabs, const char* own, Copy copy) const {
    constexpr int kSlabs = Layout::template kSlabs<Which>;
    const int unit = lane_index() % kLanesPerRow;
#pragma unroll(Unrolls ? kRows : 1)
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      const int row = first + lane_index() / kLanesPerRow;
      const char* const from = from_lane(own, row);
      const uint32_t to = slabs + slab_offset(layout_.member * kRows + row, unit);
#pragma unroll(Unrolls ? kSlabs : 1)
      for (int slab = 0; slab < kSlabs; ++slab) {
        copy(to + slab * Layout::kSlabBytes, from, slab * kSlabRowBytes + unit * kUnitBytes);
      }
    }
  }

  const Params& p_;
  const Layout layout_;
  const uint32_t heads_[2];
  const int before_, end_place_;
  const KeyPlace at_;
  int place_;      // of the next tile to copy
  int stage_ = 0;  // the oldest, which is read and then filled again
  PagedRow row_;
};

}  // namespace nk::attention
