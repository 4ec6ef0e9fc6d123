// The thread that loads a Hopper attention kernel's operands.
#pragma once

#include "nk/attention/hopper_memory.cuh"
#include "nk/primitives/shared.cuh"

namespace nk::attention {

// Loads go out in the order in which their slots come free.
template <class Traits>
class HopperLoader {
  using Params = typename Traits::Params;
  using Memory = HopperMemory<Traits>;
  using TileQ = typename Memory::TileQ;
  using TileK = typename Memory::TileK;
  using TileV = typename Memory::TileV;

  // A tile claimed earlier might have found a block that is free sooner; one claimed later is late.
  static constexpr int kClaimAhead = 3 * Traits::kTileN;

 public:
  NK_DEVICE explicit HopperLoader(const Params& p) : p_(p) {}

  NK_DEVICE void run() {
    auto queue = Memory::queue();
    for (uint32_t tiles = 0;; ++tiles) {
      // No release: the scheduler writes nothing more until it hears that this is nearly loaded.
      const Work& work = shared_at<Work>(queue.take().data);
      const KeyRange keys = work.keys;
      if (keys.empty()) break;
      const int b = work.sequence.b, h = work.sequence.h, first_query = work.first_query;
      const int* listed = work.listed;
      const int head_k = h / p_.heads_per_k, head_v = h / p_.heads_per_v;
#pragma unroll 1
      for (int place = keys.first; place < keys.end; place += Traits::kTileN) {
        const int key = Traits::kListsKeys ? KeyTile::of_entry(*listed++).first : place;
        const auto slot = stages_.acquire(TileK::kBytes);
        TileK::load(slot.data, p_.k, key, 0, head_k, b, slot.full);
        if constexpr (Traits::kStagedBytes > 0) {
          const auto staged = staging_.acquire();
          Memory::TileStaged::load(staged.data, p_.staged, first_query, key, h, b, staged.full);
        }
        if constexpr (!Memory::kIsFp8) load_owed_values();
        owed_ = {0, key, head_v, b};
        if (place == keys.first) load_queries(first_query, h, b, tiles);
        if constexpr (Memory::kIsFp8) load_owed_values();

        const int left = keys.end - place;
        if (left <= kClaimAhead && (place == keys.first || left > kClaimAhead - Traits::kTileN)) {
          Memory::nearly_loaded().arrive();
        }
      }
    }
    if constexpr (!Memory::kIsFp8) load_owed_values();
  }

 private:
  NK_DEVICE void load_queries(int first, int h, int b, uint32_t tiles) {
#pragma unroll 1
    for (int consumer = 0; consumer < Traits::kConsumers; ++consumer) {
      const auto slot = Memory::queries(consumer).after(tiles).acquire();
      TileQ::load(slot.data, p_.q, first + consumer * kMmaRows, 0, h, b, slot.full);
    }
  }

  NK_DEVICE void load_owed_values() {
    if (owed_.row < 0) return;
    const auto slot = stages_.acquire(TileV::kBytes);
    TileV::load(slot.data, p_.v, 0, owed_.row, owed_.inner_batch, owed_.outer_batch, slot.full);
  }

  const Params& p_;
  typename Memory::Stages stages_ = Memory::stages();
  typename Memory::Staging staging_ = Memory::staging();
  BoxOrigin owed_ = {0, -1};  // in 16 bits, values trail their keys by a step
};

}  // namespace nk::attention
