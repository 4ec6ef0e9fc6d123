// A GEMM made by CUTLASS's CollectiveBuilder.
#pragma once

#include "nk/cutlass/descriptor_handles.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/shared.cuh"

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace nk::gemm {

template <class Traits>
class CollectiveKernel {
  using Params = typename Traits::Params;
  using ElementA = typename Traits::ElementA;
  using ElementB = typename Traits::ElementB;
  using Result = typename Traits::Result;
  using Tile = typename Traits::Tile;
  using Cluster = typename Traits::Cluster;
  using Hopper = cutlass::arch::Sm90;
  using TensorCores = cutlass::arch::OpClassTensorOp;
  using RowMajor = cutlass::layout::RowMajor;
  static constexpr int kAlignment = 16 / sizeof(ElementA), kResultAlignment = 16 / sizeof(Result);

  static constexpr int kBoxColumns = 128 / sizeof(ElementA);
  static constexpr bool kIsFp8 = sizeof(ElementA) == 1;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Hopper, TensorCores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
      float, Result, RowMajor, kResultAlignment, Result, RowMajor, kResultAlignment,
      typename Traits::EpilogueSchedule>::CollectiveOp;

  using Stages =
      cute::conditional_t<Traits::kStages == 0,
                          cutlass::gemm::collective::StageCountAutoCarveout<
                              sizeof(typename Epilogue::SharedStorage) + Traits::kParamsBytes>,
                          cutlass::gemm::collective::StageCount<Traits::kStages>>;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Hopper, TensorCores, ElementA, typename Traits::LayoutA, kAlignment, ElementB,
      typename Traits::LayoutB, kAlignment, float, Tile, Cluster, Stages,
      typename Traits::Schedule>::CollectiveOp;

  using Gemm =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

  // CUTLASS's Params lie in shared memory, after its own storage.
  static constexpr int kParamsAt = (Gemm::SharedStorageSize + 63) / 64 * 64;

 public:
  static constexpr int kThreads = Gemm::MaxThreadsPerBlock;
  static constexpr int kSharedBytes = kParamsAt + sizeof(typename Gemm::Params);

  // Each block builds the Params that a host compiler would have, while the last kernel finishes.
  static NK_DEVICE void run(const Params& p) {
    auto& params = shared_at<typename Gemm::Params>(shared_memory() + kParamsAt);
    if constexpr (kIsFp8) wait_for_previous_kernel();  // which may be writing the scales
    if (threadIdx.x == 0) {
      params = Gemm::to_underlying_arguments(arguments(p), nullptr);
      attach_tensor_maps(params, p);
    }
    __syncthreads();
    wait_for_previous_kernel();
    Gemm{}(params, &shared_at<char>(shared_memory()));
  }

 private:
  // The operands' addresses and strides are in their tensor maps.
  static NK_DEVICE typename Gemm::Arguments arguments(const Params& p) {
    typename Gemm::Arguments arguments{};
    arguments.problem_shape = {p.m, p.n, p.k, p.batch};
    arguments.epilogue.thread.alpha = p.alpha;
    if constexpr (kIsFp8) {
      arguments.epilogue.thread.alpha *=
          (p.a_scale ? *p.a_scale : 1) * (p.b_scale ? *p.b_scale : 1);
    }
    arguments.epilogue.thread.beta = p.beta;
    arguments.epilogue.ptr_C = static_cast<const Result*>(p.c_data);
    arguments.epilogue.dC = {p.c_strides[1], {}, p.c_strides[0]};
    arguments.epilogue.ptr_D = static_cast<Result*>(p.d_data);
    arguments.epilogue.dD = {p.d_strides[1], {}, p.d_strides[0]};
    arguments.hw_info.sm_count = gridDim.x * gridDim.y;
    if constexpr (Traits::kPersistent) {
      using Order = decltype(arguments.scheduler.raster_order);
      arguments.scheduler.raster_order = Order::AlongN;
      arguments.scheduler.max_swizzle_size = p.swizzle;
    }
    return arguments;
  }

  static NK_DEVICE void attach_tensor_maps(typename Gemm::Params& params, const Params& p) {
    constexpr int kClusterM = cute::size<0>(Cluster{}), kClusterN = cute::size<1>(Cluster{});
    attach<Traits::kBoxRowsA, kBoxColumns, kClusterN>(params.mainloop.tma_load_a, p.a);
    attach<Traits::kBoxRowsB, kBoxColumns, kClusterM>(params.mainloop.tma_load_b, p.b);
    if constexpr (Traits::kBoxRowsD > 0) {
      attach<Traits::kBoxRowsD, 32, 1>(params.epilogue.tma_load_c, p.c);
      attach<Traits::kBoxRowsD, 32, 1>(params.epilogue.tma_store_d, p.d);
    }
  }
};

}  // namespace nk::gemm
