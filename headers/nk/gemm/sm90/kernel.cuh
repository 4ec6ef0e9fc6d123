// A persistent, warp-specialised GEMM. In warpgroup 0, one warp loads operands, and the rest
// their scales or gathered rows of A; the other warpgroups multiply and store. They share each
// tile, or else take tiles in ping-pong order.
#pragma once

#include "nk/gemm/sm90/cluster_join.cuh"
#include "nk/gemm/sm90/operands.cuh"
#include "nk/gemm/sm90/scales.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/sm90/pingpong.cuh"

namespace nk::gemm {

template <class Traits, class Scheduler, class Mainloop, class Epilogue>
class HopperKernel {
  using Params = typename Traits::Params;
  using Operands = HopperOperands<Traits>;
  using Stages = typename Operands::Stages;
  using Gather = typename Operands::Gather;
  using Scales = HopperScales<Traits>;
  using ScaleStages = typename Scales::Stages;
  static constexpr int kOperandWarp = 0, kRowScaleWarp = 1, kColumnScaleWarp = 2;
  static constexpr bool kScaled = Traits::kScaling != Scaling::kNone;

  static constexpr int kTeams = Traits::kPingPong ? 2 : 1;  // that each have their own tile

  static constexpr bool kCanJoin = Traits::kMostJoinedSplits > 1;

  // Shared memory holds the stages, the epilogue's buffers, the scales, and then the barriers.
  static constexpr int kBuffersAt = Traits::kPipelineBytes;
  static constexpr int kScalesAt = kBuffersAt + kTeams * Epilogue::kSharedBytes;
  static constexpr int kBarriersAt = kScalesAt + ScaleStages::kDataBytes;
  static constexpr int kScaleBarriersAt = kBarriersAt + Stages::kBarrierBytes;
  static constexpr int kJoinBarriersAt = kScaleBarriersAt + ScaleStages::kBarrierBytes;

  // A lone consumer already has all the registers that a thread can address.
  static constexpr bool kMoveRegisters = kTeams * Traits::kConsumers > 1;

 public:
  static constexpr int kThreads = (1 + kTeams * Traits::kConsumers) * kWarpgroupSize;
  static constexpr int kSharedBytes = kJoinBarriersAt + kCanJoin * kWarpsPerGroup * Barrier::kBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    Stages stages = Operands::stages(p, shared_memory(), shared_memory() + kBarriersAt);
    const ScaleStages scale_stages(shared_memory() + kScalesAt, shared_memory() + kScaleBarriersAt);
    if (warp == kOperandWarp && elect_one()) {
      Operands::prefetch_maps(p);
      Epilogue::prefetch_maps(p);
      stages.init(Traits::kConsumers * kWarpsPerGroup, 1 + Gather::kArrivals);
      Scales::init(scale_stages, Traits::kConsumers * kWarpsPerGroup);
    }
    publish_barriers<Operands::kClusterSize>();

    if (warp < kWarpsPerGroup) {
      if constexpr (kMoveRegisters) shrink_registers<Traits::kProducerRegisters>();
      if (warp == kOperandWarp) load_operands(p, stages);
      if constexpr (Traits::kGathers) {
        static_assert(!kScaled && !Traits::kStagesInputs);
        if (warp != kOperandWarp) Gather::template run<Scheduler>(p, stages, warp - 1);
      }
      if constexpr (kScaled) {
        if (warp == kRowScaleWarp) load_scales<&Scales::load_for_rows>(p, Scales(scale_stages));
        if (warp == kColumnScaleWarp)
          load_scales<&Scales::load_for_columns>(p, Scales(scale_stages));
      }
    } else {
      if constexpr (kMoveRegisters) grow_registers<Traits::kConsumerRegisters>();
      if constexpr (Traits::kPingPong) {
        consume_in_turn(p, stages, Scales(scale_stages), warp / kWarpsPerGroup - 1,
                        warp % kWarpsPerGroup);
      } else {
        consume(p, stages, Scales(scale_stages), warp - kWarpsPerGroup);
      }
    }
  }

 private:
  static NK_DEVICE bool has_partial(const Scheduler& work) {
    if constexpr (Scheduler::kSplits) return work.has_partial();
    return false;
  }

  // The whole warp follows the scheduler, and always the same lane loads.
  static NK_DEVICE void load_operands(const Params& p, Stages& stages) {
    for (Scheduler work(p); work.has_tile(); work.advance()) {
      const Tile tile = work.tile();
      Steps steps = work.steps();
      if (elect_one()) {
        wait_for_previous_kernel();
        if constexpr (Traits::kSharesSm) {
          // The next kernel's blocks move in beside these, and are ready when these end. Were
          // they to come much earlier, or later, they would crowd onto the SMs that stand idle.
          const int last = has_partial(work) ? steps.count : min(steps.count, Traits::kMaxStages);
          Operands::load(p, stages, tile, {steps.first, steps.count - last});
          let_next_kernel_start();
          steps = {steps.first + steps.count - last, last};
        }
        Operands::load(p, stages, tile, steps);
        if (!has_partial(work)) Epilogue::load_inputs(p, stages, tile);
      }
      __syncwarp();
    }
    let_next_kernel_start();
    if (elect_one()) stages.producer_tail();
  }

  template <auto Load>
  static NK_DEVICE void load_scales(const Params& p, Scales scales) {
    wait_for_previous_kernel();
    for (Scheduler work(p); work.has_tile(); work.advance()) {
      (scales.*Load)(p, work.tile(), work.steps());
      __syncwarp();
    }
    finish_copies();
  }

  static NK_DEVICE void consume(const Params& p, Stages& stages, Scales scales, int warp) {
    Mainloop mainloop;
    Epilogue epilogue(p, shared_memory() + kBuffersAt, warp);
    // The first MMA of a tile overwrites these, but NVRTC 12.8 serialises wgmma if they are unset.
    TileAccumulators<Traits> accums = {};
    wait_for_previous_kernel();
    Tile tile = {};
    for (Scheduler work(p); work.has_tile(); work.advance()) {
      // The first MMA names the old accumulators as inputs, so the epilogue would free no register.
      if constexpr (Traits::kClearsAccums) accums = {};
      const int steps = work.steps().count, handover = min(Traits::kHeldChunks, steps - 1);
      const auto find_tile = [&] {
        tile = work.tile();
        epilogue.prefetch_vectors(tile);
      };
      if constexpr (Traits::kHasShortSteps) find_tile();
      // Under the first steps' MMAs, the last tile is stored, and then this one's place is found.
      mainloop.multiply(p, steps, stages, scales, warp, accums, [&](int step) {
        if constexpr (!Traits::kHasShortSteps) {
          epilogue.store_held(tile, step == handover);
          if (step == handover) find_tile();
        }
      });
      if constexpr (Traits::kInterleaved) accums.deinterleave();
      if constexpr (Scales::kEachTile) scales.apply(accums, warp);
      if constexpr (Scheduler::kSplits) {
        if (work.has_partial()) {
          const int64_t start = int64_t{work.partial_index()} * Traits::kTileM * Traits::kTileN;
          accums.store_partial(p.partials + start, warp, p.rows - tile.row);
          epilogue.skip();
          continue;
        }
      }
      if constexpr (kCanJoin) {
        constexpr int kMost = Traits::kMostJoinedSplits, kRoom = Traits::kPipelineBytes;
        const Barrier landed = {shared_memory() + kJoinBarriersAt + warp * Barrier::kBytes};
        if (work.is_joined() && !join_splits<kWarpsPerGroup, kMost, kRoom>(accums, landed, warp))
          return;
      }
      epilogue.finish(accums, stages, tile);
    }
    epilogue.close(tile);
  }

  // Each of two warpgroups takes every other tile, so one's epilogue runs under the other's MMAs.
  // A barrier's parity only tells neighbouring phases apart. So a warpgroup passes the turn once
  // all of its tile's stages have been filled, and the other then never waits too far ahead.
  static NK_DEVICE void consume_in_turn(const Params& p, const Stages& first_stage, Scales scales,
                                        int team, int warp) {
    Mainloop mainloop;
    Epilogue epilogue(p, shared_memory() + kBuffersAt + team * Epilogue::kSharedBytes, warp);
    const PingPong<kTeams> turn{team};
    const int of_inputs = Epilogue::stages_of_inputs(p);
    const bool inputs_fit = of_inputs < Traits::kMaxStages;
    turn.start();
    wait_for_previous_kernel();
    Scheduler work(p);
    if (team) work.advance();
    for (uint32_t index = team; work.has_tile(); index += kTeams, work.advance(), work.advance()) {
      Stages stages = first_stage.after(index * (p.k_steps + of_inputs));
      const Tile tile = work.tile();
      TileAccumulators<Traits> accums = {};
      epilogue.prefetch_vectors(tile);
      turn.await();
      mainloop.multiply(p, p.k_steps, stages, scales, warp, accums, [&](int) {
        if (!inputs_fit) return;
        Stages ahead = stages;
#pragma unroll 1
        for (int i = 0; i < of_inputs; ++i) ahead.consumer_wait();
        turn.pass();
      });
      epilogue.finish(accums, stages, tile);
      if (!inputs_fit) turn.pass();
    }
    epilogue.close({});
  }
};

}  // namespace nk::gemm
