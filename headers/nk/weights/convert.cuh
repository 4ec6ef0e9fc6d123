// Turns packed weights into an MMA's operand, in registers. There is one converter for each
// encoding.
//
// A converter serves one group of a lane's two rows. It is made from their scales and zero points,
// and gives one register at a time. Each weight is rounded once, to `Wide`.
#pragma once

#include "nk/primitives/pairs.cuh"
#include "nk/weights/layout.cuh"

namespace nk::weights {

// The scales of a lane's two rows, from the first 2 * sizeof(Scale) bytes of `bits`.
template <class Scale>
NK_DEVICE float2 widen_scales(uint2 bits) {
  if constexpr (kSame<Scale, float>) {
    return {__uint_as_float(bits.x), __uint_as_float(bits.y)};
  } else if constexpr (kSame<Scale, e8m0>) {
    return {to_float(e8m0{uint8_t(bits.x)}), to_float(e8m0{uint8_t(bits.x >> 8)})};
  } else {
    return unpack<Scale>(bits.x);
  }
}

// A whole number in the lowest bits of 128 (bf16) or 1,024 (fp16) adds to it.
template <class Wide>
constexpr uint32_t kIntegerBase = kSame<Wide, bf16> ? 0x43004300 : 0x64006400;

// An e8m0 scale of up to 1 has room in bf16 for the e2m1 converter's factor, which saves a
// multiplication for each pair. Larger scales are rare, and take a second step, `enlarge`.
template <class Wide, class Layout>
constexpr bool kDefersLargeScales = kSame<Wide, bf16> && kSame<typename Layout::Scale, e8m0>;

template <class Wide, class Layout, Encoding = Layout::kEncoding>
class Converter;

template <class Wide, class Layout>
class Converter<Wide, Layout, Encoding::kUint4> {
  using Scale = typename Layout::Scale;
  static constexpr uint32_t kBase = kIntegerBase<Wide>;
  // A scale with more bits than `Wide` is the sum of two terms.
  static constexpr bool kHasRest = !kSame<Scale, Wide> && !kSame<Scale, bf16>;

 public:
  static constexpr float kShrinkage = 1;

  NK_DEVICE Converter(uint2 scales, uint32_t zeros) {
    offset_ = {__byte_perm(zeros, kBase | 0x80008000, 0x5150)};
    const float2 exact = widen_scales<Scale>(scales);
    scale_ = kSame<Scale, Wide> ? Pair<Wide>{scales.x} : Pair<Wide>::rounded(exact);
    const float2 kept = unpack<Wide>(scale_.bits);
    rest_ = Pair<Wide>::rounded({exact.x - kept.x, exact.y - kept.y});
  }

  NK_DEVICE uint32_t operator()(uint32_t word, int reg) const {
    const Pair<Wide> raised = {and_or<0x000f000f, kBase>(word >> Layout::shift(reg, 0))};
    const Pair<Wide> steps = raised + offset_.repeat(reg % 2), scale = scale_.repeat(reg % 2);
    return (kHasRest ? fused(steps, scale, steps * rest_.repeat(reg % 2)) : steps * scale).bits;
  }

 private:
  Pair<Wide> offset_, scale_, rest_;
};

// Its three bits of magnitude go to the bottom of the exponent and the top of the mantissa. That
// gives the value, even a subnormal one, times 2^-126 (bf16) or 2^-14 (fp16).
template <class Wide, class Layout>
class Converter<Wide, Layout, Encoding::kE2m1> {
  static constexpr bool kIsBf16 = kSame<Wide, bf16>, kIsMx = kSame<typename Layout::Scale, e8m0>;

 public:
  // An e4m3 scale has room for most of that factor. The rest is applied to the fp32 sums.
  static constexpr float kShrinkage = kIsMx ? 1 : kIsBf16 ? 0x1p8f : 0x1p7f;

  NK_DEVICE Converter(uint2 scales, uint32_t) {
    if constexpr (kIsMx && kIsBf16) {
      exponents_ = __byte_perm(scales.x, 0, 0x4140);
      scale_ = {((exponents_ & 0x007f007f) + 126 * 0x10001) << 7};
    } else {
      constexpr float kFactor = kIsMx ? 0.5f : (kIsBf16 ? 0x1p126f : 0x1p14f) / kShrinkage;
      const float2 exact = widen_scales<typename Layout::Scale>(scales);
      scale_ = Pair<Wide>::rounded({exact.x * kFactor, exact.y * kFactor});
    }
  }

  NK_DEVICE uint32_t operator()(uint32_t word, int reg) const {
    Pair<Wide> value = {spread(word, reg % 4)};
    if constexpr (kIsMx && !kIsBf16) value = value * Pair<Wide>::power_of_two(15);
    return (value * scale_.repeat(reg % 2)).bits;
  }

  // Under kDefersLargeScales. The exponent's top bit is worth 2^128, and all ones mean NaN.
  NK_DEVICE uint32_t enlarge(uint32_t weights, int reg) const {
    const uint32_t exponent = half_of(exponents_, reg % 2);
    const Pair<Wide> root = {exponent == 255 ? ~0u
                                             : Pair<Wide>::power_of_two(exponent / 128 * 64).bits};
    return (Pair<Wide>{weights} * root * root).bits;
  }

 private:
  static NK_DEVICE uint32_t spread(uint32_t word, int nibble) {
    if constexpr (kIsBf16) {
      // One multiplication makes both copies, and spares the busier logic unit.
      const int low = nibble % 2 * 4;
      return (word >> nibble / 2 * 8 & 0x000f000f << low) * (0x1040 >> low) & 0x81c081c0;
    } else {
      const uint32_t top = word << 12 - 4 * nibble;
      return top & 0x80008000 | top >> 3 & 0x0e000e00;
    }
  }

  Pair<Wide> scale_;
  uint32_t exponents_;
};

// The low seven bits add to the base. The sign bit makes the base that is taken away 128 larger.
template <class Wide, class Layout>
class Converter<Wide, Layout, Encoding::kInt8> {
  using Scale = typename Layout::Scale;
  static constexpr uint32_t kBase = kIntegerBase<Wide>;

 public:
  static constexpr float kShrinkage = 1;

  NK_DEVICE Converter(uint2 scales, uint32_t) : scales_(scales) {}

  NK_DEVICE uint32_t operator()(uint32_t word, int reg) const {
    word >>= Layout::shift(reg, 0);
    const Pair<Wide> steps = Pair<Wide>{and_or<0x007f007f, kBase>(word)} +
                             Pair<Wide>{and_or<0x00800080, kBase | 0x80008000>(word)};
    if constexpr (kSame<Scale, Wide>) return (steps * Pair<Wide>{scales_.x}.repeat(reg % 2)).bits;
    const float2 both = widen_scales<Scale>(scales_), values = unpack<Wide>(steps.bits);
    const float scale = reg % 2 ? both.y : both.x;
    return pack<Wide>(values.x * scale, values.y * scale);
  }

 private:
  uint2 scales_;
};

}  // namespace nk::weights
