// A consumer warpgroup of an FP8 attention kernel: 64 queries, one tile of keys at a time.
#pragma once

#include "nk/attention/hopper_scoring.cuh"
#include "nk/attention/output.cuh"

namespace nk::attention {

// In FP8 the softmax takes as long as the MMAs, so the aim is as many consumers as registers allow.
// Each does one thing at a time, and P @ V takes the registers that the scores leave. They
// take turns to start the softmax.
//
// The MMA keeps only about 14 bits of a running sum. Unless the fast sum is asked for, each step's
// product starts from zero, and is added to the sums as they are rescaled.
template <class Traits>
class Fp8Mainloop {
  using Params = typename Traits::Params;
  using Memory = HopperMemory<Traits>;
  using Stages = typename Memory::Stages;
  using Scores = Accumulator<Traits::kTileN>;
  using Sums = Accumulator<Traits::kWidthV>;
  using Part = Accumulator<Traits::kPartWidth>;
  using Weights = uint32_t[Scores::kSize / 4];
  static constexpr int kTileN = Traits::kTileN, kDepth = kMmaDepth<e4m3>;

  // A row's largest weight is exactly 256, which e4m3 holds, and small ones do not vanish.
  using Softmax = attention::Softmax<0, 8>;

 public:
  NK_DEVICE Fp8Mainloop(const Params& p, int warp)
      : p_(p),
        first_row_(warp * kWarpRows),
        turns_{warp / kWarpsPerGroup},
        queries_(Memory::queries(turns_.consumer)),
        scoring_(p, first_row_) {}

  NK_DEVICE void run() {
    turns_.start();
    auto queue = Memory::queue();
    // With the wait at the top of the loop, ptxas would take the warp to have diverged.
    auto slot = queue.take();
#pragma unroll 1
    while (true) {
      const Work& work = shared_at<Work>(slot.data);
      const KeyRange keys = {uniform(work.keys.first), uniform(work.keys.end)};
      if (keys.empty()) return;
      attend(work, keys);
      __syncwarp();
      Memory::Queue::release(slot);
      slot = queue.take();
    }
  }

 private:
  NK_DEVICE void attend(const Work& work, KeyRange keys) {
    const KeyRange unmasked = {uniform(work.unmasked.first), uniform(work.unmasked.end)};
    Softmax softmax;
    softmax.set_scale(scoring_.softmax_scale(work));
    Sums sums = {};
    const auto queries = queries_.take();
    int place = keys.first;
#pragma unroll 1
    do {
      Scores scores = {};
      multiply_keys(scores, queries.data);
      if (place + kTileN >= keys.end) Memory::Queries::release(queries);
      const KeyTile tile = find_keys<Traits>(work, unmasked, place);
      const auto mask_terms = scoring_.read_mask_terms(work, tile);
      scoring_.apply_score(scores, work, tile.first);
      if (tile.is_masked) scoring_.apply_mask(scores, work, tile.first, mask_terms);

      float shrink[2] = {1, 1};
      const bool shrinks = softmax.weigh(scores, shrink, turns_);
      Weights weights;
      round_weights(weights, scores);
      const auto values = stages_.take();
      if constexpr (Traits::kPromotes) {
        promote_values(sums, shrink, weights, values);
      } else {
        if (shrinks) rescale(sums, shrink);
        multiply_values(sums, weights, values.data, 0, true);
        Stages::release(values);
      }
    } while ((place += kTileN) < keys.end);

    float shares[2];
    Output<Traits>::close_rows(p_, work, first_row_, softmax, scoring_.softmax_scale(work), shares);
    Output<Traits>::store(p_, work, first_row_, sums, shares);
  }

  NK_DEVICE void multiply_keys(Scores& scores, uint32_t queries) {
    const auto keys = stages_.take();
    mma_begin();
#pragma unroll
    for (int d = 0; d < Traits::kDepthQk; d += kDepth) {
      mma<typename Traits::ScoreAtom>(scores, Memory::TileQ::descriptor(queries, 0, d),
                                      Memory::TileK::descriptor(keys.data, 0, d), d > 0);
    }
    mma_commit();
    mma_wait<0>();
    scores.pin();
    Stages::release(keys);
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
  static NK_DEVICE void multiply_values(Product& product, const Weights& weights, uint32_t values,
                                        int channel, bool accumulate) {
    mma_begin();
#pragma unroll
    for (int key = 0; key < kTileN; key += kDepth) {
      const uint64_t v = Memory::TileV::descriptor(values, channel, key);
      mma<typename Traits::ValueAtom>(product, weights + key / 8, v, accumulate || key > 0);
    }
    mma_commit();
    mma_wait<0>();
    product.pin();
  }

  static NK_DEVICE void promote_values(Sums& sums, const float (&shrink)[2], const Weights& weights,
                                       typename Stages::Slot values) {
#pragma unroll
    for (int channel = 0; channel < Traits::kWidthV; channel += Traits::kPartWidth) {
      Part part = {};
      multiply_values(part, weights, values.data, channel, false);
      if (channel + Traits::kPartWidth == Traits::kWidthV) Stages::release(values);
      float* const sum = sums.values + channel / 2;
#pragma unroll
      for (int i = 0; i < Part::kSize; ++i) sum[i] = fmaf(sum[i], shrink[Part::half(i)], part[i]);
    }
  }

  static NK_DEVICE void rescale(Sums& sums, const float (&shrink)[2]) {
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) sums[i] *= shrink[Sums::half(i)];
  }

  const Params& p_;
  const int first_row_;  // of this warp, within the tile
  const Turns<Traits::kConsumers> turns_;
  typename Memory::Queries queries_;
  Stages stages_ = Memory::stages();
  HopperScoring<Traits> scoring_;
};

}  // namespace nk::attention
