// Clusters, register budgets, and the hand-over from one kernel to the next.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

// From Hopper on, a kernel may start while the one before it still runs, and must not touch global
// memory until this returns.
NK_DEVICE void wait_for_previous_kernel() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Once every block has said this, the next kernel's blocks may take each SM that comes free.
NK_DEVICE void let_next_kernel_start() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

// In place of a cluster's size, for a kernel that is built without one.
constexpr int kAsLaunched = 0;

template <int ClusterSize>
NK_DEVICE int cluster_size() {
  int size = ClusterSize;
  if constexpr (ClusterSize == kAsLaunched) asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

// Every live thread of the cluster meets here, and then sees the barriers that any of them set up.
template <int ClusterSize>
NK_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if (cluster_size<ClusterSize>() > 1) {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  } else {
    __syncthreads();
  }
}

// The same place in the shared memory of the cluster's block `rank`.
NK_DEVICE uint32_t in_block(uint32_t address, int rank) {
  uint32_t twin;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(address), "r"(rank));
  return twin;
}

template <class Value>
NK_DEVICE const Value& in_block(const Value& own, int rank) {
  const Value* twin;
  asm("mapa.u64 %0, %1, %2;" : "=l"(twin) : "l"(&own), "r"(rank));
  return *twin;
}

// Every thread of the cluster meets here, and then sees what the others wrote to shared memory. A
// plain barrier would also wait for their stores to global memory.
NK_DEVICE void sync_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      " barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
}

// True in one lane of a converged warp, and always the same lane.
NK_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int Registers>
NK_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
NK_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace nk
