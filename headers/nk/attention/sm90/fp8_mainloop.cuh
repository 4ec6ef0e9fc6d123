// A consumer warpgroup of an FP8 attention kernel: 64 queries, one tile of keys at a time.
#pragma once

#include "nk/attention/common/epilogue.cuh"
#include "nk/attention/sm90/scoring.cuh"
#include "nk/primitives/sm90/pingpong.cuh"

namespace nk::attention {

// In FP8 the softmax takes as long as the MMAs, so the aim is as many consumers as registers allow.
// Each does one thing at a time, and P @ V takes the registers that the scores leave. They
// start the softmax in ping-pong order. Each waits for its next operand while an MMA runs.
//
// The MMA keeps only about 14 bits of a running sum. Unless the fast sum is asked for, each step's
// product starts from zero, and is added to the accumulators as they are rescaled. The scores of
// the widest heads are summed in two parts, for the same reason.
template <class Traits>
class Fp8Mainloop {
  using Params = typename Traits::Params;
  using Smem = SharedStorage<Traits>;
  using Stages = typename Smem::Stages;
  using Scores = Accumulator<Traits::kTileN>;
  using AccO = Accumulator<Traits::kHeadDimV>;
  using Partial = Accumulator<Traits::kPartialWidth>;
  using Weights = uint32_t[Scores::kSize / 4];
  static constexpr int kTileN = Traits::kTileN, kDepth = kMmaDepth<e4m3>;
  static constexpr int kFirstDepth = Traits::kPromotesScores ? 128 : Traits::kHeadDimQk;

 public:
  NK_DEVICE Fp8Mainloop(const Params& p, int warp)
      : p_(p),
        first_row_(warp * kWarpRows),
        pingpong_{warp / kWarpsPerGroup},
        queries_(Smem::queries(pingpong_.consumer)),
        scoring_(p, first_row_) {}

  NK_DEVICE void run() {
    pingpong_.start();
    Smem::for_each_tile([this](const Work& work, KeyRange keys) { attend(work, keys); });
  }

 private:
  NK_DEVICE void attend(const Work& work, KeyRange keys) {
    const KeyRange unmasked = {uniform(work.unmasked.first), uniform(work.unmasked.end)};
    const bool rescores = uniform(scoring_.rescores(work));
    EagerSoftmax<Traits::kPromotes> softmax;
    softmax.set_scale(scoring_.softmax_scale(work));
    AccO acc_o = {};
    const auto queries = queries_.consumer_wait();
    auto key_stage = stages_.consumer_wait();
    int place = keys.first;
#pragma unroll 1
    do {
      Scores scores = {};
      start_scores(scores, queries.data, key_stage.data);
      if constexpr (Traits::kPromotesScores)
        add_other_channels(scores, queries.data, key_stage.data);
      const auto values = stages_.consumer_wait();
      const KeyTile tile = find_keys<Traits>(work, unmasked, place);
      const auto mask_terms = scoring_.read_mask_terms(work, tile);
      mma_wait<0>();
      scores.pin();
      Stages::consumer_release(key_stage);
      const bool is_last = place + kTileN >= keys.end;
      if (__builtin_expect(rescores | tile.is_masked | is_last, 0)) {  // one branch for all three
        if (is_last) Smem::Queries::consumer_release(queries);
        scoring_.apply_score(scores, work, tile.first);
        if (tile.is_masked) scoring_.apply_mask(scores, work, tile.first, mask_terms);
      }

      float rescale[2];
      softmax.template weigh<Traits::kPingPongLength>(scores, rescale, pingpong_);
      Weights weights;
      round_weights(weights, scores);
      add_values(acc_o, rescale, weights, values, [&] {
        if (!is_last) key_stage = stages_.consumer_wait();
      });
    } while ((place += kTileN) < keys.end);

    float norms[2];
    Epilogue<Traits>::close_rows(p_, work, first_row_, softmax, scoring_.softmax_scale(work),
                                 norms);
    Epilogue<Traits>::store(p_, work, first_row_, acc_o, norms);
  }

  static NK_DEVICE void start_scores(Scores& scores, uint32_t queries, uint32_t keys) {
    mma_begin();
#pragma unroll
    for (int d = 0; d < kFirstDepth; d += kDepth) {
      mma<typename Traits::ScoreAtom>(scores, Smem::TileQ::descriptor(queries, 0, d),
                                      Smem::TileK::descriptor(keys, 0, d), d > 0);
    }
    mma_commit();
  }

  // These start from zero too. Registers leave room for half of the keys at a time.
  static NK_DEVICE void add_other_channels(Scores& scores, uint32_t queries, uint32_t keys) {
    using Half = Accumulator<kTileN / 2>;
    Half rest = {};
#pragma unroll
    for (int key = 0; key < kTileN; key += kTileN / 2) {
      mma_begin();
#pragma unroll
      for (int d = kFirstDepth; d < Traits::kHeadDimQk; d += kDepth) {
        mma<typename Traits::HalfScoreAtom>(rest, Smem::TileQ::descriptor(queries, 0, d),
                                            Smem::TileK::descriptor(keys, key, d), d > kFirstDepth);
      }
      mma_commit();
      mma_wait<0>();
      scores.pin();
      rest.pin();
#pragma unroll
      for (int i = 0; i < Half::kSize; ++i) scores[key / 2 + i] += rest[i];
    }
  }

  // A word holds a row's weights from two blocks of 8 keys. V's keys are stored in that order.
  static NK_DEVICE void round_weights(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int word = 0; word < Scores::kSize / 4; ++word) {
      const float* own = scores.values + word / 2 * 8 + word % 2 * 2;
      weights[word] = join_pairs(pack<e4m3>(own[0], own[1]), pack<e4m3>(own[4], own[5]));
    }
  }

  template <class Product>
  static NK_DEVICE void start_values(Product& product, const Weights& weights, uint32_t values,
                                     int channel, bool accumulate) {
    mma_begin();
#pragma unroll
    for (int key = 0; key < kTileN; key += kDepth) {
      const uint64_t v = Smem::TileV::descriptor(values, channel, key);
      mma<typename Traits::ValueAtom>(product, weights + key / 8, v, accumulate || key > 0);
    }
    mma_commit();
  }

  // acc_o = acc_o * rescale + weights @ values, with `meanwhile` under the last MMAs.
  template <class Meanwhile>
  static NK_DEVICE void add_values(AccO& acc_o, const float (&rescale)[2], const Weights& weights,
                                   typename Stages::Stage values, Meanwhile meanwhile) {
    if constexpr (Traits::kPromotes) {
      Partial partial = {};
#pragma unroll
      for (int channel = 0; channel < Traits::kHeadDimV; channel += Traits::kPartialWidth) {
        start_values(partial, weights, values.data, channel, false);
        const bool is_last = channel + Traits::kPartialWidth == Traits::kHeadDimV;
        if (is_last) meanwhile();
        mma_wait<0>();
        partial.pin();
        if (is_last) Stages::consumer_release(values);
        float* const accum = acc_o.values + channel / 2;
#pragma unroll
        for (int i = 0; i < Partial::kSize; ++i)
          accum[i] = fmaf(accum[i], rescale[Partial::half(i)], partial[i]);
      }
    } else {
      acc_o.scale_rows(rescale);
      acc_o.pin();
      start_values(acc_o, weights, values.data, 0, true);
      meanwhile();
      mma_wait<0>();
      acc_o.pin();
      Stages::consumer_release(values);
    }
  }

  const Params& p_;
  const int first_row_;  // of this warp, within the tile
  const PingPong<Traits::kConsumers> pingpong_;
  typename Smem::Queries queries_;
  Stages stages_ = Smem::stages();
  HopperScoring<Traits> scoring_;
};

}  // namespace nk::attention
