// d = a @ b + c on one thread, by a cutlass::gemm::thread::Mma.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/gemm/thread/mma.h>

namespace nk {

template <class Fragment, class Element>
Fragment load_fragment(const Element* from) {
  Fragment fragment;
  for (int i = 0; i < Fragment::kElements; ++i) fragment[i] = from[i];
  return fragment;
}

template <class Mma>
__global__ void thread_gemm(typename Mma::ElementC* d, const typename Mma::ElementA* a,
                            const typename Mma::ElementB* b, const typename Mma::ElementC* c) {
  typename Mma::FragmentC sums;
  Mma{}(sums, load_fragment<typename Mma::FragmentA>(a), load_fragment<typename Mma::FragmentB>(b),
        load_fragment<typename Mma::FragmentC>(c));
  for (int i = 0; i < Mma::FragmentC::kElements; ++i) d[i] = sums[i];
}

}  // namespace nk
