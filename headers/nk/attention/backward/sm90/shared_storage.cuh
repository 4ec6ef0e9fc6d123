// A Hopper backward kernel's shared memory: the pipelines through which its three roles talk.
#pragma once

#include "nk/attention/backward/common/walk.cuh"
#include "nk/primitives/sm90/pipeline.cuh"
#include "nk/primitives/sm90/tile.cuh"

namespace nk::attention::backward {

constexpr int kConsumers = 2, kConsumerWarps = kConsumers * kWarpsPerGroup;

struct alignas(16) UnitOrder {
  Unit unit;
  KeyRange live[2];  // by axis
  bool exists, has_steps;

  // Whether a tile has rows to clear. TMA has zeroed those past the tensor.
  template <class Params>
  NK_DEVICE bool has_padding(const Params& p, Axis axis, int row, int rows) const {
    const int left = (axis == kQueries ? p.seq_q : p.seq_kv) - unit.at.first[axis];
    return row < live[axis].first || min(row + rows, left) > live[axis].end;
  }
};

// What a writer needs to add one step's share of dQ. With no bytes, it stops the writer.
struct DqOrder {
  float* sums;
  uint32_t* counter;
  int bytes;
  Visit visit;
};

struct alignas(16) StepOrder {
  Step step;
  DqOrder dq;
  bool ends_unit, has_padding;
};

// One tile serves MMAs that sum over its columns, and MMAs that sum over its rows.
template <class Element, int Rows, int Columns>
struct TwoWayTile : OperandTile<Element, Major::K, Rows, (Columns + 63) / 64 * 64> {
  using Transposed = OperandTile<Element, Major::MN, (Columns + 63) / 64 * 64, Rows>;
};

template <class Traits>
class SharedStorage {
  using Element = typename Traits::Element;
  static constexpr int kStages = Traits::kStages, kDqStages = Traits::kDqStages;

 public:
  template <Product Which>
  using Outer = TwoWayTile<Element, Traits::kOuterRows,
                           Which == kScores ? Traits::kOuterColumns : Traits::kHeadDimV>;
  template <Product Which>
  using Inner = TwoWayTile<Element, Traits::kInnerRows,
                           Which == kScores ? Traits::kHeadDimQk : Traits::kHeadDimV>;
  using TileDs = TwoWayTile<Element, Traits::kTileN, Traits::kTileM>;  // a row for each key

  static constexpr int kStatsBytes = Traits::kTileM / 2 * sizeof(RowPair<Traits>);
  static constexpr int kDqBytes = kConsumers * kMmaRows * kMmaRows * sizeof(float);

  // The outer tile's two operands are one stage. dV alone does not need V.
  using OuterStage =
      Pipeline<1, Outer<kScores>::kBytes + Traits::kNeedsDs * Outer<kValues>::kBytes>;
  // The inner tile's operands are done with at different times, so each has its own pipeline.
  template <Product Which>
  using Stages = Pipeline<Which == kScores ? kStages : Traits::kValueStages, Inner<Which>::kBytes>;

  // A writer's buffer. It says when that is `ready`, and the consumers say when it is `filled`.
  struct DqBuffer {
    uint32_t data;
    Barrier ready, filled;
  };

 private:
  // The loader writes a unit's order while consumers may still store the one before the last.
  static constexpr int kUnitOrders = 4;
  // A step's order is still read a step after its stages are released.
  static constexpr int kStepOrders = 8;
  static_assert(kStepOrders >= kStages + 2);

  static constexpr int kScoreStagesAt = OuterStage::kDataBytes;
  static constexpr int kValueStagesAt = kScoreStagesAt + Stages<kScores>::kDataBytes;
  static constexpr int kDsAt = kValueStagesAt + Stages<kValues>::kDataBytes;
  static constexpr int kDqAt = kDsAt + (kDqStages ? 2 * TileDs::kBytes : 0);
  static constexpr int kStatsAt = kDqAt + kDqStages * kDqBytes;
  static constexpr int kUnitsAt = kStatsAt + (Traits::kOuter == kKeys ? kStages : 1) * kStatsBytes;
  static constexpr int kStepsAt = kUnitsAt + kUnitOrders * sizeof(UnitOrder);
  static constexpr int kOuterBarriersAt = kStepsAt + kStepOrders * sizeof(StepOrder);
  static constexpr int kScoreBarriersAt = kOuterBarriersAt + OuterStage::kBarrierBytes;
  static constexpr int kValueBarriersAt = kScoreBarriersAt + Stages<kScores>::kBarrierBytes;
  static constexpr int kDqBarriersAt = kValueBarriersAt + Stages<kValues>::kBarrierBytes;

 public:
  static constexpr int kBytes = kDqBarriersAt + 2 * kDqStages * Barrier::kBytes;

  static NK_DEVICE OuterStage outer() { return {at(0), at(kOuterBarriersAt)}; }

  template <Product Which>
  static NK_DEVICE uint32_t outer_tile() {
    return at(Which == kScores ? 0 : Outer<kScores>::kBytes);
  }

  template <Product Which>
  static NK_DEVICE Stages<Which> stages() {
    if constexpr (Which == kScores) return {at(kScoreStagesAt), at(kScoreBarriersAt)};
    return {at(kValueStagesAt), at(kValueBarriersAt)};
  }

  static NK_DEVICE UnitOrder& unit_order(uint32_t units) {
    return shared_at<UnitOrder>(at(kUnitsAt + units % kUnitOrders * sizeof(UnitOrder)));
  }

  // These two travel with the stage of Q or K that the same step takes.
  static NK_DEVICE StepOrder& step_order(uint32_t steps) {
    return shared_at<StepOrder>(at(kStepsAt + steps % kStepOrders * sizeof(StepOrder)));
  }

  static NK_DEVICE uint32_t stats(uint32_t steps) {
    return at(kStatsAt + (Traits::kOuter == kKeys ? steps % kStages : 0) * kStatsBytes);
  }

  // One consumer may write a step's while the other still reads the last step's.
  static NK_DEVICE uint32_t ds(uint32_t steps) { return at(kDsAt + steps % 2 * TileDs::kBytes); }

  static NK_DEVICE DqBuffer dq(uint32_t writer) {
    const uint32_t barriers = at(kDqBarriersAt + 2 * writer * Barrier::kBytes);
    return {at(kDqAt + writer * kDqBytes), {barriers}, {barriers + Barrier::kBytes}};
  }

  static NK_DEVICE void init() {
    outer().init(kConsumerWarps);
    stages<kScores>().init(kConsumerWarps + (kDqStages > 0));
    stages<kValues>().init(kConsumerWarps);
#pragma unroll
    for (int writer = 0; writer < kDqStages; ++writer) {
      dq(writer).ready.init(1);
      dq(writer).filled.init(kConsumerWarps);
    }
  }

 private:
  static NK_DEVICE uint32_t at(int offset) { return shared_memory() + offset; }
};

}  // namespace nk::attention::backward
