// A consumer warpgroup of a 16-bit attention kernel: 64 queries, one tile of keys at a time.
#pragma once

#include "nk/attention/common/epilogue.cuh"
#include "nk/attention/sm90/clear_rows.cuh"
#include "nk/attention/sm90/scoring.cuh"
#include "nk/primitives/sm90/chunk.cuh"
#include "nk/primitives/sm90/pingpong.cuh"

namespace nk::attention {

// A step starts Q @ K for its own keys and P @ V for the last step's, and takes its softmax while
// the second runs. Steps follow one another across tiles too: a tile's first scores are computed
// beside the last values of the tile before, so the tensor cores never drain.
//
// Consumers start their MMAs in ping-pong order, which keeps one's softmax under another's MMAs.
template <class Traits>
class OverlappedMainloop {
  using Params = typename Traits::Params;
  using Element = typename Traits::Element;
  using Smem = SharedStorage<Traits>;
  using Stages = typename Smem::Stages;
  using Queue = typename Smem::Queue;
  using Scores = Accumulator<Traits::kTileN>;
  using AccO = Accumulator<Traits::kHeadDimV>;
  static constexpr int kTileN = Traits::kTileN;
  static constexpr int kDepth = kMmaDepth<Element>;

  // Most steps are steady: they lie within a tile, and neither they nor the step before have a
  // mask. Those have a loop of their own, which does not look for the largest score. If that proves
  // too large, the step is taken again as a first one, which has no values before it.
  static_assert(!Traits::kHasSteadySteps || !(Traits::kHasScore || Traits::kHasDropout),
                "A steady step takes the scores as they are.");

  // The keys of one step.
  struct Step {
    typename Queue::Stage tile;
    int place;
    KeyTile keys;
    bool opens_tile;

    NK_DEVICE const Work& work() const { return shared_at<Work>(tile.data); }
  };

 public:
  NK_DEVICE OverlappedMainloop(const Params& p, int warp)
      : p_(p),
        pingpong_{warp / kWarpsPerGroup},
        first_row_(warp * kWarpRows),
        queries_(Smem::queries(pingpong_.consumer)),
        scoring_(p, first_row_) {}

  NK_DEVICE void run() {
    pingpong_.start();
    if (!open_tile()) return;
    next_ = stages_.consumer_wait();
#pragma unroll 1
    do {
      step</*FollowsAStep=*/false>();
    } while (!take_later_steps());

    start_values(next_.data, last_.keys.is_masked);
    float norms[2];
    close_rows(norms);
    finish_values(next_);
    store(norms);
  }

 private:
  // Returns false if the last one must be taken again.
  NK_DEVICE bool take_later_steps() {
#pragma unroll 1
    while (true) {
      if (Traits::kHasSteadySteps && !now_.keys.is_masked) {
#pragma unroll 1
        while (now_.place + kTileN < steady_end_) {
          move_on();
          if (!steady_step()) {
            steady_end_ = 0;  // so that such scores cost a tile only one step
            return false;
          }
        }
      }
      if (!advance()) return true;
      step</*FollowsAStep=*/true>();
    }
  }

  NK_DEVICE void move_on() {
    last_ = now_;
    now_.place += kTileN;
    now_.opens_tile = false;
  }

  NK_DEVICE bool advance() {
    move_on();
    return now_.place < end_place_ || open_tile();
  }

  NK_DEVICE bool open_tile() {
    now_.tile = queue_.consumer_wait();
    now_.opens_tile = true;
    const Work& work = now_.work();
    now_.place = uniform(work.keys.first);
    end_place_ = uniform(work.keys.end);
    unmasked_ = {uniform(work.unmasked.first), uniform(work.unmasked.end)};
    if (now_.place >= end_place_) return false;
    if constexpr (Traits::kHasSteadySteps) {
      // A tile's last step is not steady, if it must release the queries.
      steady_end_ =
          min(unmasked_.end - (kTileN - 1), end_place_ - kTileN * !Traits::kQueriesInRegisters);
      if (uniform(scoring_.rescores(work))) steady_end_ = 0;
    }
    query_stage_ = queries_.consumer_wait();
    if constexpr (Traits::kQueriesInRegisters) read_queries();
    return true;
  }

  template <bool FollowsAStep>
  NK_DEVICE void step() {
    const auto keys = next_;
    typename Stages::Stage values;
    if constexpr (FollowsAStep) {
      values = start_both(keys, last_.keys.is_masked);
    } else {
      // All consumers must take as many turns, so a step that some may repeat takes none.
      if constexpr (!Traits::kHasSteadySteps) pingpong_.await();
      start_scores(keys.data);
      if constexpr (!Traits::kHasSteadySteps) pingpong_.pass();
    }

    now_.keys = find_keys<Traits>(now_.work(), unmasked_, now_.place);
    float norms[2];
    if (FollowsAStep && now_.opens_tile) close_rows(norms);
    const auto mask_terms = scoring_.read_mask_terms(now_.work(), now_.keys);
    mma_wait<FollowsAStep>();
    scores_.pin();
    Stages::consumer_release(keys);
    if (!Traits::kQueriesInRegisters && now_.place + kTileN >= end_place_) {
      Smem::Queries::consumer_release(query_stage_);
    }
    scoring_.apply_score(scores_, now_.work(), now_.keys.first);
    if (now_.keys.is_masked) scoring_.apply_mask(scores_, now_.work(), now_.keys.first, mask_terms);
    if (!FollowsAStep || (Traits::kHasScales && now_.opens_tile)) {
      softmax_.set_scale(scoring_.softmax_scale(now_.work()));
    }
    float rescale[2];
    const bool rescales = softmax_.weigh(scores_, rescale);
    scoring_.apply_dropout(scores_, now_.work(), now_.keys.first);
    scores_.pin();
    // Here, this wait's loop also keeps ptxas from moving the wait for P @ V above the softmax.
    next_ = stages_.consumer_wait();

    if constexpr (FollowsAStep) finish_values(values);
    if (now_.opens_tile) {
      if constexpr (FollowsAStep) store(norms);
    } else if (rescales) {
      acc_o_.scale_rows(rescale);
    }
    round_weights();
  }

  // If it fails, it has added the last step's values, and still holds its keys.
  NK_DEVICE bool steady_step() {
    const auto values = start_both(next_, false);
    now_.keys = {now_.place, false};
    mma_wait<1>();
    scores_.pin();
    const bool fits = softmax_.try_to_weigh(scores_, NamedBarrier<kWarpgroupSize>{own_barrier()});
    scores_.pin();
    if (fits) {
      Stages::consumer_release(next_);
      next_ = stages_.consumer_wait();
    }
    finish_values(values);
    round_weights();
    return fits;
  }

  // In this consumer's turn. Returns the stage of the last step's values.
  NK_DEVICE typename Stages::Stage start_both(typename Stages::Stage keys, bool was_masked) {
    pingpong_.await();
    start_scores(keys.data);
    const auto values = stages_.consumer_wait();
    start_values(values.data, was_masked);
    pingpong_.pass();
    return values;
  }

  NK_DEVICE void round_weights() {
    scores_.pin();
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 2) {
      weights_[i / 2] = pack<Element>(scores_[i], scores_[i + 1]);
    }
  }

  NK_DEVICE int own_barrier() const { return pingpong_.kBarriers + pingpong_.consumer; }

  NK_DEVICE void read_queries() {
    const uint32_t rows = query_stage_.data + first_row_ % kMmaRows * kSlabRowBytes;
#pragma unroll
    for (int slab = 0; slab < Smem::TileQ::kSlabs; ++slab) {
      held_queries_[slab].read(rows + slab * Smem::TileQ::kSlabBytes);
    }
    fence_async_proxy();
    __syncwarp();
    Smem::Queries::consumer_release(query_stage_);
  }

  NK_DEVICE void start_scores(uint32_t keys) {
    mma_begin();
#pragma unroll
    for (int d = 0; d < Traits::kHeadDimQk; d += kDepth) {
      const uint64_t k = Smem::TileK::descriptor(keys, 0, d);
      if constexpr (Traits::kQueriesInRegisters) {
        mma<typename Traits::ScoreAtom>(scores_, held_queries_[d / 64].words + d % 64 / 4, k,
                                        d > 0);
      } else {
        const uint64_t q = Smem::TileQ::descriptor(query_stage_.data, 0, d);
        mma<typename Traits::ScoreAtom>(scores_, q, k, d > 0);
      }
    }
    mma_commit();
  }

  NK_DEVICE void start_values(uint32_t values, bool is_masked) {
    if (is_masked) {
      clear_dead_values<Traits, typename Smem::TileV>(p_, last_.work(), last_.keys.first, values,
                                                      own_barrier());
    }
    mma_begin();
#pragma unroll
    for (int key = 0; key < kTileN; key += kDepth) {
      const uint64_t v = Smem::TileV::descriptor(values, 0, key);
      mma<typename Traits::ValueAtom>(acc_o_, weights_ + key / 4, v, key > 0 || !last_.opens_tile);
    }
    mma_commit();
  }

  NK_DEVICE void finish_values(typename Stages::Stage values) {
    mma_wait<0>();
    acc_o_.pin();
    Stages::consumer_release(values);
  }

  NK_DEVICE void close_rows(float (&norms)[2]) {
    const float scale = scoring_.softmax_scale(last_.work());
    Epilogue<Traits>::close_rows(p_, last_.work(), first_row_, softmax_, scale, norms);
    softmax_.reset();
  }

  NK_DEVICE void store(const float (&norms)[2]) const {
    Epilogue<Traits>::store(p_, last_.work(), first_row_, acc_o_, norms);
    __syncwarp();
    Queue::consumer_release(last_.tile);
  }

  const Params& p_;
  const PingPong<Traits::kConsumers> pingpong_;
  const int first_row_;  // of this warp, within the tile
  typename Smem::Queries queries_;
  Stages stages_ = Smem::stages();
  HopperScoring<Traits> scoring_;
  Queue queue_ = Smem::queue();

  Step now_, last_;
  typename Stages::Stage next_;  // the next step's keys, or else the last values of all
  int end_place_, steady_end_;
  KeyRange unmasked_;
  typename Smem::Queries::Stage query_stage_;
  Chunk<Element> held_queries_[Smem::TileQ::kSlabs];

  LazySoftmax<Element> softmax_;
  // The first MMA overwrites these two, but NVRTC 12.8 serialises wgmma if they are unset.
  Scores scores_ = {};
  AccO acc_o_ = {};
  uint32_t weights_[Scores::kSize / 2];  // the last step's, rounded
};

}  // namespace nk::attention
