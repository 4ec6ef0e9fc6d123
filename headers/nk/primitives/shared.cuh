// Moves data to and from shared memory.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

constexpr int kSlabRowBytes = 128, kUnitBytes = 16;

// A tile's columns are the axis that is contiguous in global memory. They are cut into slabs 128
// bytes wide, which follow one another. In a slab, row r's 16-byte unit u lies at u ^ (r % 8).
NK_DEVICE uint32_t slab_offset(int row, int unit) {
  return row * kSlabRowBytes + (unit ^ row % 8) * kUnitBytes;
}

template <class Value>
NK_DEVICE Value& shared_at(uint32_t address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// Starts to copy an aligned word of global memory.
NK_DEVICE void copy_word_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

NK_DEVICE void copy_word_or_zeros(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(4 * exists)
               : "memory");
}

// The same for the first `bytes` of 16, past L1. The rest become zero.
NK_DEVICE void copy_unit_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

// The same for all 16 or none, which takes far fewer instructions.
NK_DEVICE void copy_unit_or_zeros(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      " cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(to),
      "l"(from), "r"(int{exists})
      : "memory");
}

// Makes a group of this thread's copies since the last one.
NK_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of its groups are still on their way.
template <int Pending>
NK_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// A thread must outlive its copies.
NK_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit values. Lane i addresses row i % 8 of matrix i / 8.
NK_DEVICE void store_matrices(uint32_t row_address, const uint32_t* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

NK_DEVICE void store_transposed_matrices(uint32_t row_address, const uint32_t* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

NK_DEVICE void load_matrices(uint32_t* words, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

NK_DEVICE void load_transposed_matrices(uint32_t* words, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

NK_DEVICE void store_two_words(uint32_t address, const uint32_t* words) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(words[0]), "r"(words[1])
               : "memory");
}

NK_DEVICE void load_two_words(uint32_t* words, uint32_t address) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(address)
               : "memory");
}

}  // namespace nk
