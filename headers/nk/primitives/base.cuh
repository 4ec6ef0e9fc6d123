// Types and helpers for every header. NVRTC has no standard library, and CUDA's is slow to parse.
#pragma once

#define NK_DEVICE __device__ __forceinline__

namespace nk {

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using int64_t = long long;
using uint64_t = unsigned long long;

constexpr int kArchitecture = __CUDA_ARCH__ / 10;  // as in sm_80

constexpr int kWarpSize = 32;
constexpr int kWarpsPerGroup = 4;
constexpr int kWarpgroupSize = kWarpSize * kWarpsPerGroup;
constexpr uint32_t kAllLanes = 0xffffffff;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class Number>
constexpr bool kIsReal = kSame<Number, float> || kSame<Number, double>;

template <bool Condition, class Then, class Else>
struct Choice {
  using type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using type = Else;
};
template <bool Condition, class Then, class Else>
using Conditional = typename Choice<Condition, Then, Else>::type;

// Unpacks a register array into an instruction's operands.
template <int... I>
struct Indices {};
template <int Count, int... I>
struct CountUp : CountUp<Count - 1, Count - 1, I...> {};
template <int... I>
struct CountUp<0, I...> {
  using type = Indices<I...>;
};
template <int Count>
using IndicesBelow = typename CountUp<Count>::type;

NK_DEVICE uint32_t divide_up(uint32_t value, uint32_t by) { return (value + by - 1) / by; }

NK_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// Lane 0's value. The compiler then knows that the whole warp agrees, and keeps what is derived
// from it in uniform registers.
NK_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// What is derived from this is worked out again at each use, and so holds no register between.
NK_DEVICE uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

NK_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// The start of dynamic shared memory, as the 32-bit address that instructions take.
NK_DEVICE uint32_t shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return static_cast<uint32_t>(__cvta_generic_to_shared(dynamic_shared));
}

template <class Value>
struct WordsOf {
  uint32_t values[sizeof(Value) / sizeof(uint32_t)];
};

// The return type instantiates WordsOf, which NVRTC 12.8's bit cast does not.
template <class Value>
NK_DEVICE WordsOf<Value> words_of(Value value) {
  return __builtin_bit_cast(WordsOf<Value>, value);
}

// Of a struct with no padding.
template <class Value>
NK_DEVICE bool same_bits(Value a, Value b) {
  const auto left = words_of(a), right = words_of(b);
  uint32_t differences = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Value) / sizeof(uint32_t); ++i)
    differences |= left.values[i] ^ right.values[i];
  return differences == 0;
}

// Neighbours that one instruction loads or stores.
template <class Element, int Width>
struct alignas(Width * sizeof(Element)) AlignedArray {
  Element values[Width];
};

}  // namespace nk
