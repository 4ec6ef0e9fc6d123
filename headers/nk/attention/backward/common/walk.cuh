// A pass holds a tile of one axis, the outer one, and walks the tiles of the other that the masks
// leave to it. A whole warp runs all of this.
#pragma once

#include "nk/attention/backward/common/row_stats.cuh"
#include "nk/attention/common/dropout.cuh"

namespace nk::attention::backward {

// An outer tile. One of keys serves a group of heads, and sums their gradients.
struct Unit {
  Segment at;  // with the group's first head
  int first, group;
};

struct Step {
  int query, key, h;
  Visit visit;
  uint2 dropout_origin;
};

// Heads are taken in sections, whose units alternate. So the tiles of one head start some time
// apart, and seldom wait for each other. Under a causal mask the longest come first.
template <class Traits, class Params>
NK_DEVICE Unit find_unit(const Params& p, uint32_t index, uint32_t section_heads) {
  // The odd heads come first, so that the last section is long enough to even out the blocks.
  const uint32_t odd_heads = p.scheduled_heads % section_heads,
                 odd_units = odd_heads * p.outer_tiles;
  const bool odd = index < odd_units;
  const uint32_t width = odd ? odd_heads : section_heads, per_section = width * p.outer_tiles;
  index -= odd ? 0 : odd_units;
  const uint32_t within = index % per_section;
  const uint32_t head = (odd ? 0 : odd_heads) + index / per_section * width + within % width;
  uint32_t tile = Traits::kOuter == kKeys ? within / width : p.outer_tiles - 1 - within / width;
  tile += head / p.groups * p.outer_tiles;

  Unit unit;
  unit.group = head % p.groups;
  unit.at = Segments<Traits>::holding(p, Traits::kOuter, Traits::kOuterRows, tile,
                                      unit.group * p.group_heads, unit.first);
  return unit;
}

// From the last inner tile to the first, and within each through the group's heads.
template <class Traits>
class Walk {
  using Params = typename Traits::Params;
  static constexpr int kTileM = Traits::kTileM, kTileN = Traits::kTileN;

 public:
  NK_DEVICE Walk(const Params& p, const Unit& unit) : p_(p), unit_(unit) {
    const Sequence& at = unit.at.sequence;
    if constexpr (Traits::kOuter == kKeys) {
      // A search inverts the forward pass's bounds, so the two directions cannot disagree.
      const int first = max(unit.first, at.start_kv), end = min(unit.first + kTileN, at.len_kv);
      const uint32_t tiles = first < end ? divide_up(at.len_q, kTileM) : 0;
      const auto seen = [&](int tile) { return keys_seen<Traits>(p, at, tile * kTileM, kTileM); };
      lowest_ = heads() * first_where(tiles, [&](int tile) { return seen(tile).end > first; });
      place_ = heads() * first_where(tiles, [&](int tile) { return seen(tile).first >= end; });
    } else {
      const KeyRange keys = keys_seen<Traits>(p, at, unit.first, kTileM);
      lowest_ = keys.first / kTileN;
      place_ = keys.empty() ? 0 : divide_up(keys.end, kTileN);
    }
  }

  // Moves to the next step, if there is one.
  NK_DEVICE bool advance() {
    if constexpr (!Traits::kBlockSparse) {
      return place_-- > lowest_;
    } else {
      for (; place_ > lowest_; place_ -= min(place_, kWarpSize)) {
        const bool is_inside = lane_index() < place_ - lowest_;
        const uint32_t bits = is_inside ? listed_visit(locate(place_ - 1 - lane_index())) : 0;
        if (const uint32_t visible = __ballot_sync(kAllLanes, bits)) {
          listed_ = {__shfl_sync(kAllLanes, bits, __ffs(visible) - 1)};
          place_ -= __ffs(visible);
          return true;
        }
      }
      return false;
    }
  }

  NK_DEVICE Step step() const {
    const Sequence& at = unit_.at.sequence;
    Step step = locate(place_);
    const int last = step.query + kTileM - 1, end = step.key + kTileN;
    if constexpr (Traits::kBlockSparse) {
      step.visit =
          Visit::of(listed_.is_masked() || last >= at.len_q, listed_.is_last(), listed_.rank());
    } else {
      const KeyRange keys = keys_seen<Traits>(p_, at, step.query, kTileM);
      const bool is_masked = last >= at.len_q || step.key < Traits::first_key(p_, at, last) ||
                             end > Traits::end_key(p_, at, step.query);
      step.visit = Visit::of(is_masked, keys.end <= end, step.key / kTileN - keys.first / kTileN);
    }
    if constexpr (Traits::kHasDropout) step.dropout_origin = dropout_origin(p_, at.b, step.h);
    return step;
  }

 private:
  NK_DEVICE uint32_t heads() const { return Traits::kOuter == kKeys ? p_.group_heads : 1; }

  NK_DEVICE Step locate(uint32_t place) const {
    const int tile = place / heads(), h = unit_.at.sequence.h + place % heads();
    if constexpr (Traits::kOuter == kKeys) return {tile * kTileM, unit_.first, h};
    return {unit_.first, tile * kTileN, h};
  }

  NK_DEVICE uint32_t listed_visit(const Step& step) const {
    const uint32_t tile = padded_row<Traits>(p_, unit_.at, step.query) / kTileM;
    return listed_visits<Traits>(p_, tile, step.h)[step.key / kTileN];
  }

  const Params& p_;
  const Unit& unit_;
  uint32_t lowest_, place_;
  Visit listed_;
};

// The rows of an axis that may hold something other than padding.
template <class Traits, class Params>
NK_DEVICE KeyRange live_rows(const Params& p, const Sequence& at, Axis axis) {
  return axis == kQueries ? KeyRange{0, at.len_q} : keys_seen<Traits>(p, at, 0, at.len_q);
}

// Of the tensor that holds this operand of query head h.
template <class Params>
NK_DEVICE int operand_head(const Params& p, Axis axis, Product product, uint32_t h) {
  return axis == kQueries ? h : h / (product == kScores ? p.heads_per_k : p.heads_per_v);
}

}  // namespace nk::attention::backward
