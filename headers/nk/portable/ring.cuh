// Slots that a whole block fills and drains in turn, with one group of copies for each.
#pragma once

#include "nk/primitives/shared.cuh"

namespace nk {

template <int Stages, int SlotBytes>
class CopyRing {
 public:
  static constexpr int kBytes = Stages * SlotBytes;

  // Before the first `advance`, all but the last slot are to be on their way.
  static NK_DEVICE uint32_t slot(int index) { return shared_memory() + index * SlotBytes; }

  // Waits for this thread's copies into the next slot. Once the block has met, that one is `full`,
  // and the one before it is `free`.
  NK_DEVICE void advance() {
    await_copies<Stages - 2>();
    free = full;
    full = full == slot(Stages - 1) ? slot(0) : full + SlotBytes;
  }

  uint32_t full = slot(Stages - 1), free;
};

}  // namespace nk
