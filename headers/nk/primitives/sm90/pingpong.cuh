// Orders consumer warpgroups, so that one runs a phase at a time. Left alone they fall into step,
// and then all want the tensor cores, or all the exponential unit, at the same time.
#pragma once

#include "nk/primitives/sm90/barrier.cuh"

namespace nk {

// Consumer i waits at named barrier 1 + i, where the one before it arrives. All of them must wait
// the same number of times.
template <int Consumers>
struct PingPong {
  static constexpr int kBarriers = 1 + Consumers;  // that are spoken for
  int consumer;

  NK_DEVICE void start() const {
    if (consumer == Consumers - 1) pass();
  }

  NK_DEVICE void await() const {
    if constexpr (Consumers > 1) Meeting{1 + consumer}.sync();
  }

  NK_DEVICE void pass(int zero = 0) const {
    if constexpr (Consumers > 1) {
      Meeting{(consumer + 1 == Consumers ? 1 : consumer + 2) + zero}.arrive();
    }
  }

  // ptxas would move a plain arrival above any arithmetic, so this one seems to depend on it.
  NK_DEVICE void pass_after(float result) const { pass(__float_as_int(result) & consumer >> 8); }

 private:
  using Meeting = NamedBarrier<2 * kWarpgroupSize>;
};

}  // namespace nk
