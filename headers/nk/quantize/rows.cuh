// Quantises at the speed of memory, where each scale belongs to a run of one aligned row.
#pragma once

#include "nk/primitives/global.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/warp.cuh"
#include "nk/quantize/divide.cuh"

namespace nk::quantize {

// A team of threads takes a stretch of a row, and each holds a few vectors of it in registers. So
// the data is read once. Only a whole row that is too long for a block has its start read again.
template <class Traits>
class RowQuantizer {
  using Params = typename Traits::Params;
  using From = typename Traits::From;
  using To = typename Traits::To;
  using Scale = typename Traits::Scale;
  static constexpr int kWidth = 8, kVectors = Traits::kVectors, kBlock = Traits::kBlockColumns;
  struct alignas(16) Vector {
    uint32_t words[kWidth * sizeof(From) / 4];
  };

 public:
  static NK_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (uint32_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      const uint32_t team = tile * (blockDim.x >> p.team_log2) + (threadIdx.x >> p.team_log2);
      const uint32_t line = team / p.teams_across;
      RowQuantizer row(p, line / p.rows, line % p.rows);
      if constexpr (kBlock > 0) {
        row.quantize_blocks(team % p.teams_across * row.stretch());
      } else {
        row.quantize_whole();
      }
    }
  }

 private:
  NK_DEVICE RowQuantizer(const Params& p, uint32_t matrix, uint32_t row)
      : p_(p),
        columns_(matrix < p.matrices ? p.columns : 0),
        from_(p.from + matrix * p.from_strides[0] + row * p.from_strides[1]),
        to_(p.to + matrix * p.to_strides[0] + row * p.to_strides[1]),
        scales_(p.scales + matrix * p.scale_stride + p.scale_rows.offset(row)) {}

  NK_DEVICE uint32_t team_size() const { return 1 << p_.team_log2; }
  NK_DEVICE uint32_t stretch() const { return kVectors * kWidth << p_.team_log2; }
  NK_DEVICE uint32_t column(uint32_t first, int vector) const {
    return first + ((vector << p_.team_log2) + threadIdx.x % team_size()) * kWidth;
  }

  NK_DEVICE void quantize_blocks(uint32_t first) {
    load(first);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint32_t amax = join_lanes<kBlock / kWidth>(largest(held_[i]), Larger());
      const uint32_t at = column(first, i);
      const Scale scale = scale_for<Scale, To>(amax);
      if (at < columns_ && at % kBlock == 0) {
        *reinterpret_cast<Scale*>(scales_ + p_.scale_columns.offset(at)) = scale;
      }
      store(held_[i], at, Divisor<Scale>(scale));
    }
  }

  NK_DEVICE void quantize_whole() {
    uint32_t amax = 0, first = 0;
#pragma unroll 1
    for (; first < p_.columns; first += stretch()) {
      load(first);
#pragma unroll
      for (const Vector& vector : held_) amax = max(amax, largest(vector));
    }
    const Scale scale = scale_for<Scale, To>(join_team(amax));
    if (column(0, 0) == 0 && columns_) *reinterpret_cast<Scale*>(scales_) = scale;
    const Divisor<Scale> divisor(scale);
    // Backwards, to start on what is still held, and then on what L2 is likeliest to have.
#pragma unroll 1
    for (first -= stretch();; load(first -= stretch())) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) store(held_[i], column(first, i), divisor);
      if (first == 0) break;
    }
  }

  NK_DEVICE uint32_t join_team(uint32_t amax) const {
    __shared__ uint32_t of_warps[kWarpSize];
    const uint32_t warp = threadIdx.x / kWarpSize, warps = team_size() / kWarpSize;
    amax = __reduce_max_sync(kAllLanes, amax);
    __syncthreads();  // the last tile's readers are done
    if (lane_index() == 0) of_warps[warp] = amax;
    __syncthreads();
    return __reduce_max_sync(kAllLanes, of_warps[(warp & -warps) | lane_index() & warps - 1]);
  }

  NK_DEVICE void load(uint32_t first) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint32_t at = column(first, i);
      held_[i] = at < columns_ ? *reinterpret_cast<const Vector*>(from_ + at) : Vector{};
    }
  }

  // As an fp32's bits. Magnitudes are compared as integers, which puts NaN above all others.
  static NK_DEVICE uint32_t largest(const Vector& vector) {
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t word : vector.words) {
      bits = kSame<From, float> ? max(bits, word & 0x7fffffff) : __vmaxu2(bits, word & 0x7fff7fff);
    }
    if constexpr (kSame<From, float>) {
      return bits;
    } else {
      return __float_as_uint(to_float(From{uint16_t(max(bits >> 16, bits & 0xffff))}));
    }
  }

  NK_DEVICE void store(const Vector& vector, uint32_t at, const Divisor<Scale>& divisor) const {
    float values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (kSame<From, float>) {
        values[i] = __uint_as_float(vector.words[i]);
      } else {
        values[i] = to_float(From{uint16_t(vector.words[i / 2] >> i % 2 * 16)});
      }
    }
    divisor.divide(values);
    const auto word = [&](int i) {
      return join_pairs(pack<To>(values[i], values[i + 1]), pack<To>(values[i + 2], values[i + 3]));
    };
    if (at < columns_) *reinterpret_cast<uint2*>(to_ + at) = {word(0), word(4)};
  }

  const Params& p_;
  const uint32_t columns_;  // none, for a team past the last row
  const From* const from_;
  To* const to_;
  char* const scales_;
  Vector held_[kVectors];
};

}  // namespace nk::quantize
