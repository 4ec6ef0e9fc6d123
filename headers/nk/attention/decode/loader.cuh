// The decode kernel has no producer. Each team fills its own part of a stage again, as soon as it
// has read it.
#pragma once

#include "nk/attention/decode/layout.cuh"

namespace nk::attention {

// `Copy` moves the bytes. Each of its lanes needs the page of one key, which is looked up a step
// before it is needed.
template <class Traits, class Copy>
class DecodeLoader {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;

 public:
  NK_DEVICE DecodeLoader(const Params& p, Layout layout)
      : p_(p), layout_(layout), copy_(p, layout) {}

  // Starts to fill every stage.
  NK_DEVICE void start(const Work& work) {
    place_ = work.keys.first, end_place_ = work.keys.end;
    before_ = work.tokens.first_key;
    first_live_ = Traits::first_key(p_, work.sequence, 0);
    at_ = {0, before_ + (Traits::kBlockSparse ? work.sequence.len_kv : end_place_), 0,
           work.sequence.b};
    look_up();
    heads_[kKeys] = work.sequence.h / p_.heads_per_k;
    heads_[kValues] = work.sequence.h / p_.heads_per_v;
#pragma unroll 1
    for (int i = stage_; i < stage_ + Traits::kStages; ++i) {
      fill(i < Traits::kStages ? i : i - Traits::kStages);
    }
  }

  // The team's slabs in the next stage, once they are full. They start at `keys.first`.
  NK_DEVICE uint32_t take(const Work& work, KeyTile keys) {
    copy_.wait(stage_, phase_);
    if (keys.is_masked) {
      copy_.clear_dead_values(stage_, first_live_ - keys.first, work.sequence.len_kv - keys.first);
    }
    return layout_.slabs(stage_);
  }

  NK_DEVICE void refill() {
    Layout::sync_team();
    fill(stage_);
    if (++stage_ == Traits::kStages) stage_ = 0, phase_ ^= 1;
  }

 private:
  NK_DEVICE void look_up() {
    if (place_ >= end_place_) return;
    const int first =
        Traits::kBlockSparse ? Layout::work().listed_block(place_, Traits::kTileN).first : place_;
    const int key = first + layout_.first_key() + copy_.own_key();
    row_ = find_page<Traits::kIsPaged>(p_, at_, before_ + key);
    is_live_ = key >= first_live_;
  }

  NK_DEVICE void fill(int stage) {
    if (place_ < end_place_) {
      copy_.start(stage, row_, is_live_, heads_);
      place_ += Traits::kTileN;
      look_up();
    }
    copy_.commit();
  }

  const Params& p_;
  const Layout layout_;
  Copy copy_;
  int stage_ = 0, phase_ = 0;  // of the next to be read

  int place_, end_place_;  // of the next tile to copy
  int before_, first_live_;
  KeyPlace at_;
  uint32_t heads_[2];
  PagedRow row_;
  bool is_live_;
};

}  // namespace nk::attention
