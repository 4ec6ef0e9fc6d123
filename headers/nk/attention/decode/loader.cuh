// Each warp of the decode kernel copies its own rows of K and V, by cp.async. That serves any page
// size, lets a tile start at any key, and turns padding into zeros.
#pragma once

#include "nk/attention/decode/layout.cuh"

namespace nk::attention {

template <class Traits>
class DecodeLoader {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;
  static constexpr int kRows = Traits::kTileN / kWarpsPerGroup;
  static constexpr int kLanesPerRow = kSlabRowBytes / kUnitBytes;

 public:
  static constexpr int kSharedBytes = Layout::kBytes;

  static NK_DEVICE Work& work() { return shared_at<Work>(shared_memory() + Layout::kWorkAt); }
  static NK_DEVICE void assign(const Params&, const Work& next) { work() = next; }

  // Starts to fill every stage.
  NK_DEVICE DecodeLoader(const Params& p, int warp)
      : p_(p),
        first_row_(warp * kRows),
        heads_{work().sequence.h / p.heads_per_k, work().sequence.h / p.heads_per_v},
        place_(work().keys.first) {
    look_up();
#pragma unroll 1
    for (int i = 0; i < Traits::kStages; ++i) fill();
  }

  // The next stage, once the team's rows are in it.
  NK_DEVICE uint32_t take() const {
    await_copies<Traits::kStages - 1>();
    Layout::sync_team();
    return shared_memory() + stage_;
  }

  NK_DEVICE void refill() {
    Layout::sync_team();
    fill();
  }

 private:
  // A lane finds one row's page, a step before it is needed.
  NK_DEVICE void look_up() {
    const Work& work = this->work();
    if (place_ >= work.keys.end) return;
    const int first =
        Traits::kBlockSparse ? work.listed_block(place_, Traits::kTileN).first : place_;
    const int key = first + first_row_ + lane_index() % kRows, before = work.tokens.first_key;
    const int end = Traits::kBlockSparse ? work.sequence.len_kv : work.keys.end;
    row_ = find_page<Traits::kIsPaged>(p_, {0, before + end, 0, work.sequence.b}, before + key);
    // Only these kernels' tiles start before the first key that their queries see.
    if constexpr (Traits::kBlockSparse || Traits::kHasDropout) {
      if (key < Traits::first_key(p_, work.sequence, 0)) row_.page = PagedRow::kNoPage;
    }
  }

  NK_DEVICE void fill() {
    if (place_ < work().keys.end) {
      const uint32_t rows = shared_memory() + stage_ + first_row_ * Layout::kRowBytes;
      copy<kKeys, Layout::kKeyBytes>(rows);
      if constexpr (!Traits::kIsLatent)
        copy<kValues, Layout::kValueBytes>(rows + Layout::kValuesAt);
      place_ += Traits::kTileN;
      look_up();
    }
    commit_copies();
    stage_ = stage_ + Layout::kStageBytes == Layout::kScoresAt ? 0 : stage_ + Layout::kStageBytes;
  }

  template <Side Which, int Bytes>
  NK_DEVICE void copy(uint32_t rows) const {
    constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
    const char* const own = row_address<Which>(p_, row_, heads_[Which]);
    const int down = lane_index() / kLanesPerRow, across = lane_index() % kLanesPerRow * kUnitBytes;
    const uint32_t to = rows + down * Layout::kRowBytes + across;
    if (__builtin_expect(p_.kv_alignment < kUnitBytes, 0)) {
#pragma unroll 1
      for (int row = 0; row < kRows; row += kRowsAtOnce) {
        const char* const from = from_lane(own, row + down);
#pragma unroll 1
        for (int byte = 0; across + byte < Bytes; byte += kSlabRowBytes) {
          copy_misaligned_unit<Traits, Which>(p_, to + row * Layout::kRowBytes + byte, from,
                                              across + byte);
        }
      }
      return;
    }
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      const char* const from = from_lane(own, row + down);
#pragma unroll
      for (int byte = 0; byte < Bytes; byte += kSlabRowBytes) {
        if (byte + kSlabRowBytes > Bytes && across + byte >= Bytes) break;
        copy_unit_or_zeros(to + row * Layout::kRowBytes + byte, from + across + byte,
                           from && across + byte < p_.row_bytes[Which]);
      }
    }
  }

  const Params& p_;
  const int first_row_;
  const uint32_t heads_[2];
  int place_;           // of the next tile to copy
  uint32_t stage_ = 0;  // the offset of the oldest, which is read and then filled again
  PagedRow row_;
};

}  // namespace nk::attention
