// A consumer warpgroup of a Hopper attention kernel: 64 queries, one tile of keys at a time.
#pragma once

#include "nk/attention/hopper_memory.cuh"
#include "nk/attention/output.cuh"
#include "nk/hopper/chunk.cuh"

namespace nk::attention {

// A step starts Q @ K for its own keys and P @ V for the last step's, and takes its softmax while
// the second runs. Steps follow one another across tiles too: a tile's first scores are computed
// beside the last values of the tile before, so the tensor cores never drain.
//
// Consumers take turns to start their MMAs, which keeps one's softmax under another's MMAs.
template <class Traits>
class HopperMainloop {
  using Params = typename Traits::Params;
  using Element = typename Traits::Element;
  using Memory = HopperMemory<Traits>;
  using Stages = typename Memory::Stages;
  using Queue = typename Memory::Queue;
  using Scores = Accumulator<Traits::kTileN>;
  using Sums = Accumulator<Traits::kWidthV>;
  static constexpr int kTileN = Traits::kTileN, kConsumers = Traits::kConsumers;

  // The keys of one step.
  struct Step {
    typename Queue::Slot tile;
    int key;
    bool opens_tile, masked;

    NK_DEVICE const Work& work() const { return shared_at<Work>(tile.data); }
  };

 public:
  NK_DEVICE HopperMainloop(const Params& p, int warp)
      : p_(p),
        consumer_(warp / kWarpsPerGroup),
        first_row_(warp * kWarpRows),
        queries_(Memory::queries(consumer_)),
        softmax_(softmax_scale()) {}

  NK_DEVICE void run() {
    if (consumer_ == kConsumers - 1) pass_turn();
    if (!open_tile()) return;
    next_ = stages_.take();
    step<false>();
#pragma unroll 1
    while (advance()) step<true>();

    start_values(next_.data);
    float shares[2];
    close_rows(shares);
    finish_values(next_);
    store(shares);
  }

 private:
  NK_DEVICE bool advance() {
    last_ = now_;
    now_.key += kTileN;
    now_.opens_tile = false;
    return now_.key < end_key_ || open_tile();
  }

  NK_DEVICE bool open_tile() {
    now_.tile = queue_.take();
    now_.opens_tile = true;
    const Work& work = now_.work();
    now_.key = uniform(work.keys.first);
    end_key_ = uniform(work.keys.end);
    unmasked_ = {uniform(work.unmasked.first), uniform(work.unmasked.end)};
    if (now_.key >= end_key_) return false;
    query_slot_ = queries_.take();
    if constexpr (Traits::kQueriesInRegisters) read_queries();
    return true;
  }

  template <bool kFollowsAStep>
  NK_DEVICE void step() {
    const auto keys = next_;
    await_turn();
    start_scores(keys.data);
    typename Stages::Slot values;
    if constexpr (kFollowsAStep) {
      values = stages_.take();
      start_values(values.data);
    }
    pass_turn();

    float shares[2];
    if (kFollowsAStep && now_.opens_tile) close_rows(shares);
    mma_wait<kFollowsAStep>();
    scores_.pin();
    Stages::release(keys);
    if (!Traits::kQueriesInRegisters && now_.key + kTileN >= end_key_) {
      Memory::Queries::release(query_slot_);
    }
    apply_score();
    apply_mask();
    float shrink[2];
    const bool shrinks = softmax_.weigh(scores_, shrink);
    scores_.pin();
    // Here, this wait's loop also keeps ptxas from moving the wait for P @ V above the softmax.
    next_ = stages_.take();

    if constexpr (kFollowsAStep) {
      finish_values(values);
      if (now_.opens_tile) {
        store(shares);
      } else if (shrinks) {
#pragma unroll
        for (int i = 0; i < Sums::kSize; ++i) sums_[i] *= shrink[Sums::half(i)];
      }
      scores_.pin();
    }
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 2) {
      weights_[i / 2] = pack<Element>(scores_[i], scores_[i + 1]);
    }
  }

  NK_DEVICE void read_queries() {
    const uint32_t rows = query_slot_.data + first_row_ % kMmaRows * kSlabRowBytes;
#pragma unroll
    for (int slab = 0; slab < Memory::TileQ::kSlabs; ++slab) {
      held_queries_[slab].read(rows + slab * Memory::TileQ::kSlabBytes);
    }
    fence_async_proxy();
    __syncwarp();
    Memory::Queries::release(query_slot_);
  }

  NK_DEVICE void start_scores(uint32_t keys) {
    mma_begin();
#pragma unroll
    for (int d = 0; d < Traits::kDepthQk; d += kMmaDepth) {
      const uint64_t k = Memory::TileK::descriptor(keys, 0, d);
      if constexpr (Traits::kQueriesInRegisters) {
        mma<typename Traits::ScoreAtom>(scores_, held_queries_[d / 64].words + d % 64 / 4, k,
                                        d > 0);
      } else {
        const uint64_t q = Memory::TileQ::descriptor(query_slot_.data, 0, d);
        mma<typename Traits::ScoreAtom>(scores_, q, k, d > 0);
      }
    }
    mma_commit();
  }

  NK_DEVICE void start_values(uint32_t values) {
    if (last_.masked) clear_dead_values(values);
    mma_begin();
#pragma unroll
    for (int key = 0; key < kTileN; key += kMmaDepth) {
      const uint64_t v = Memory::TileV::descriptor(values, 0, key);
      mma<typename Traits::ValueAtom>(sums_, weights_ + key / 4, v, key > 0 || !last_.opens_tile);
    }
    mma_commit();
  }

  NK_DEVICE void finish_values(typename Stages::Slot values) {
    mma_wait<0>();
    sums_.pin();
    Stages::release(values);
  }

  // Rows of V that no query of the sequence sees may hold NaN, which a weight of 0 would not hide.
  // Each consumer clears them all, so none waits for another. TMA has zeroed those past the tensor.
  NK_DEVICE void clear_dead_values(uint32_t tile) const {
    using TileV = typename Memory::TileV;
    const Sequence& at = last_.work().sequence;
    const int first = uniform(Traits::first_key(p_, at, 0)) - last_.key;
    const int end = uniform(at.len_kv) - last_.key;
    if (first <= 0 && end >= min(kTileN, p_.seq_kv - last_.key)) return;

    constexpr int kUnitsPerRow = kSlabRowBytes / sizeof(uint4);
    const int thread = threadIdx.x % kWarpgroupSize;
#pragma unroll 1
    for (int rows = 0; rows < kTileN; rows += kWarpgroupSize / kUnitsPerRow) {
      const int row = rows + thread / kUnitsPerRow;
      if (row >= first && row < end) continue;
#pragma unroll
      for (int slab = 0; slab < TileV::kSlabs; ++slab) {
        shared_at<uint4>(tile + slab * TileV::kSlabBytes + rows * kSlabRowBytes + thread * 16) = {};
      }
    }
    fence_async_proxy();
    NamedBarrier<kWarpgroupSize>{1 + kConsumers + consumer_}.sync();
  }

  // Without a score functor the scale is folded into the exponent, where it must be positive.
  NK_DEVICE float softmax_scale() const {
    return Traits::kHasScore || p_.scale == 0 ? 1 : fabsf(p_.scale);
  }

  NK_DEVICE void apply_score() {
    if constexpr (Traits::kStagedBytes > 0) {
      using Staged = Chunk<typename Traits::Staged>;
      const auto slot = staging_.take();
      const uint32_t rows = slot.data + first_row_ * kSlabRowBytes;
#pragma unroll
      for (int slab = 0; slab < Memory::TileStaged::kSlabs; ++slab) {
        Staged staged;
        staged.read(rows + slab * Memory::TileStaged::kSlabBytes);
#pragma unroll
        for (int i = 0; i < Staged::kValues; i += 2) {
          rescore(slab * Staged::kValues + i, staged.pair(i).x);
          rescore(slab * Staged::kValues + i + 1, staged.pair(i).y);
        }
      }
      fence_async_proxy();
      __syncwarp();
      Memory::Staging::release(slot);
    } else if constexpr (Traits::kHasScore) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) rescore(i, 0);
    } else if (p_.scale <= 0) {
#pragma unroll
      for (float& score : scores_.values) score *= p_.scale == 0 ? 0.0f : -1.0f;
    }
  }

  NK_DEVICE void rescore(int i, float staged) {
    scores_[i] = Traits::score(p_, now_.work().sequence, query_of(i), key_of(i),
                               scores_[i] * p_.scale, staged);
  }

  NK_DEVICE void apply_mask() {
    now_.masked = now_.key < unmasked_.first || now_.key + kTileN > unmasked_.end;
    if (!now_.masked) return;
    const Sequence at = now_.work().sequence;
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores_[i] = Traits::mask(p_, at, query_of(i), key_of(i)) ? scores_[i] : -kInfinity;
    }
  }

  NK_DEVICE int query_of(int i) const {
    return now_.work().first_query + first_row_ + Scores::row(i);
  }
  NK_DEVICE int key_of(int i) const { return now_.key + Scores::column(i); }

  NK_DEVICE void close_rows(float (&shares)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shares[half] = Output<Traits>::close_row(p_, last_.work(), first_row_ + Sums::row(2 * half),
                                               softmax_.total(half), softmax_scale());
    }
    softmax_.reset();
  }

  NK_DEVICE void store(const float (&shares)[2]) const {
    const Work work = last_.work();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + Sums::row(2 * half);
      Output<Traits>::store_row(p_, work, row, half, sums_, shares[half]);
    }
    __syncwarp();
    Queue::release(last_.tile);
  }

  using Turn = NamedBarrier<2 * kWarpgroupSize>;

  NK_DEVICE void await_turn() const {
    if constexpr (kConsumers > 1) Turn{1 + consumer_}.sync();
  }

  NK_DEVICE void pass_turn() const {
    if constexpr (kConsumers > 1) Turn{consumer_ + 1 == kConsumers ? 1 : consumer_ + 2}.arrive();
  }

  const Params& p_;
  const int consumer_;
  const int first_row_;  // of this warp, within the tile
  typename Memory::Queries queries_;
  Stages stages_ = Memory::stages();
  typename Memory::Staging staging_ = Memory::staging();
  Queue queue_ = Memory::queue();

  Step now_, last_;
  typename Stages::Slot next_;  // the next step's keys, or else the last values of all
  int end_key_;
  KeyRange unmasked_;
  typename Memory::Queries::Slot query_slot_;
  Chunk<Element> held_queries_[Memory::TileQ::kSlabs];

  Softmax softmax_;
  // The first MMA overwrites these two, but NVRTC 12.8 serialises wgmma if they are unset.
  Scores scores_ = {};
  Sums sums_ = {};
  uint32_t weights_[Scores::kSize / 2];  // the last step's, rounded
};

}  // namespace nk::attention
