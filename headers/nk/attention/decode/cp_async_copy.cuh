// Fills a team's slabs row by row, on any GPU, from pages of any size and alignment.
#pragma once

#include "nk/attention/decode/layout.cuh"

namespace nk::attention {

template <class Traits>
class CpAsyncCopy {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;
  static constexpr int kRows = Layout::kTeamKeys / Layout::kTeamWarps;  // of each member
  static constexpr int kLanesPerRow = kSlabRowBytes / kUnitBytes;
  static constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;

 public:
  NK_DEVICE CpAsyncCopy(const Params& p, Layout layout) : p_(p), layout_(layout) {}

  NK_DEVICE int own_key() const { return layout_.member * kRows + lane_index() % kRows; }

  // A row that no query sees may hold NaN, which a weight of 0 would not hide. It becomes zeros.
  NK_DEVICE void start(int stage, PagedRow row, bool is_live, const uint32_t (&heads)[2]) const {
    if (!is_live) row.page = PagedRow::kNoPage;
    copy<kKeys>(layout_.slabs(stage), row_address<kKeys>(p_, row, heads[kKeys]));
    if constexpr (!Traits::kIsLatent) {
      copy<kValues>(layout_.slabs(stage) + Layout::kValuesAt,
                    row_address<kValues>(p_, row, heads[kValues]));
    }
  }

  NK_DEVICE void commit() const { commit_copies(); }

  NK_DEVICE void wait(int, int) const {
    await_copies<Traits::kStages - 1>();
    Layout::sync_team();
  }

  NK_DEVICE void clear_dead_values(int, int, int) const {}

 private:
  template <Side Which>
  NK_DEVICE void copy(uint32_t slabs, const char* own) const {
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
};

}  // namespace nk::attention
