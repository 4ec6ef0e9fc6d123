// The warp that claims units, walks their steps, and loads the operands of both.
#pragma once

#include "nk/attention/backward/sm90/shared_storage.cuh"

namespace nk::attention::backward {

template <class Traits>
class HopperLoader {
  using Params = typename Traits::Params;
  using Smem = SharedStorage<Traits>;
  static constexpr Axis kOuter = Traits::kOuter, kInner = Axis(1 - kOuter);

 public:
  NK_DEVICE explicit HopperLoader(const Params& p) : p_(p) {}

  // Even the first unit is claimed. So a unit waits only for units that some block has begun.
  NK_DEVICE void run() {
    const uint32_t section_heads = choose_section();
    for (uint32_t index; (index = claim(p_.claimed)) < p_.units;) {
      const Unit unit = find_unit<Traits>(p_, index, section_heads);
      if (unit.first >= unit.at.room[kOuter]) continue;
      // It is read back from there, which spares this warp's few registers.
      UnitOrder& order = Smem::unit_order(units_++);
      if (elect_one()) {
        const auto live = [&](Axis axis) { return live_rows<Traits>(p_, unit.at.sequence, axis); };
        order = {unit, {live(kQueries), live(kKeys)}, true, false};
      }
      __syncwarp();
      load_unit(order);
    }
    stop();
  }

 private:
  // The shorter the units, the more heads a section needs. The host cannot know how long a user's
  // mask leaves them, so each block judges that from the same sample of the table.
  NK_DEVICE uint32_t choose_section() const {
    if constexpr (Traits::kBlockSparse && Traits::kDqStages > 0) {
      constexpr uint32_t kSamples = 4 * kWarpSize;
      const uint32_t tiles = p_.padded_rows / Traits::kTileM;
      if (tiles == 0) return p_.section_heads;
      uint32_t visits = 0;
#pragma unroll
      for (uint32_t i = 0; i < kSamples; i += kWarpSize) {
        const uint32_t sample = i + lane_index();
        visits +=
            listed_visits<Traits>(p_, uint64_t{sample} * tiles / kSamples, sample % p_.heads)[-1];
      }
      const float steps = join_lanes(visits, Add()) * (float(tiles) * p_.heads / kSamples);
      const float wanted = __fdividef(float(p_.spacing) * p_.units, steps + 1);
      return max(p_.section_heads, uint32_t(fminf(wanted, p_.scheduled_heads)));
    }
    return p_.section_heads;
  }

  NK_DEVICE void load_unit(UnitOrder& order) {
    Walk<Traits> walk(p_, order.unit);
    bool has_more = walk.advance();
    if (!has_more) return pass_outer_stage();
    if (elect_one()) {
      order.has_steps = true;
      // They have one stage, which comes free too late for a trip to memory.
      prefetch_outer<kScores>(order.unit);
      if constexpr (Traits::kNeedsDs) prefetch_outer<kValues>(order.unit);
    }
#pragma unroll 1
    for (bool is_first = true; has_more; is_first = false) {
      const Step step = walk.step();
      has_more = walk.advance();
      load_step(order, step, !has_more);
      if (is_first) load_outer(order.unit);
    }
  }

  NK_DEVICE void load_step(const UnitOrder& unit, const Step& step, bool ends_unit) {
    const Segment& at = unit.unit.at;
    const int row = kInner == kQueries ? step.query : step.key;
    const auto first = Smem::template stages<kScores>().after(steps_).producer_wait();
    if (elect_one()) {
      StepOrder& order = Smem::step_order(steps_);
      order.step = step;
      order.ends_unit = ends_unit;
      order.has_padding = unit.has_padding(p_, kInner, row, Traits::kInnerRows);
      if constexpr (Traits::kDqStages > 0) order.dq = dq_order(at, step);
      using Tile = typename Smem::template Inner<kScores>;
      first.full.arrive_expecting(Tile::kBytes + (kInner == kQueries) * Smem::kStatsBytes);
      load<Tile, kInner, kScores>(first.data, at, step.h, row, first.full);
      if constexpr (kInner == kQueries) load_stats(at, step.h, row, first.full);
    }
    const auto second = Smem::template stages<kValues>().after(steps_++).producer_wait();
    if (elect_one()) {
      using Tile = typename Smem::template Inner<kValues>;
      second.full.arrive_expecting(Tile::kBytes);
      load<Tile, kInner, kValues>(second.data, at, step.h, row, second.full);
    }
  }

  NK_DEVICE void load_outer(const Unit& unit) {
    const auto stage = Smem::outer().after(units_ - 1).producer_wait();
    if (!elect_one()) return;
    const int h = unit.at.sequence.h;
    stage.full.arrive_expecting(Smem::OuterStage::kDataBytes +
                                (kOuter == kQueries) * Smem::kStatsBytes);
    load<typename Smem::template Outer<kScores>, kOuter, kScores>(
        Smem::template outer_tile<kScores>(), unit.at, h, unit.first, stage.full);
    if constexpr (Traits::kNeedsDs) {
      load<typename Smem::template Outer<kValues>, kOuter, kValues>(
          Smem::template outer_tile<kValues>(), unit.at, h, unit.first, stage.full);
    }
    if constexpr (kOuter == kQueries) load_stats(unit.at, h, unit.first, stage.full);
  }

  // For an order that comes with no operands.
  NK_DEVICE void pass_outer_stage() const {
    const auto stage = Smem::outer().after(units_ - 1).producer_wait();
    if (elect_one()) stage.full.arrive();
  }

  NK_DEVICE void stop() {
    UnitOrder& order = Smem::unit_order(units_++);
    if (elect_one()) order.exists = false;
    pass_outer_stage();
#pragma unroll 1
    for (int writer = 0; writer < Traits::kDqStages; ++writer, ++steps_) {
      const auto stage = Smem::template stages<kScores>().after(steps_).producer_wait();
      if (elect_one()) {
        Smem::step_order(steps_).dq.bytes = 0;
        stage.full.arrive();
      }
    }
  }

  // The sums lie in runs of 16 queries, so that short sequences waste little scratch memory.
  NK_DEVICE DqOrder dq_order(const Segment& at, const Step& step) const {
    constexpr int kRunValues = kWarpRows * Traits::kOuterColumns;
    const uint32_t run =
        Segments<Traits>::first_tile(p_, at, kQueries, kWarpRows) + step.query / kWarpRows;
    const uint32_t runs = divide_up(min(at.room[kQueries] - step.query, Traits::kTileM), kWarpRows);
    const uint64_t row = uint64_t(step.h) * p_.padded_rows + padded_row<Traits>(p_, at, step.query);
    return {p_.dq_sums + (uint64_t(step.h) * p_.dq_runs + run) * kRunValues,
            p_.dq_counters + row / Traits::kTileM, int(runs * kRunValues * sizeof(float)),
            step.visit};
  }

  template <class Tile, Axis Along, Product Which>
  NK_DEVICE void load(uint32_t to, const Segment& at, int h, int row, Barrier landed) const {
    Tile::load(to, p_.operands[2 * Along + Which], at.first[Along] + row, 0,
               operand_head(p_, Along, Which, h), at.entry, landed);
  }

  NK_DEVICE void load_stats(const Segment& at, int h, int query, Barrier landed) const {
    bulk_load(Smem::stats(steps_), row_pairs<Traits>(p_, at, h, query), Smem::kStatsBytes, landed);
  }

  template <Product Which>
  NK_DEVICE void prefetch_outer(const Unit& unit) const {
    BoxOrigin at = {0, unit.at.first[kOuter] + unit.first,
                    operand_head(p_, kOuter, Which, unit.at.sequence.h), unit.at.entry};
#pragma unroll 1
    for (; at.column < p_.head_dims[Which]; at.column += 64) {
      prefetch_to_l2(p_.operands[2 * kOuter + Which], at);
    }
  }

  const Params& p_;
  uint32_t units_ = 0, steps_ = 0;
};

}  // namespace nk::attention::backward
