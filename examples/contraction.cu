// A tensor contraction: a GEMM whose M, N, K and batch each have two modes.
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using Half = cutlass::half_t;
using Modes = cute::Shape<int, int>;
using Spaced = cute::Stride<int64_t, int64_t>;
using Packed = cute::Stride<cute::_1, int64_t>;  // its first mode is contiguous
using Strides = cute::Stride<Spaced, Packed, Spaced>;

// A tile lies within the first mode of each.
using Tile = cute::Shape<cute::Shape<cute::_128>, cute::Shape<cute::_64>, cute::Shape<cute::_64>>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Half, Strides, 8, Half, Strides, 8, float,
    Tile, Cluster, cutlass::gemm::collective::StageCount<4>,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, Half, Strides, 8, Half, Strides,
    8, cutlass::epilogue::NoSmemWarpSpecialized>::CollectiveOp;

using Contraction = cutlass::gemm::kernel::GemmUniversal<cute::Shape<Modes, Modes, Modes, Modes>,
                                                         Mainloop, Epilogue>;
