// Stores to global memory, hints for loads from it, and flags that blocks pass through it.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

// A policy under which what is loaded is the first to leave L2.
NK_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Four of them. These two keep their order, which bounds the registers that a run of them takes.
NK_DEVICE void load_floats(float* values, const void* from) {
  asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "l"(from));
}

NK_DEVICE void store_floats(void* to, const float* values) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3]));
}

NK_DEVICE void prefetch_to_l1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

// For lanes that will read the rest of the line later. L2 fetches all of it at once.
NK_DEVICE uint2 load_8_bytes(const void* from) {
  uint2 words;
  asm volatile("ld.global.L2::128B.v2.b32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "l"(from));
  return words;
}

// The compiler sometimes splits a plain store of a uint4 into four.
NK_DEVICE void store_16_bytes(void* to, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]));
}

// So it does with any other vector, down to single elements.
template <class Vector>
NK_DEVICE void store_vector(void* to, Vector vector) {
  if constexpr (sizeof(Vector) == 8) {
    asm volatile("st.global.b64 [%0], %1;" ::"l"(to), "l"(__builtin_bit_cast(uint64_t, vector)));
  } else if constexpr (sizeof(Vector) == 16) {
    store_16_bytes(to, __builtin_bit_cast(AlignedArray<uint32_t, 4>, vector).values);
  } else {
    *static_cast<Vector*>(to) = vector;
  }
}

// Whoever reads this value with `load_acquire` also sees what this thread wrote before it.
NK_DEVICE void store_release(uint32_t* to, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

NK_DEVICE uint32_t load_acquire(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

}  // namespace nk
