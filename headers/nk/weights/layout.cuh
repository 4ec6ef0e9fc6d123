// How packed weights lie in memory. ops/weights/layout.py has the same sizes.
#pragma once

#include "nk/primitives/numeric.cuh"

namespace nk::weights {

enum class Encoding { kUint4, kInt8, kE2m1 };

// A block is what one warp converts in one step of a GEMM: the A operands of eight MMAs.
constexpr int kBlockRows = 16, kBlockDepth = 128, kSliceDepth = 16;
constexpr int kSlices = kBlockDepth / kSliceDepth;
constexpr int kUsualZero = 8;  // of 4-bit integers that come with no zero points

// A block holds its codes, then its scales, and then any zero points, a byte each.
//
// An MMA takes four registers from each lane, with two neighbours along K in each. Lane 4g + t has
// rows g and g + 8 at depth 2t, and then at 2t + 8. The codes lie in that order, 16 bytes for each
// lane in turn. Neighbours lie 16 bits apart, so that one mask picks out both.
template <Encoding Code, int Group, class ScaleType, bool HasZeros>
struct Layout {
  using Scale = ScaleType;
  static constexpr Encoding kEncoding = Code;
  static constexpr bool kHasZeros = HasZeros, kHasGlobalScale = kSame<Scale, e4m3>;
  static constexpr int kBits = Code == Encoding::kInt8 ? 8 : 4;
  static constexpr int kGroup = Group, kGroups = kBlockDepth / Group;
  static constexpr int kCodesPerWord = 32 / kBits;
  static constexpr int kScalesAt = kBlockRows * kBlockDepth * kBits / 8;
  static constexpr int kZerosAt = kScalesAt + kBlockRows * kGroups * sizeof(Scale);
  static constexpr int kBlockBytes = kZerosAt + HasZeros * kBlockRows * kGroups;

  // A lane's word, as an index among the block's.
  static NK_DEVICE uint32_t word_index(uint32_t lane, uint32_t word) {
    return (word / 4 * kWarpSize + lane) * 4 + word % 4;
  }

  // Of the first or second code in a lane's register, within its word.
  static NK_DEVICE uint32_t shift(uint32_t reg, uint32_t second) {
    return reg * kBits % 16 + second * 16;
  }

  // Of a scale or a zero point. A lane's lie together, with those of its two rows side by side.
  static NK_DEVICE uint32_t group_index(uint32_t row, uint32_t k) {
    return (row % 8 * kGroups + k % kBlockDepth / Group) * 2 + row / 8 % 2;
  }
};

// A matrix of (N, K) holds the blocks of its first step along K, then those of the next, so a step
// of any tile is one run of bytes. After them come its global scale and any order of its columns.
template <class Layout, class Byte = const char>
class Matrix {
  template <class Value>
  using Access = Conditional<kSame<Byte, char>, Value, const Value>;

 public:
  NK_DEVICE Matrix(Byte* start, int rows, int depth) : start_(start), rows_(rows), depth_(depth) {}

  NK_DEVICE uint32_t blocks_down() const { return divide_up(rows_, kBlockRows); }
  NK_DEVICE uint32_t steps() const { return divide_up(depth_, kBlockDepth); }
  NK_DEVICE int64_t step_bytes() const { return int64_t{blocks_down()} * Layout::kBlockBytes; }

  NK_DEVICE Byte* block(uint32_t row, uint32_t k) const {
    return start_ + k / kBlockDepth * step_bytes() +
           int64_t{row / kBlockRows} * Layout::kBlockBytes;
  }

  NK_DEVICE uint32_t code(uint32_t row, uint32_t k) const {
    const uint32_t lane = row % 8 * 4 + k % 8 / 2, reg = k % kBlockDepth / 8 * 2 + row / 8 % 2;
    const uint32_t index = Layout::word_index(lane, 2 * reg / Layout::kCodesPerWord);
    return at<uint32_t>(block(row, k))[index] >> Layout::shift(reg, k % 2) &
           (1 << Layout::kBits) - 1;
  }

  template <class Scale = typename Layout::Scale>
  NK_DEVICE Access<Scale>& scale(uint32_t row, uint32_t k) const {
    return at<Scale>(block(row, k) + Layout::kScalesAt)[Layout::group_index(row, k)];
  }

  NK_DEVICE Access<uint8_t>& zero(uint32_t row, uint32_t k) const {
    return at<uint8_t>(block(row, k) + Layout::kZerosAt)[Layout::group_index(row, k)];
  }

  NK_DEVICE Access<float>& global_scale() const { return *at<float>(trailer()); }

  // Under GPTQ's order, columns are sorted by group. These lead from a position to its column, and
  // from a column to its position.
  NK_DEVICE Access<int>* columns() const { return at<int>(trailer() + 16); }
  NK_DEVICE Access<int>* positions() const { return columns() + depth_; }

 private:
  NK_DEVICE Byte* trailer() const { return start_ + steps() * step_bytes(); }

  template <class Value>
  static NK_DEVICE Access<Value>* at(Byte* address) {
    return reinterpret_cast<Access<Value>*>(address);
  }

  Byte* start_;
  int rows_, depth_;
};

}  // namespace nk::weights
