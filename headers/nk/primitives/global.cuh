// Stores to global memory, and hints for loads from it.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

// A policy under which what is loaded is the first to leave L2.
NK_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// The compiler sometimes splits a plain store of a uint4 into four.
NK_DEVICE void store_16_bytes(void* to, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]));
}

}  // namespace nk
