// What loads a Hopper attention kernel's operands: one thread, or else whole warps, round-robin.
#pragma once

#include "nk/attention/sm90/kv_loads.cuh"
#include "nk/attention/sm90/shared_storage.cuh"

namespace nk::attention {

// Of the queries of one consumer.
template <class Traits>
NK_DEVICE BoxOrigin query_origin(const typename Traits::Params& p, const Work& work, int consumer) {
  const int b = work.sequence.b, h = work.sequence.h;
  if constexpr (Traits::kSplitKv) {
    return {0, h, work.tokens.first_query + work.first_query + consumer * p.strip_queries, b};
  }
  return {0, work.first_query + consumer * kMmaRows, h, b};
}

// A tile claimed earlier might have found a block that is free sooner; one claimed later is late.
// So the scheduler waits until so many keys remain to be loaded, and runs ahead of shorter tiles.
template <class Traits>
constexpr int kClaimAhead = 3 * Traits::kTileN;

// Loads go out in the order in which their stages come free. Loader warps must not
// outnumber the stages, or one could get two phases ahead of a barrier.
template <class Traits, class KvLoad>
class HopperLoader {
  using Params = typename Traits::Params;
  using Smem = SharedStorage<Traits>;
  using TileQ = typename Smem::TileQ;
  static constexpr int kLoaders = Traits::kLoaders;
  static_assert(kLoaders <= Traits::kStages);

 public:
  NK_DEVICE HopperLoader(const Params& p, int loader)
      : p_(p),
        leads_(kLoaders == 1 || (loader == 0 && lane_index() == 0)),
        loads_to_skip_(loader) {}

  NK_DEVICE void run() {
    auto queue = Smem::queue();
    for (uint32_t tiles = 0;; ++tiles) {
      const auto stage = queue.consumer_wait();
      const Work& work = shared_at<Work>(stage.data);
      if (work.keys.empty()) break;
      load_tile(work, tiles);
      // A lone loader need not, since the consumers cannot be done with a tile before it is.
      if constexpr (kLoaders > 1) {
        __syncwarp();
        Smem::Queue::consumer_release(stage);
      }
    }
    if constexpr (Traits::kValuesTrail) load_owed_values();
  }

 private:
  NK_DEVICE void load_tile(const Work& work, uint32_t tiles) {
    const KeyRange keys = work.keys;
    const int b = work.sequence.b, h = work.sequence.h;
    const int head_k = h / p_.heads_per_k, head_v = h / p_.heads_per_v;
#pragma unroll 1
    for (int place = keys.first; place < keys.end; place += Traits::kTileN) {
      const int key = Traits::kBlockSparse ? work.listed_block(place, Traits::kTileN).first : place;
      const int before = Traits::kSplitKv ? work.tokens.first_key : 0;
      const int end = before + work.sequence.len_kv;
      load<typename Smem::TileK, kKeys>({before + key, end, head_k, b});
      if constexpr (Traits::kStagedBytes > 0) {
        const auto staged = staging_.producer_acquire();
        Smem::TileStaged::load(staged.data, p_.staged, work.first_query, key, h, b, staged.full);
      }
      if constexpr (Traits::kValuesTrail) load_owed_values();
      owed_ = {before + key, end, head_v, b};
      if (leads_ && place == keys.first) load_queries(work, tiles);
      if constexpr (!Traits::kValuesTrail && !Traits::kIsLatent) load_owed_values();

      const int left = keys.end - place;
      const bool is_due =
          left <= kClaimAhead<Traits> && left + Traits::kTileN > kClaimAhead<Traits>;
      if (is_due && place != keys.first && leads_) Smem::nearly_loaded().arrive();
      if constexpr (kLoaders > 1) __syncwarp();
    }
  }

  NK_DEVICE void load_queries(const Work& work, uint32_t tiles) {
    int bytes = TileQ::kBytes;
    if constexpr (Traits::kSplitKv) bytes = p_.query_box_rows * TileQ::kSlabs * kSlabRowBytes;
#pragma unroll 1
    for (int consumer = 0; consumer < Smem::kStrips; ++consumer) {
      const BoxOrigin at = query_origin<Traits>(p_, work, consumer);
      const auto stage = Smem::queries(consumer).after(tiles).producer_acquire(bytes);
      TileQ::load(stage.data, p_.q, at.row, 0, at.inner_batch, at.outer_batch, stage.full);
    }
  }

  NK_DEVICE void load_owed_values() {
    if (owed_.first >= 0) load<typename Smem::TileV, kValues>(owed_);
  }

  template <class Tile, Side Which>
  NK_DEVICE void load(KeyPlace at) {
    if (kLoaders == 1 || loads_to_skip_-- == 0) {
      KvLoad::template load<Tile, Which>(p_, stages_, at);
      loads_to_skip_ = kLoaders - 1;
    } else {
      stages_.advance();
    }
  }

  const Params& p_;
  const bool leads_;
  int loads_to_skip_;
  typename Smem::Stages stages_ = Smem::stages();
  typename Smem::Staging staging_ = Smem::staging();
  KeyPlace owed_ = {-1};  // values may trail their keys by a step
};

}  // namespace nk::attention
