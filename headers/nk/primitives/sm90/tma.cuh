// The tensor memory accelerator. It reads zeros outside a tensor, and drops writes there.
#pragma once

#include "nk/primitives/global.cuh"
#include "nk/primitives/sm90/barrier.cuh"

namespace nk {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// The corner of a box. Every tensor map of ours has these four axes, innermost first.
struct BoxOrigin {
  int column, row, inner_batch, outer_batch;
};

NK_DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

NK_DEVICE void prefetch_to_l2(const TensorMap& map, BoxOrigin at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch)
               : "memory");
}

NK_DEVICE void prefetch_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

NK_DEVICE void tma_load(uint32_t to, const TensorMap& map, BoxOrigin at, Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch),
      "r"(landed.address)
      : "memory");
}

NK_DEVICE void tma_load(uint32_t to, const TensorMap& map, BoxOrigin at, Barrier landed,
                        uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch),
      "r"(landed.address), "l"(policy)
      : "memory");
}

// Loads to the same address, and signals the same barrier, in each block of the mask.
NK_DEVICE void tma_multicast(uint32_t to, const TensorMap& map, BoxOrigin at, Barrier landed,
                             uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch),
      "r"(landed.address), "h"(blocks)
      : "memory");
}

NK_DEVICE void tma_store(const TensorMap& map, BoxOrigin at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(at.column), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch), "r"(from)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but this thread's last `Pending` stores have read their shared memory.
template <int Pending>
NK_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// These three move a run of bytes, and need no tensor map.
NK_DEVICE void bulk_load(uint32_t to, const void* from, int bytes, Barrier landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(landed.address)
      : "memory");
}

NK_DEVICE void bulk_store(void* to, uint32_t from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

NK_DEVICE void bulk_add(float* to, uint32_t from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

// Waits until this thread's bulk stores and additions have reached global memory.
NK_DEVICE void finish_bulk_writes() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

// Orders this thread's own accesses to global memory with TMA's.
NK_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Orders this thread's own shared-memory accesses before later ones by TMA or wgmma.
NK_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace nk
