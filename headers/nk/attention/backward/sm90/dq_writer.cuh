// Sums dQ over the tiles of keys, always in their order, so that each run gives the same bits.
#pragma once

#include "nk/attention/backward/sm90/shared_storage.cuh"

namespace nk::attention::backward {

// One thread, with one buffer. Writers take the steps in turn, so one waits for memory while the
// consumers fill another's buffer.
//
// A counter for each tile of queries says how many shares its sums hold. The first share is stored
// and not added, so nothing has to clear them. The last takes the sums back to the consumers, who
// write the result, so nothing has to convert them either.
template <class Traits>
NK_DEVICE void write_dq(uint32_t writer) {
  using Smem = SharedStorage<Traits>;
  const auto buffer = Smem::dq(writer);
  for (uint32_t steps = writer;; steps += Traits::kDqStages) {
    const auto stage = Smem::template stages<kScores>().after(steps).consumer_wait();
    const DqOrder order = Smem::step_order(steps).dq;
    if (order.bytes == 0) return;
    stage.empty().arrive();

    const uint32_t rank = order.visit.rank();
    const bool reads_back = order.visit.is_last() && rank > 0;
    if (!reads_back) buffer.ready.arrive();
    if (rank > 0) {
      while (load_acquire(order.counter) < rank) {
      }
      fence_async_global();
    }
    if (reads_back) {
      buffer.ready.arrive_expecting(order.bytes);
      bulk_load(buffer.data, order.sums, order.bytes, buffer.ready);
    }
    buffer.filled.wait(steps / Traits::kDqStages % 2);
    if (order.visit.is_last()) continue;

    rank > 0 ? bulk_add(order.sums, buffer.data, order.bytes)
             : bulk_store(order.sums, buffer.data, order.bytes);
    finish_bulk_writes();
    fence_async_global();
    store_release(order.counter, rank + 1);
  }
}

}  // namespace nk::attention::backward
