// A consumer warpgroup of a backward kernel: 64 rows of the outer tile, one inner tile at a time.
#pragma once

#include "nk/attention/backward/common/epilogue.cuh"
#include "nk/attention/backward/common/softmax_gradient.cuh"
#include "nk/attention/backward/sm90/shared_storage.cuh"
#include "nk/attention/sm90/clear_rows.cuh"

namespace nk::attention::backward {

// Each piece of elementwise work runs under an MMA that does not need it:
//
//   tensor cores   [ S ][ dP ][ dV ][ dQ ][ dK ]
//   the rest            [ P  ][ dS ]      [ dQ goes to its writer ]
//
// P and dS feed dV and dK from registers. dQ sums over the keys of both consumers, so for that dS
// also goes through shared memory. A pass over queries is the same loop with the axes exchanged:
// what is dK above is then dQ.
template <class Traits>
class HopperMainloop {
  using Params = typename Traits::Params;
  using Smem = SharedStorage<Traits>;
  using Softmax = SoftmaxGradient<Traits>;
  using Scores = typename Softmax::Scores;
  using Rounded = typename Softmax::Rounded;
  using DqBlock = Accumulator<kMmaRows>;
  static constexpr Axis kOuter = Traits::kOuter, kInner = Axis(1 - kOuter);
  static constexpr bool kNeedsDs = Traits::kNeedsDs, kWantsV = Traits::kWantsV;
  static constexpr bool kFusesDq = Traits::kDqStages > 0;
  static constexpr int kDepth = kMmaDepth<typename Traits::Element>;
  static constexpr int kDsBarrier = 1, kClearingBarriers = 2;

 public:
  NK_DEVICE HopperMainloop(const Params& p, int warp) : p_(p), warp_(warp) {}

  NK_DEVICE void run() {
    for (uint32_t units = 0;; ++units) {
      const auto outer = Smem::outer().after(units).consumer_wait();
      const UnitOrder& order = Smem::unit_order(units);
      if (!order.exists) return;
      of_scores_ = {};
      of_values_ = {};
      if (uniform(order.has_steps)) {
        clear_outer_padding(order);
#pragma unroll 1
        while (step(order)) {
        }
      }
      Smem::OuterStage::consumer_release(outer);
      store(order.unit);
    }
  }

 private:
  NK_DEVICE int consumer() const { return warp_ / kWarpsPerGroup; }

  // Returns whether the unit has more.
  NK_DEVICE bool step(const UnitOrder& unit) {
    const auto first = Smem::template stages<kScores>().after(steps_).consumer_wait();
    const StepOrder& order = Smem::step_order(steps_);
    const bool has_padding = uniform(order.has_padding), has_more = uniform(!order.ends_unit);
    if (has_padding) clear_inner_padding<kScores>(first.data, unit, order.step);
    Scores scores, dp;
    DqBlock dq;
    start_product<kScores>(scores, first.data);
    const auto second = Smem::template stages<kValues>().after(steps_).consumer_wait();
    if (has_padding) clear_inner_padding<kValues>(second.data, unit, order.step);
    if constexpr (kNeedsDs) start_product<kValues>(dp, second.data);

    const Softmax softmax(p_, unit.unit.at.sequence, order.step, warp_ * kWarpRows, Smem::stats(steps_));
    Rounded weights, ds;
    mma_wait<kNeedsDs>();
    scores.pin();
    softmax.weigh(scores, weights);
#ifndef NK_LATE
#define NK_LATE (Traits::kInnerRows > 64 && kNeedsDs && !Traits::kHasScore)
#endif
#ifndef NK_ORDER
#define NK_ORDER 0
#endif
    constexpr bool kLate = NK_LATE && kWantsV;
    const auto start_dv = [&] { start_sum<kValues, typename Traits::ValueSumAtom>(of_values_, weights, second.data); };
    const auto start_dk = [&] { start_sum<kScores, typename Traits::ScoreSumAtom>(of_scores_, ds, first.data); };
    if constexpr (kWantsV && !kLate) start_dv();
    if constexpr (kNeedsDs) {
      mma_wait<kWantsV && !kLate>();
      dp.pin();
      if constexpr (!kWantsV) release(second);
      softmax.differentiate(scores, dp, ds);
      if constexpr (kLate) softmax.round(scores, weights);
    }
    if constexpr (kFusesDq && NK_ORDER == 0) {
      share_ds(ds);
      if constexpr (kLate) start_dv();
      fence_async_proxy();
      NamedBarrier<kConsumers * kWarpgroupSize>{kDsBarrier}.sync();
      start_dq(dq);
      if constexpr (kWantsV) {
        mma_wait<1>();
        of_values_.pin();
        release(second);
      }
      start_dk();
      mma_wait<1>();
      dq.pin();
      hand_over_dq(dq, unit.unit.at, order.step);
      mma_wait<0>();
      of_scores_.pin();
      release(first);
    } else if constexpr (kFusesDq) {
      share_ds(ds);
      fence_async_proxy();
      NamedBarrier<kConsumers * kWarpgroupSize>{4 + consumer() + 2 * int(steps_ % 2)}.arrive();
      if constexpr (kLate) start_dv();
      start_dk();
      if constexpr (kWantsV) {
        mma_wait<1>();
        of_values_.pin();
        release(second);
      }
      NamedBarrier<kConsumers * kWarpgroupSize>{5 - consumer() + 2 * int(steps_ % 2)}.sync();
      NamedBarrier<kWarpgroupSize>{kClearingBarriers + consumer()}.sync();
      start_dq(dq);
      const Step own = order.step;
      mma_wait<1>();
      of_scores_.pin();
      release(first);
      mma_wait<0>();
      dq.pin();
      hand_over_dq(dq, unit.unit.at, own);
    } else {
      if constexpr (kLate) start_dv();
      if constexpr (kNeedsDs) start_dk();
      mma_wait<0>();
      if constexpr (kNeedsDs) of_scores_.pin();
      if constexpr (kWantsV) {
        of_values_.pin();
        release(second);
      }
      release(first);
    }
    ++steps_;
    return has_more;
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
    const uint32_t outer = Smem::template outer_tile<Which>() + Outer::offset(consumer() * kMmaRows, 0);
    mma_begin();
#pragma unroll
    for (int d = 0; d < (Which == kScores ? Traits::kHeadDimQk : Traits::kHeadDimV); d += kDepth) {
      mma<typename Traits::ProductAtom>(product, Outer::descriptor(outer, 0, d),
                                        Smem::template Inner<Which>::descriptor(inner, 0, d), d > 0);
    }
    mma_commit();
  }

  // A gradient of the outer tile.
  template <Product Which, class Atom, class Sums>
  static NK_DEVICE void start_sum(Sums& sums, const Rounded& factors, uint32_t inner) {
    using Tile = typename Smem::template Inner<Which>::Transposed;
    mma_begin();
#pragma unroll
    for (int row = 0; row < Traits::kInnerRows; row += kDepth) {
      mma<Atom>(sums, factors + row / 4, Tile::descriptor(inner, 0, row), true);
    }
    mma_commit();
  }

  NK_DEVICE void share_ds(const Rounded& ds) const {
    const uint32_t own = Smem::ds(steps_) + slab_offset(warp_ * kWarpRows + lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int query = 0; query < Traits::kTileM; query += 16) {
      const uint32_t at = (own ^ query % 64 * 2) + query / 64 * Smem::TileDs::kSlabBytes;
      store_matrices(at, ds + query / 4);
    }
  }

  // A step's dQ is two blocks of 64 x 64, which lie side by side or one above the other.
  static constexpr int kDqBlocksAcross = Traits::kOuterColumns / kMmaRows;
  NK_DEVICE int dq_row() const { return consumer() / kDqBlocksAcross * kMmaRows; }
  NK_DEVICE int dq_column() const { return consumer() % kDqBlocksAcross * kMmaRows; }

  NK_DEVICE void start_dq(DqBlock& dq) const {
    using TileDs = typename Smem::TileDs::Transposed;
    using TileK = typename Smem::template Outer<kScores>::Transposed;
    const uint32_t ds = Smem::ds(steps_) + TileDs::offset(dq_row(), 0);
    const uint32_t keys = Smem::template outer_tile<kScores>() + TileK::offset(dq_column(), 0);
    mma_begin();
#pragma unroll
    for (int key = 0; key < Traits::kTileN; key += kDepth) {
      mma<typename Traits::DqAtom>(dq, TileDs::descriptor(ds, 0, key), TileK::descriptor(keys, 0, key), key > 0);
    }
    mma_commit();
  }

  // The sums keep the accumulators' own order, which has no bank conflicts.
  NK_DEVICE void hand_over_dq(const DqBlock& dq, const Segment& at, const Step& step) const {
    constexpr int kWarpBytes = kWarpRows * kMmaRows * sizeof(float);
    const int row = dq_row() + warp_ % kWarpsPerGroup * kWarpRows;
    const auto buffer = Smem::dq(steps_ % Traits::kDqStages);
    const int place = row / kWarpRows * kDqBlocksAcross + dq_column() / kMmaRows;
    const auto four = [&](int i) -> float4& {
      return shared_at<float4>(buffer.data + place * kWarpBytes + lane_index() * sizeof(float4) + i * kWarpSize * sizeof(float));
    };
    const Visit visit = {uint32_t(uniform(step.visit.bits))};
    buffer.ready.wait(steps_ / Traits::kDqStages % 2);
    if (!visit.is_last()) {
#pragma unroll
      for (int i = 0; i < DqBlock::kSize; i += 4) four(i) = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    } else {
      DqBlock total;
#pragma unroll
      for (int i = 0; i < DqBlock::kSize; i += 4) {
        const float4 earlier = visit.rank() > 0 ? four(i) : float4{};
        total[i] = dq[i] + earlier.x, total[i + 1] = dq[i + 1] + earlier.y;
        total[i + 2] = dq[i + 2] + earlier.z, total[i + 3] = dq[i + 3] + earlier.w;
      }
      Epilogue<Traits>::template store<kDq>(p_, at, step.h, step.query + row, dq_column(), total);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) buffer.filled.arrive();
  }

  NK_DEVICE void clear_outer_padding(const UnitOrder& order) const {
    const int row = order.unit.first;
    if (!uniform(order.has_padding(p_, kOuter, row, Traits::kOuterRows))) return;
    clear<typename Smem::template Outer<kScores>>(Smem::template outer_tile<kScores>(), order.live[kOuter], row);
    if constexpr (kNeedsDs) {
      clear<typename Smem::template Outer<kValues>>(Smem::template outer_tile<kValues>(), order.live[kOuter], row);
    }
  }

  template <Product Which>
  NK_DEVICE void clear_inner_padding(uint32_t tile, const UnitOrder& unit, const Step& step) const {
    const int row = kInner == kQueries ? step.query : step.key;
    clear<typename Smem::template Inner<Which>>(tile, unit.live[kInner], row);
  }

  template <class Tile>
  NK_DEVICE void clear(uint32_t tile, KeyRange live, int row) const {
    clear_rows_outside<Tile>(tile, live.first - row, live.end - row, kClearingBarriers + consumer());
  }

  NK_DEVICE void store(const Unit& unit) const {
    constexpr Gradient kOfScores = kOuter == kKeys ? kDk : kDq;
    const int row = unit.first + warp_ * kWarpRows;
    if constexpr (kWantsV) Epilogue<Traits>::template store<kDv>(p_, unit.at, unit.group, row, 0, of_values_);
    if constexpr (kNeedsDs) Epilogue<Traits>::template store<kOfScores>(p_, unit.at, unit.group, row, 0, of_scores_);
  }

  const Params& p_;
  const int warp_;
  uint32_t steps_ = 0;
  Accumulator<Traits::kWidthQk> of_scores_;  // dK, or dQ
  Accumulator<Traits::kWidthV> of_values_;
};

}  // namespace nk::attention::backward
