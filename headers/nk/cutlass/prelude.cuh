// Supplies what CUTLASS's kernel layer takes from a host compiler. Include it before CUTLASS.
#pragma once

#include <cuda/std/cstdint>
#include <cuda/std/type_traits>

namespace std {
using cuda::std::is_const_v;
using cuda::std::is_pointer_v;
using cuda::std::is_same_v;
using cuda::std::void_t;
}  // namespace std

// FastDivmodU64 divides 128 bits by 64. On the device CUTLASS traps there, for any divisor that is
// not a power of two, unless it is told that this intrinsic exists.
#define CUTLASS_INT128_ARITHMETIC_DIV
inline cuda::std::uint64_t _udiv128(cuda::std::uint64_t high, cuda::std::uint64_t low,
                                    cuda::std::uint64_t divisor, cuda::std::uint64_t* remainder) {
  cuda::std::uint64_t rest = high % divisor, quotient = 0;
  if (divisor >> 32 == 0) {
    for (int shift = 32; shift >= 0; shift -= 32) {
      rest = rest << 32 | (low >> shift & 0xffffffff);
      quotient = quotient << 32 | rest / divisor;
      rest %= divisor;
    }
  } else {
    for (int shift = 63; shift >= 0; --shift) {
      const bool carry = rest >> 63;
      rest = rest << 1 | (low >> shift & 1);
      const bool fits = carry || rest >= divisor;
      quotient = quotient << 1 | fits;
      if (fits) rest -= divisor;
    }
  }
  *remainder = rest;
  return quotient;
}

// Kernels name a query of the runtime, which they reach only if `sm_count` is unset.
#define KernelHardwareInfo KernelHardwareFields
#include <cutlass/cutlass.h>
#include <cutlass/kernel_hardware_info.h>
#undef KernelHardwareInfo

namespace cutlass {
struct KernelHardwareInfo : KernelHardwareFields {
  static int query_device_multiprocessor_count(int = 0) { __trap(); }
};
}  // namespace cutlass
