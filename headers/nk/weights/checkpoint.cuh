// Reads and writes a checkpoint's tensors, in any of their formats.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk::weights {

enum Part { kData, kScale, kZero, kOrder, kGlobalScale };

// How a tensor holds matrices of fields. A word is one field, or else nibbles that are neighbours
// along one axis. Rows run along N, and columns along K.
struct Storage {
  int64_t matrix_stride, row_stride, column_stride;  // in bytes, from word to word
  int word_bytes, row_shift, column_shift;           // from a field's index to its word's
  uint32_t places;  // nibble i of this says which nibble of a word holds its field i
  uint32_t bias;    // was subtracted from each word
};

struct Place {
  uint32_t matrix, row, column;
};

// Shares the elements of a stack of matrices among all the grid's threads, or all its warps.
template <int Lanes = 1, class Visitor>
NK_DEVICE void for_each_place(uint32_t matrices, uint32_t rows, uint32_t columns, Visitor visit) {
  const uint64_t count = uint64_t{matrices} * rows * columns;
  const uint64_t step = uint64_t{gridDim.x} * blockDim.x / Lanes;
#pragma unroll 1
  for (uint64_t i = (uint64_t{blockIdx.x} * blockDim.x + threadIdx.x) / Lanes; i < count;
       i += step) {
    const uint64_t line = i / columns;
    visit(Place{uint32_t(line / rows), uint32_t(line % rows), uint32_t(i - line * columns)});
  }
}

class Stored {
 public:
  template <class Params>
  NK_DEVICE Stored(const Params& p, Part part) : start_(p.parts[part]), at_(p.storage[part]) {}

  NK_DEVICE explicit operator bool() const { return start_; }

  // Of a word of 8 bytes, the low half.
  NK_DEVICE uint32_t read(Place field) const {
    const char* const from =
        word({field.matrix, field.row >> at_.row_shift, field.column >> at_.column_shift});
    const uint32_t bits = at_.bias + (at_.word_bytes == 1   ? *as<uint8_t>(from)
                                      : at_.word_bytes == 2 ? *as<uint16_t>(from)
                                                            : *as<uint32_t>(from));
    const uint32_t index = (at_.row_shift ? field.row : field.column) % fields();
    return fields() == 1 ? bits : bits >> shift(index) & 15;
  }

  // By the whole grid. A tensor that all matrices share is written once.
  template <class FieldAt>
  NK_DEVICE void fill(uint32_t matrices, uint32_t rows, uint32_t columns, FieldAt field_at) const {
    if (!start_) return;
    matrices = at_.matrix_stride ? matrices : 1;
    for_each_place(matrices, rows >> at_.row_shift, columns >> at_.column_shift, [&](Place own) {
      uint32_t bits = -at_.bias;
#pragma unroll 1
      for (uint32_t i = 0; i < fields(); ++i) {
        const uint32_t row = (own.row << at_.row_shift) + (at_.row_shift ? i : 0);
        const uint32_t column = (own.column << at_.column_shift) + (at_.row_shift ? 0 : i);
        bits += field_at(Place{own.matrix, row, column}) << shift(i);
      }
      char* const to = word(own);
      if (at_.word_bytes == 1) *as<uint8_t>(to) = bits;
      if (at_.word_bytes == 2) *as<uint16_t>(to) = bits;
      if (at_.word_bytes == 4) *as<uint32_t>(to) = bits;
      if (at_.word_bytes == 8) *as<uint64_t>(to) = bits;
    });
  }

 private:
  NK_DEVICE uint32_t fields() const { return 1 << at_.row_shift + at_.column_shift; }
  NK_DEVICE uint32_t shift(uint32_t field) const { return 4 * (at_.places >> 4 * field & 15); }

  NK_DEVICE char* word(Place at) const {
    return start_ + at.matrix * at_.matrix_stride + at.row * at_.row_stride +
           at.column * at_.column_stride;
  }

  template <class Word>
  static NK_DEVICE Word* as(const char* address) {
    return reinterpret_cast<Word*>(const_cast<char*>(address));
  }

  char* start_;
  const Storage& at_;
};

}  // namespace nk::weights
