// What loads a Hopper attention kernel's operands: one thread, or else whole warps that take turns.
#pragma once

#include "nk/attention/hopper_memory.cuh"
#include "nk/attention/key_sources.cuh"

namespace nk::attention {

// Of the queries of one consumer.
template <class Traits>
NK_DEVICE BoxOrigin query_origin(const typename Traits::Params& p, const Work& work, int consumer) {
  const int b = work.sequence.b, h = work.sequence.h;
  if constexpr (Traits::kIsPlanned) {
    return {0, h, work.tokens.first_query + work.first_query + consumer * p.strip_queries, b};
  }
  return {0, work.first_query + consumer * kMmaRows, h, b};
}

// Loads go out in the order in which their slots come free. Loaders that take turns must not
// outnumber the slots, or one could get two laps ahead of a barrier.
template <class Traits, class Source>
class HopperLoader {
  using Params = typename Traits::Params;
  using Memory = HopperMemory<Traits>;
  using TileQ = typename Memory::TileQ;
  static constexpr int kLoaders = Traits::kLoaders;
  static_assert(kLoaders <= Traits::kStages);

  // A tile claimed earlier might have found a block that is free sooner; one claimed later is late.
  static constexpr int kClaimAhead = 3 * Traits::kTileN;

 public:
  NK_DEVICE HopperLoader(const Params& p, int loader)
      : p_(p), leads_(kLoaders == 1 || (loader == 0 && lane_index() == 0)), turns_away_(loader) {}

  NK_DEVICE void run() {
    auto queue = Memory::queue();
    for (uint32_t tiles = 0;; ++tiles) {
      const auto slot = queue.take();
      const Work& work = shared_at<Work>(slot.data);
      if (work.keys.empty()) break;
      load_tile(work, tiles);
      // A lone loader need not, since the consumers cannot be done with a tile before it is.
      if constexpr (kLoaders > 1) {
        __syncwarp();
        Memory::Queue::release(slot);
      }
    }
    if constexpr (!Memory::kIsFp8) load_owed_values();
  }

 private:
  NK_DEVICE void load_tile(const Work& work, uint32_t tiles) {
    const KeyRange keys = work.keys;
    const int b = work.sequence.b, h = work.sequence.h;
    const int head_k = h / p_.heads_per_k, head_v = h / p_.heads_per_v;
#pragma unroll 1
    for (int place = keys.first; place < keys.end; place += Traits::kTileN) {
      const int key = Traits::kListsKeys ? work.listed_at(place, Traits::kTileN).first : place;
      const int before = Traits::kIsPlanned ? work.tokens.first_key : 0;
      const int end = before + work.sequence.len_kv;
      load<typename Memory::TileK, kKeys>({before + key, end, head_k, b});
      if constexpr (Traits::kStagedBytes > 0) {
        const auto staged = staging_.acquire();
        Memory::TileStaged::load(staged.data, p_.staged, work.first_query, key, h, b, staged.full);
      }
      if constexpr (!Memory::kIsFp8) load_owed_values();
      owed_ = {before + key, end, head_v, b};
      if (leads_ && place == keys.first) load_queries(work, tiles);
      if constexpr (Memory::kIsFp8) load_owed_values();

      const int left = keys.end - place;
      if (left <= kClaimAhead && (place == keys.first || left > kClaimAhead - Traits::kTileN)) {
        if (leads_) Memory::nearly_loaded().arrive();
      }
      if constexpr (kLoaders > 1) __syncwarp();
    }
  }

  NK_DEVICE void load_queries(const Work& work, uint32_t tiles) {
    int bytes = TileQ::kBytes;
    if constexpr (Traits::kIsPlanned) bytes = p_.query_box_rows * TileQ::kSlabs * kSlabRowBytes;
#pragma unroll 1
    for (int consumer = 0; consumer < Traits::kConsumers; ++consumer) {
      const BoxOrigin at = query_origin<Traits>(p_, work, consumer);
      const auto slot = Memory::queries(consumer).after(tiles).acquire(bytes);
      TileQ::load(slot.data, p_.q, at.row, 0, at.inner_batch, at.outer_batch, slot.full);
    }
  }

  NK_DEVICE void load_owed_values() {
    if (owed_.first >= 0) load<typename Memory::TileV, kValues>(owed_);
  }

  template <class Tile, Side Which>
  NK_DEVICE void load(KeyPlace at) {
    if (kLoaders == 1 || turns_away_-- == 0) {
      Source::template load<Tile, Which>(p_, stages_, at);
      turns_away_ = kLoaders - 1;
    } else {
      stages_.advance();
    }
  }

  const Params& p_;
  const bool leads_;
  int turns_away_;
  typename Memory::Stages stages_ = Memory::stages();
  typename Memory::Staging staging_ = Memory::staging();
  KeyPlace owed_ = {-1};  // in 16 bits, values trail their keys by a step
};

}  // namespace nk::attention
