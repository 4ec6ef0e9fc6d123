// Lets CUTLASS's Params be built on the device, around tensor maps that the host encoded.
//
// A TMA atom embeds its descriptor, and hands the hardware that member's address. Under NVRTC the
// member is left zero, and in any case it must lie in parameter or global memory. So here it holds
// a pointer to the real one, and taking its address yields that pointer.
#pragma once

#include "nk/cutlass/prelude.cuh"
#include "nk/primitives/sm90/tma.cuh"

#include <cute/arch/copy_sm90_desc.hpp>

namespace cute {

// This must be declared before the atoms are.
NK_DEVICE const TmaDescriptor* operator&(const TmaDescriptor& handle) {
  return *reinterpret_cast<const TmaDescriptor* const*>(handle.bytes);
}

}  // namespace cute

#include <cute/tensor.hpp>

namespace nk {

// The host encoded `map` with this box, and a swizzle as wide as the box.
template <int BoxRows, int BoxColumns, int Sharers, class Atom>
NK_DEVICE void attach(Atom& atom, const TensorMap& map) {
  using Box = typename Atom::AuxParams::TmaGmemBasis;
  using Swizzle = cute::remove_cvref_t<typename Atom::AuxParams::TmaSwizzle>;
  constexpr int kRowBytes = BoxColumns * sizeof(typename Atom::ValType);
  static_assert(cute::rank(Box{}) == 3 && cute::size<0>(Box{}) == BoxColumns &&
                cute::size<1>(Box{}) == BoxRows * Sharers && cute::size<2>(Box{}) == 1);
  static_assert(16 << Swizzle::num_bits == kRowBytes);
  *reinterpret_cast<const TensorMap**>(atom.tma_desc_.bytes) = &map;
}

}  // namespace nk
