// Warpgroup MMA, on CUTLASS's atoms.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>

#include "nk/primitives/accumulator.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk {

namespace gmma = cute::SM90::GMMA;
using gmma::Major;

constexpr int kMmaRows = 64;
template <class Element>
constexpr int kMmaDepth = 32 / sizeof(Element);

// Describes an operand in shared memory with 128-byte swizzle, whose groups of 8 rows lie 1,024
// bytes apart. It starts `offset` bytes into its tile. `SlabBytes` is the step to the next 64
// columns, which matters only if it is MN-major.
template <int SlabBytes>
NK_DEVICE uint64_t mma_descriptor(uint32_t tile, int offset) {
  constexpr int kUnit = 16;
  constexpr uint64_t kSwizzle128 = 1, kRowGroupStep = 1024 / kUnit;
  // In a cluster, the high bits of a shared address hold the block's rank.
  const uint32_t start = (tile & 0x3ffff) / kUnit + (SlabBytes / kUnit << 16);
  return kSwizzle128 << 62 | kRowGroupStep << 32 | (start + offset / kUnit);
}

namespace detail {

template <class Atom, class Accums, int... I, class... Operands>
NK_DEVICE void mma(Accums& sum, bool accumulate, Indices<I...>, Operands... operands) {
  Atom::fma(operands..., as_operand(sum.values[I])..., static_cast<gmma::ScaleOut>(accumulate));
}

}  // namespace detail

// Starts sum = a @ b, or sum += a @ b, with both operands in shared memory. A narrower atom leaves
// the last columns as they are.
template <class Atom, int Columns, class Value>
NK_DEVICE void mma(Accumulator<Columns, Value>& sum, uint64_t a, uint64_t b, bool accumulate) {
  detail::mma<Atom>(sum, accumulate, IndicesBelow<sizeof(typename Atom::CRegisters) / 4>{}, a, b);
}

// The same, with `a` in four registers. In 16 bits, they are 16 columns of an Accumulator.
template <class Atom, int Columns>
NK_DEVICE void mma(Accumulator<Columns>& sum, const uint32_t* a, uint64_t b, bool accumulate) {
  detail::mma<Atom>(sum, accumulate, IndicesBelow<Columns / 2>{}, a[0], a[1], a[2], a[3], b);
}

// Has an A operand computed here, and so before the fence in `mma_begin`.
NK_DEVICE void pin(uint32_t (&operand)[4]) {
#pragma unroll
  for (uint32_t& word : operand) asm volatile("" : "+r"(word));
}

NK_DEVICE void mma_begin() { cute::warpgroup_arrive(); }
NK_DEVICE void mma_commit() { cute::warpgroup_commit_batch(); }

// Waits until at most `Pending` committed batches are still running.
template <int Pending>
NK_DEVICE void mma_wait() {
  cute::warpgroup_wait<Pending>();
}

}  // namespace nk
