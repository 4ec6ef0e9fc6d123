// Stores to global memory.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

// The compiler sometimes splits a plain store of a uint4 into four.
NK_DEVICE void store_16_bytes(void* to, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]));
}

}  // namespace nk
