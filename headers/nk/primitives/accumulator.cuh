// How the results of wgmma and of mma.sync lie in registers.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

constexpr int kWarpRows = 16;

// CUTLASS spells integer accumulators as unsigned.
NK_DEVICE float& as_operand(float& sum) { return sum; }
NK_DEVICE uint32_t& as_operand(int& sum) { return reinterpret_cast<uint32_t&>(sum); }

// A thread's share of a warp's 16 x Columns result. In every block of 8 columns, a lane has two
// neighbours in row lane / 4, then the same two in the row 8 below.
template <int Columns, class Value = float>
struct Accumulator {
  static constexpr int kSize = Columns / 2;
  Value values[kSize];

  NK_DEVICE Value& operator[](int i) { return values[i]; }
  NK_DEVICE Value operator[](int i) const { return values[i]; }

  // Where value i lies within the warp's rows.
  static NK_DEVICE int half(int i) { return i / 2 % 2; }
  static NK_DEVICE int row(int i) { return lane_index() / 4 + half(i) * 8; }
  static NK_DEVICE int column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

  NK_DEVICE void scale_rows(const Value (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] *= factors[half(i)];
  }

  // The compiler cannot see that wgmma is asynchronous. This keeps it from moving ordinary uses of
  // the values across a wait.
  NK_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (kSame<Value, float>) {
        asm volatile("" : "+f"(values[i])::"memory");
      } else {
        asm volatile("" : "+r"(as_operand(values[i]))::"memory");
      }
    }
  }
};

}  // namespace nk
