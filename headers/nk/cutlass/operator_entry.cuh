// An entry point for any CUTLASS operator that has Params and is called with shared memory.
#pragma once

#include <cuda/std/type_traits>

namespace nk {

template <class Operator, class = void>
constexpr int kOperatorThreads = 0;  // no bound
template <class Operator>
constexpr int
    kOperatorThreads<Operator, cuda::std::void_t<decltype(Operator::MaxThreadsPerBlock)>> =
        Operator::MaxThreadsPerBlock;

// CUTLASS 3 takes its shared memory as bytes, and CUTLASS 2 as its SharedStorage.
template <class Operator>
__device__ __forceinline__ void call_operator(const typename Operator::Params& params) {
  extern __shared__ __align__(1024) char operator_shared[];
  if constexpr (cuda::std::is_invocable_v<Operator, decltype(params), char*>) {
    Operator{}(params, operator_shared);
  } else {
    Operator{}(params, *reinterpret_cast<typename Operator::SharedStorage*>(operator_shared));
  }
}

template <class Operator>
__global__ void __launch_bounds__(kOperatorThreads<Operator>, 1)
    operator_entry(const __grid_constant__ typename Operator::Params params) {
  call_operator<Operator>(params);
}

}  // namespace nk
