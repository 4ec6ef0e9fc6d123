// A consumer warpgroup of a backward kernel: 64 rows of the outer tile, one inner tile at a time.
#pragma once

#include "nk/attention/backward/common/softmax_gradient.cuh"
#include "nk/attention/backward/sm90/dq_block.cuh"
#include "nk/attention/sm90/clear_rows.cuh"
#include "nk/primitives/sm90/pingpong.cuh"

namespace nk::attention::backward {

// In a pass over keys, S and dP are transposed, so P and dS feed dV and dK from registers. A pass
// over queries is the same loop with the axes exchanged, and what was dK is then dQ.
//
// In a fused pass, dQ needs the dS of both consumers. Were they to meet for it in each step, they
// would leave the tensor cores idle together. So one leads by half a step, and takes its block of
// dQ a step late:
//
//   leader      [S, dP 1]  P, dS  [dV, dK 1][dQ 0]  to writer  [S, dP 2]  P, dS
//   follower      P, dS  [dV, dK 0][dQ 0]  to writer  [S, dP 1]  P, dS  [dV, dK 1][dQ 1]
template <class Traits>
class HopperMainloop {
  using Params = typename Traits::Params;
  using Smem = SharedStorage<Traits>;
  using Softmax = SoftmaxGradient<Traits>;
  using Scores = typename Softmax::Scores;
  using Rounded = typename Softmax::Rounded;
  static constexpr Axis kOuter = Traits::kOuter, kInner = Axis(1 - kOuter);
  static constexpr bool kNeedsDs = Traits::kNeedsDs, kWantsV = Traits::kWantsV;
  static constexpr bool kFusesDq = Traits::kDqStages > 0;
  // dV starts under the arithmetic of dS, if registers can hold both forms of P beside dP.
  static constexpr bool kStartsDvLate =
      kWantsV && kNeedsDs && Traits::kInnerRows > 64 && !Traits::kHasScore;
  static constexpr int kDepth = kMmaDepth<typename Traits::Element>;

 public:
  NK_DEVICE HopperMainloop(const Params& p, int warp)
      : p_(p), warp_(warp), pingpong_{warp / kWarpsPerGroup} {}

  NK_DEVICE void run() {
    for (uint32_t units = 0;; ++units) {
      const auto outer = Smem::outer().after(units).consumer_wait();
      const UnitOrder& order = Smem::unit_order(units);
      if (!order.exists) return;
      of_scores_ = {};
      of_values_ = {};
      const bool has_steps = uniform(order.has_steps), owes_dq = kFusesDq && leads() && has_steps;
      if (has_steps) {
        clear_outer_padding(order);
#pragma unroll 1
        for (bool is_first = true; step(order, is_first); is_first = false) {
        }
      }
      if constexpr (kOuter == kQueries) fence_async_proxy();  // for its stats
      if (!owes_dq) release(outer);
      Epilogue<Traits>::store_outer(p_, order.unit, warp_ * kWarpRows, of_scores_, of_values_);
      if constexpr (kFusesDq) {
        if (!owes_dq) continue;
        pingpong_.await();
        DqBlock<Traits> dq(warp_, steps_ - 1);
        mma_wait<0>();
        release(outer);
        dq.hand_over(p_, order.unit.at);
      }
    }
  }

 private:
  NK_DEVICE bool leads() const { return pingpong_.consumer == 0; }
  NK_DEVICE int own_barrier() const { return pingpong_.kBarriers + pingpong_.consumer; }

  // Returns whether the unit has more.
  NK_DEVICE bool step(const UnitOrder& unit, bool is_first) {
    const auto first = Smem::template stages<kScores>().after(steps_).consumer_wait();
    const StepOrder& order = Smem::step_order(steps_);
    const bool has_padding = uniform(order.has_padding);
    if (has_padding) clear_inner_padding<kScores>(first.data, unit, order.step);
    Scores scores, dp;
    if (kFusesDq && !leads()) pingpong_.await();
    start_product<kScores>(scores, first.data);
    const auto second = Smem::template stages<kValues>().after(steps_).consumer_wait();
    if (has_padding) clear_inner_padding<kValues>(second.data, unit, order.step);
    if constexpr (kNeedsDs) start_product<kValues>(dp, second.data);

    const Softmax softmax(p_, unit.unit.at.sequence, order.step, warp_ * kWarpRows,
                          Smem::stats(steps_));
    Rounded weights, ds;
    mma_wait<kNeedsDs>();
    scores.pin();
    softmax.weigh(scores, weights);
    if constexpr (kWantsV && !kStartsDvLate) start_sum<kValues>(of_values_, weights, second.data);
    if constexpr (kNeedsDs) {
      mma_wait<kWantsV && !kStartsDvLate>();
      dp.pin();
      if constexpr (!kWantsV) release(second);
      softmax.template differentiate<kStartsDvLate>(scores, dp, ds, weights);
      if constexpr (kFusesDq) share_ds(ds, is_first);
      if constexpr (kStartsDvLate) start_sum<kValues>(of_values_, weights, second.data);
      start_sum<kScores>(of_scores_, ds, first.data);
    }

    const bool has_more = uniform(!order.ends_unit);
    const auto finish_sums = [&] {
      if constexpr (kNeedsDs) of_scores_.pin();
      if constexpr (kWantsV) of_values_.pin();
      // TMA will overwrite the stats that were read. A fused pass has fenced already, for its dS.
      if constexpr (!kFusesDq && kOuter == kKeys) fence_async_proxy();
      if constexpr (kWantsV) release(second);
      release(first);
    };
    if (!kFusesDq || (leads() && is_first)) {
      mma_wait<0>();
      finish_sums();
    } else if constexpr (kFusesDq) {
      if (!leads()) NamedBarrier<kWarpgroupSize>{own_barrier()}.sync();  // for its own dS
      DqBlock<Traits> dq(warp_, steps_ - leads());
      mma_wait<1>();
      finish_sums();
      mma_wait<0>();
      dq.hand_over(p_, unit.unit.at);
    }
    ++steps_;
    return has_more;
  }

  // The consumers write by turns. So each knows that the other's last dS is there, and that the
  // other has finished with the buffer that it is about to write.
  NK_DEVICE void share_ds(const Rounded& ds, bool is_first) const {
    if (leads() && !is_first) pingpong_.await();
    DqBlock<Traits>::share_ds(ds, warp_, steps_);
    pingpong_.pass();
  }

  template <class Stage>
  static NK_DEVICE void release(Stage stage) {
    __syncwarp();
    if (lane_index() == 0) stage.empty().arrive();
  }

  // S, or dP.
  template <Product Which>
  NK_DEVICE void start_product(Scores& product, uint32_t inner) const {
    using Outer = typename Smem::template Outer<Which>;
    using Inner = typename Smem::template Inner<Which>;
    const uint32_t outer =
        Smem::template outer_tile<Which>() + Outer::offset(pingpong_.consumer * kMmaRows, 0);
    mma_begin();
#pragma unroll
    for (int d = 0; d < (Which == kScores ? Traits::kHeadDimQk : Traits::kHeadDimV); d += kDepth) {
      mma<typename Traits::ProductAtom>(product, Outer::descriptor(outer, 0, d),
                                        Inner::descriptor(inner, 0, d), d > 0);
    }
    mma_commit();
  }

  // A gradient of the outer tile.
  template <Product Which, class Sums>
  static NK_DEVICE void start_sum(Sums& sums, const Rounded& factors, uint32_t inner) {
    using Atom =
        Conditional<Which == kScores, typename Traits::ScoreSumAtom, typename Traits::ValueSumAtom>;
    using Inner = typename Smem::template Inner<Which>::Transposed;
    mma_begin();
#pragma unroll
    for (int row = 0; row < Traits::kInnerRows; row += kDepth) {
      mma<Atom>(sums, factors + row / 4, Inner::descriptor(inner, 0, row), true);
    }
    mma_commit();
  }

  NK_DEVICE void clear_outer_padding(const UnitOrder& order) const {
    const int row = order.unit.first;
    const KeyRange& live = order.live[kOuter];
    if (!uniform(order.has_padding(p_, kOuter, row, Traits::kOuterRows))) return;
    clear<typename Smem::template Outer<kScores>>(Smem::template outer_tile<kScores>(), live, row);
    if constexpr (kNeedsDs) {
      clear<typename Smem::template Outer<kValues>>(Smem::template outer_tile<kValues>(), live,
                                                    row);
    }
  }

  template <Product Which>
  NK_DEVICE void clear_inner_padding(uint32_t tile, const UnitOrder& unit, const Step& step) const {
    const int row = kInner == kQueries ? step.query : step.key;
    clear<typename Smem::template Inner<Which>>(tile, unit.live[kInner], row);
  }

  template <class Tile>
  NK_DEVICE void clear(uint32_t tile, KeyRange live, int row) const {
    clear_rows_outside<Tile>(tile, live.first - row, live.end - row, own_barrier());
  }

  const Params& p_;
  const int warp_;
  const PingPong<kConsumers> pingpong_;
  uint32_t steps_ = 0;
  Accumulator<Traits::kWidthQk> of_scores_;  // dK, or dQ
  Accumulator<Traits::kWidthV> of_values_;
};

}  // namespace nk::attention::backward
