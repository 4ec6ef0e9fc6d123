// Barriers in shared memory.
#pragma once

#include "nk/primitives/grid.cuh"

namespace nk {

// An mbarrier. A phase ends when all its arrivals, and all the bytes that they announced, are in.
struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  NK_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  NK_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  NK_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's `copy_word_async`s have landed.
  NK_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Arrives at this barrier's twin in the cluster's block `rank`.
  NK_DEVICE void arrive_in_block(int rank) const {
    const uint32_t twin = in_block(address, rank);
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin) : "memory");
  }

  // Stores four floats in the block that has this barrier, and counts their bytes there.
  NK_DEVICE void send_unit(uint32_t to, const float* values) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
        "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(address)
        : "memory");
  }

  NK_DEVICE bool has_ended(uint32_t parity) const {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address), "r"(parity)
        : "memory");
    return ended;
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
  NK_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred ended;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra retry; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// One of a block's hardware barriers, met by `Threads` threads. Number 0 is __syncthreads's.
template <int Threads>
struct NamedBarrier {
  int number;

  NK_DEVICE void sync() const {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(Threads) : "memory");
  }

  // Syncs, and returns whether any of the threads gave true.
  NK_DEVICE bool any(bool vote) const {
    uint32_t result;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; "
        "}"
        : "=r"(result)
        : "r"(number), "n"(Threads), "r"(uint32_t{vote})
        : "memory");
    return __any_sync(kAllLanes, result);  // so that ptxas knows that the lanes agree
  }

  NK_DEVICE void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(Threads) : "memory");
  }
};

}  // namespace nk
