// A persistent GEMM on weights of 4 or 8 bits. They are the MMA's A, and become 16 bits wide on
// their way from shared memory to registers. The warp after the consumers loads the operands,
// and three more gather any rows of A that are picked by index.
#pragma once

#include "nk/gemm/common/warp_epilogue.cuh"
#include "nk/gemm/converting/accumulators.cuh"
#include "nk/gemm/converting/slices.cuh"
#include "nk/gemm/sm90/cluster_join.cuh"
#include "nk/gemm/sm90/row_gather.cuh"
#include "nk/gemm/sm90/transposing_epilogue.cuh"
#include "nk/primitives/sm90/pipeline.cuh"
#include "nk/primitives/sm90/tile.cuh"
#include "nk/weights/layout.cuh"

namespace nk::gemm {

template <class Traits, class Scheduler, class Weights>
class HopperConvertingKernel {
  using Params = typename Traits::Params;
  using Accums = TransposedAccumulators<Traits>;
  using Epilogue = WarpEpilogue<Traits, Accums>;
  using TmaEpilogue = TransposingEpilogue<Traits, Accums>;
  using Tokens = OperandTile<typename Traits::ElementA, Major::K, Traits::kTileM, Traits::kTileK>;
  using Gather = RowGather<Traits, Tokens>;
  static constexpr int kWarps = Accums::kWarps, kStrips = Accums::kStrips;
  static constexpr int kProducts = Accums::kProducts;
  static constexpr bool kStoresByTma = Traits::kStoredRows > 0;

  static constexpr int kSwizzleBytes = 1024;
  static constexpr int kUsedBytes = Tokens::kBytes + kProducts * Weights::kBytes;
  using Stages = Pipeline<Traits::kStages, (kUsedBytes + kSwizzleBytes - 1) & -kSwizzleBytes>;
  static constexpr int kWarpBytes = TmaEpilogue::kWarpBytes > Epilogue::kWarpBytes
                                        ? TmaEpilogue::kWarpBytes
                                        : Epilogue::kWarpBytes;
  static constexpr int kBuffersAt = Stages::kDataBytes;
  static constexpr int kBarriersAt = kBuffersAt + kWarps * kWarpBytes;
  static constexpr int kJoinBarriersAt = kBarriersAt + Stages::kBarrierBytes;

  // Of a batch of MMAs. One is converted while the one before it runs. Two batches of eight fit
  // in registers only beside few accumulators.
  static constexpr int kBatchSlices = Traits::kTileM <= 32 ? 4 : 4 / kStrips;
  static constexpr int kEarlySteps = 2;  // more would hold up the first loads

 public:
  static constexpr int kSharedBytes = kJoinBarriersAt + kWarps * Barrier::kBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    Stages stages(shared_memory(), shared_memory() + kBarriersAt);
    if (warp == kWarps && elect_one()) {
      if constexpr (!Traits::kGathers) prefetch(p.a);
      if constexpr (kStoresByTma) {
        if (p.has_d_map) prefetch(p.d_map);
      }
      stages.init(kWarps, 1 + Gather::kArrivals);
    }
    publish_barriers<1>();

    if (warp >= kWarps) {
      if constexpr (Traits::kMovesRegisters) shrink_registers<Traits::kProducerRegisters>();
      if (warp == kWarps) produce(p, stages);
      if constexpr (Traits::kGathers) {
        if (warp != kWarps) Gather::template run<Scheduler>(p, stages, warp - kWarps - 1);
      }
    } else {
      if constexpr (Traits::kMovesRegisters) grow_registers<Traits::kConsumerRegisters>();
      consume(p, stages, warp);
    }
  }

 private:
  static NK_DEVICE void produce(const Params& p, Stages& stages) {
    bool is_first = true;
    for (Scheduler work(p); work.has_tile(); work.advance(), is_first = false) {
      const Tile tile = work.tile();
      const Steps steps = work.steps();
      if (elect_one()) {
        // L2 may fetch what the kernel before is still writing, and memory is often idle meanwhile.
        if (is_first) prefetch_weights(p, tile, steps.first, min(steps.count, kEarlySteps));
        wait_for_previous_kernel();
        load(p, stages, tile, steps);
      }
      __syncwarp();
    }
    let_next_kernel_start();
  }

  static NK_DEVICE BoxOrigin box_of_weights(const Tile& tile, int step) {
    return {step * Traits::kTileK, tile.column, tile.inner_batch, tile.outer_batch};
  }

  static NK_DEVICE void prefetch_weights(const Params& p, const Tile& tile, int first, int count) {
#pragma unroll 1
    for (int step = first; step < first + count; ++step) {
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        if constexpr (Weights::kIsPacked) {
          prefetch_to_l2(Weights::matrix(p, tile, i).block(tile.column, step * Traits::kTileK),
                         Weights::bytes(p, tile));
        } else {
          prefetch_to_l2(p.b[i], box_of_weights(tile, step));
        }
      }
    }
  }

  static NK_DEVICE void load(const Params& p, Stages& stages, const Tile& tile, Steps steps) {
    int bytes = Weights::kBytes;
    if constexpr (Weights::kIsPacked) bytes = Weights::bytes(p, tile);
    // TMA is slow to make up rows, so the box has no more than the whole of A.
    const int of_tokens = min(p.rows, Traits::kTileM) * Tokens::kSlabs * kSlabRowBytes;
#pragma unroll 1
    for (int step = steps.first; step < steps.first + steps.count; ++step) {
      const auto stage =
          stages.producer_acquire((Traits::kGathers ? 0 : of_tokens) + kProducts * bytes);
      const int k = step * Traits::kTileK;
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        const uint32_t to = stage.data + Tokens::kBytes + i * Weights::kBytes;
        if constexpr (Weights::kIsPacked) {
          bulk_load(to, Weights::matrix(p, tile, i).block(tile.column, k), bytes, stage.full);
        } else {
          tma_load(to, p.b[i], box_of_weights(tile, step), stage.full);
        }
      }
      if constexpr (!Traits::kGathers)
        Tokens::load(stage.data, p.a, tile.row, k, tile.inner_batch, tile.outer_batch, stage.full);
    }
  }

  static NK_DEVICE void consume(const Params& p, Stages& stages, int warp) {
    const uint32_t buffer = shared_memory() + kBuffersAt + warp * kWarpBytes;
    const Barrier landed = {shared_memory() + kJoinBarriersAt + warp * Barrier::kBytes};
    wait_for_previous_kernel();
    for (Scheduler work(p); work.has_tile(); work.advance()) {
      const Tile tile = work.tile();
      Accums accums = multiply(p, stages, tile, work.steps(), warp);
      if constexpr (Scheduler::kSplits) {
        if (work.is_joined() &&
            !join_splits<kWarps / 2, 2, Stages::kDataBytes>(accums, landed, warp))
          return;
      }
      float* const partial = Epilogue::find_partial(p, work);
      if constexpr (kStoresByTma) {
        TmaEpilogue::await_buffer();
        if (!partial && TmaEpilogue::can_store(p, tile)) {
          TmaEpilogue::store(p, accums, tile, buffer, warp);
          continue;
        }
      }
      Epilogue::store(p, accums, tile, partial, buffer, warp);
    }
    if constexpr (kStoresByTma) TmaEpilogue::await_buffer();
  }

  static NK_DEVICE Accums multiply(const Params& p, Stages& stages, const Tile& tile, Steps steps,
                                   int warp) {
    Accums accums = {};
    typename Weights::Strip strips[kStrips];
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      strips[i].start(p, tile, steps.first, Accums::product_of(i), Accums::column_of(warp, i));
      accums.strips[i].pin();
    }
    typename Stages::Stage previous = {};  // were it unset, ptxas might take the present one for it
    int step = 0;
#pragma unroll 1
    do {
      const auto stage = stages.consumer_wait();
      Gather::show_to_mmas();
#pragma unroll
      for (auto& strip : strips) strip.read(p, stage.data + Tokens::kBytes);
#pragma unroll
      for (int first = 0; first < weights::kSlices; first += kBatchSlices) {
        start_batch(accums, strips, stage.data, first);
        mma_wait<1>();
        if (first == 0 && step > 0) Stages::consumer_release(previous);
      }
      previous = stage;
    } while (++step < steps.count);
    mma_wait<0>();
    Stages::consumer_release(previous);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      accums.strips[i].pin();
      strips[i].finish(accums.strips[i]);
    }
    return accums;
  }

  static NK_DEVICE void start_batch(Accums& accums,
                                    const typename Weights::Strip (&strips)[kStrips],
                                    uint32_t tokens, int first_slice) {
    uint32_t operands[kBatchSlices * kStrips][4];
    convert_slices(operands, strips, first_slice);
#pragma unroll
    for (auto& operand : operands) pin(operand);
    mma_begin();
#pragma unroll
    for (int i = 0; i < kBatchSlices * kStrips; ++i) {
      const int k = (first_slice + i / kStrips) * weights::kSliceDepth;
      mma<typename Traits::Atom>(accums.strips[i % kStrips], operands[i],
                                 Tokens::descriptor(tokens, 0, k), true);
    }
    mma_commit();
  }
};

}  // namespace nk::gemm
