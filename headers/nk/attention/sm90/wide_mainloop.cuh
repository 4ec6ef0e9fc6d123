// A consumer warpgroup of an attention kernel for heads over 256, such as latent attention's.
#pragma once

#include "nk/attention/common/epilogue.cuh"
#include "nk/attention/common/scoring.cuh"
#include "nk/attention/sm90/chained_splits.cuh"
#include "nk/attention/sm90/clear_rows.cuh"
#include "nk/attention/sm90/shared_storage.cuh"

namespace nk::attention {

// An output of 64 x 512 fills half of an SM's registers. So both consumers have the same 64 rows,
// and each has half of the columns. The first computes the scores and the softmax, and each of its
// threads hands its weights to the same thread of the second.
//
// Under latent attention the values are the first columns of the keys' own stage.
template <class Traits>
class WideMainloop {
  using Params = typename Traits::Params;
  using Element = typename Traits::Element;
  using Smem = SharedStorage<Traits>;
  using Stages = typename Smem::Stages;
  using Handover = typename Smem::Handover;
  using Scores = Accumulator<Traits::kTileN>;
  using AccO = Accumulator<Traits::kPartialWidth>;
  static constexpr int kTileN = Traits::kTileN, kDepth = kMmaDepth<Element>;

  // After a tile's last step, one more carries its norms in place of `rescale`, and in a chain its
  // LSEs in place of the first weights.
  struct Weights {
    uint32_t pairs[kTileN / kDepth][4];
    float rescale[2];
  };
  static_assert(sizeof(Weights) * kWarpgroupSize == Traits::kHandoverBytes);

 public:
  NK_DEVICE WideMainloop(const Params& p, int warp)
      : p_(p), consumer_(warp / kWarpsPerGroup), first_row_(warp % kWarpsPerGroup * kWarpRows) {}

  NK_DEVICE void run() {
    if (consumer_ == 0) {
      Smem::for_each_tile([this](const Work& work, KeyRange keys) { attend<true>(work, keys); });
    } else {
      Smem::for_each_tile([this](const Work& work, KeyRange keys) { attend<false>(work, keys); });
    }
  }

 private:
  template <bool Leads>
  NK_DEVICE void attend(const Work& work, KeyRange keys) {
    const KeyRange unmasked = {uniform(work.unmasked.first), uniform(work.unmasked.end)};
    const Scoring<Traits> scoring(p_, first_row_);
    LazySoftmax<Element> softmax;
    softmax.set_scale(scoring.softmax_scale(work));
    AccO acc_o = {};
    Weights weights = {};
    typename Smem::Queries::Stage queries;
    if constexpr (Leads) queries = queries_.consumer_wait();
    int place = keys.first;
#pragma unroll 1
    do {
      auto stage = stages_.consumer_wait();
      const KeyTile tile = find_keys<Traits>(work, unmasked, place);
      Scores scores = {};
      if constexpr (Leads) {
        multiply_keys(scores, queries.data, stage.data);
        if (place + kTileN >= keys.end) Smem::Queries::consumer_release(queries);
      }
      if constexpr (!Traits::kIsLatent) Stages::consumer_release(stage);
      if constexpr (Leads) {
        weights.rescale[0] = weights.rescale[1] = 1;
        scoring.weigh(scores, softmax, weights.rescale, work, tile);
#pragma unroll
        for (int i = 0; i < Scores::kSize / 2; ++i) {
          weights.pairs[i / 4][i % 4] = pack<Element>(scores[2 * i], scores[2 * i + 1]);
        }
      }
      hand_over<Leads>(weights);
      if (__any_sync(kAllLanes, weights.rescale[0] != 1 || weights.rescale[1] != 1)) {
        acc_o.scale_rows(weights.rescale);
      }
      if constexpr (!Traits::kIsLatent) stage = stages_.consumer_wait();
      if (tile.is_masked) {
        clear_dead_values<Traits, typename Smem::TileV>(p_, work, tile.first, stage.data,
                                                        1 + consumer_);
      }
      multiply_values(acc_o, weights, stage.data);
      Stages::consumer_release(stage);
    } while ((place += kTileN) < keys.end);

    finish<Leads>(work, acc_o, weights, softmax, scoring.softmax_scale(work));
  }

  template <bool Leads, class Softmax>
  NK_DEVICE void finish(const Work& work, AccO& acc_o, Weights& weights, const Softmax& softmax,
                        float scale) {
    using Stores = Epilogue<Traits>;
    constexpr int kFirst = Leads ? 0 : Traits::kPartialWidth;
    const bool is_chained = Traits::kChainsSplits && work.merged_splits > 1;
    if (Leads && is_chained) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Row row = Stores::own_row(p_, work, first_row_, half);
        ExpSum lse = softmax.total(half, scale, Softmax::kLift);
        weights.rescale[half] = Stores::close_row(p_, work, row, lse, Softmax::kLift);
        weights.pairs[half][0] = __float_as_uint(lse.reference);
        weights.pairs[half][1] = __float_as_uint(lse.weight);
      }
    } else if (Leads) {
      Stores::close_rows(p_, work, first_row_, softmax, scale, weights.rescale);
    }
    hand_over<Leads>(weights);
    if constexpr (Traits::kChainsSplits) {
      const auto lse = [&](int half) -> ExpSum {
        return {__uint_as_float(weights.pairs[half][0]), __uint_as_float(weights.pairs[half][1])};
      };
      if (is_chained &&
          !chain_.add(p_, work, first_row_, kFirst, acc_o, {lse(0), lse(1)}, weights.rescale))
        return;
    }
    Work stored = work;
    if (is_chained) stored.partial = Work::kWhole;
    Stores::store(p_, stored, first_row_, acc_o, weights.rescale, kFirst);
  }

  static NK_DEVICE void multiply_keys(Scores& scores, uint32_t queries, uint32_t keys) {
    mma_begin();
#pragma unroll
    for (int d = 0; d < Traits::kHeadDimQk; d += kDepth) {
      mma<typename Traits::ScoreAtom>(scores, Smem::TileQ::descriptor(queries, 0, d),
                                      Smem::TileK::descriptor(keys, 0, d), d > 0);
    }
    mma_commit();
    mma_wait<0>();
    scores.pin();
  }

  NK_DEVICE void multiply_values(AccO& acc_o, Weights& weights, uint32_t values) const {
    values += Smem::TileV::offset(consumer_ * Traits::kPartialWidth, 0);
    acc_o.pin();
#pragma unroll
    for (auto& operand : weights.pairs) pin(operand);
    mma_begin();
#pragma unroll
    for (int key = 0; key < kTileN; key += kDepth) {
      const uint64_t v = Smem::TileV::descriptor(values, 0, key);
      mma<typename Traits::ValueAtom>(acc_o, weights.pairs[key / kDepth], v, true);
    }
    mma_commit();
    mma_wait<0>();
    acc_o.pin();
  }

  template <bool Leads>
  NK_DEVICE void hand_over(Weights& weights) {
    const auto stage = Leads ? handover_.producer_wait() : handover_.consumer_wait();
    uint32_t at = stage.data;
#pragma unroll
    for (auto& operand : weights.pairs) move<Leads>(operand, at);
    move<Leads>(weights.rescale, at);
    __syncwarp();
    if (lane_index() == 0) (Leads ? stage.full : stage.empty()).arrive();
  }

  // To or from this thread's slot in the next run of them.
  template <bool Leads, class Value, int Count>
  static NK_DEVICE void move(Value (&values)[Count], uint32_t& at) {
    using Vector = AlignedArray<Value, Count>;
    Vector& slot = shared_at<Vector>(at + threadIdx.x % kWarpgroupSize * sizeof(Vector));
    at += kWarpgroupSize * sizeof(Vector);
    if constexpr (Leads) {
      Vector handed;
#pragma unroll
      for (int i = 0; i < Count; ++i) handed.values[i] = values[i];
      slot = handed;
    } else {
      const Vector handed = slot;
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = handed.values[i];
    }
  }

  const Params& p_;
  const int consumer_, first_row_;
  typename Smem::Queries queries_ = Smem::queries(0);
  Stages stages_ = Smem::stages();
  Handover handover_ = Smem::handover();
  ChainedSplits<Traits> chain_;
};

}  // namespace nk::attention
