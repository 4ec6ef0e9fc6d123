// A persistent, warp-specialised GEMM. In warpgroup 0, one warp loads operands and two their
// scales; the other warpgroups multiply and store.
#pragma once

#include "nk/gemm/hopper_operands.cuh"
#include "nk/gemm/hopper_scales.cuh"
#include "nk/gemm/scheduler.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

template <class Traits, class Mainloop, class Epilogue>
class HopperKernel {
  using Params = typename Traits::Params;
  using Operands = HopperOperands<Traits>;
  using Stages = typename Operands::Stages;
  using Scales = HopperScales<Traits>;
  using ScaleSlots = typename Scales::Slots;
  static constexpr int kOperandWarp = 0, kRowScaleWarp = 1, kColumnScaleWarp = 2;
  static constexpr bool kScaled = Traits::kScaling != Scaling::kNone;

  // Shared memory holds the stages, the epilogue's buffers, the scales, and then the barriers.
  static constexpr int kBuffersAt = Stages::kDataBytes;
  static constexpr int kScalesAt = kBuffersAt + Epilogue::kSharedBytes;
  static constexpr int kBarriersAt = kScalesAt + ScaleSlots::kDataBytes;
  static constexpr int kScaleBarriersAt = kBarriersAt + Stages::kBarrierBytes;

  // A lone consumer already has all the registers that a thread can address.
  static constexpr bool kMoveRegisters = Traits::kConsumers > 1;

 public:
  static constexpr int kThreads = (1 + Traits::kConsumers) * kWarpgroupSize;
  static constexpr int kSharedBytes = kScaleBarriersAt + ScaleSlots::kBarrierBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    Stages stages(shared_memory(), shared_memory() + kBarriersAt);
    const ScaleSlots scale_slots(shared_memory() + kScalesAt, shared_memory() + kScaleBarriersAt);
    if (warp == kOperandWarp && elect_one()) {
      prefetch(p.a);
      prefetch(p.b);
      Epilogue::prefetch_maps(p);
      stages.init(Traits::kConsumers * kWarpsPerGroup);
      Scales::init(scale_slots, Traits::kConsumers * kWarpsPerGroup);
    }
    publish_barriers<Traits::kClusterM * Traits::kClusterN>();

    if (warp < kWarpsPerGroup) {
      if constexpr (kMoveRegisters) shrink_registers<Traits::kProducerRegisters>();
      if (warp == kOperandWarp && elect_one()) load_operands(p, stages);
      if constexpr (kScaled) {
        if (warp == kRowScaleWarp) Scales(scale_slots).load_for_rows(p);
        if (warp == kColumnScaleWarp) Scales(scale_slots).load_for_columns(p);
      }
    } else {
      if constexpr (kMoveRegisters) grow_registers<Traits::kConsumerRegisters>();
      consume(p, stages, Scales(scale_slots), warp - kWarpsPerGroup);
    }
  }

 private:
  static NK_DEVICE void load_operands(const Params& p, Stages& stages) {
    for (Scheduler<Traits> work(p); work.has_tile(); work.advance()) {
      const TileOrigin tile = work.tile();
      // Every store depends on these loads, so the consumers need no wait of their own.
      wait_for_previous_kernel();
      Operands::load(p, stages, tile);
      if (p.has_c) Epilogue::load_c(p, stages, tile);
    }
    let_next_kernel_start();
    stages.close();
  }

  static NK_DEVICE void consume(const Params& p, Stages& stages, Scales scales, int warp) {
    Mainloop mainloop;
    Epilogue epilogue(p, shared_memory() + kBuffersAt, warp);
    // The first MMA of a tile overwrites these, but NVRTC 12.8 serialises wgmma if they are unset.
    typename Operands::Sums sums = {};
    for (Scheduler<Traits> work(p); work.has_tile(); work.advance()) {
      TileOrigin tile;
      mainloop.multiply(p.k_steps, stages, scales, warp, sums, [&](int step) {
        if (step == 0) tile = work.tile();  // its divisions are free here
        epilogue.store_one_held();
      });
      if constexpr (Scales::kEachTile) scales.apply(sums, Operands::first_row(warp));
      epilogue.finish(sums, stages, tile);
    }
    epilogue.close();
  }
};

}  // namespace nk::gemm
