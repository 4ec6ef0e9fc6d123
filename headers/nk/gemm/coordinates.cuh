// What an epilogue functor knows about a value, whichever MMA produced it.
#pragma once

namespace nk::gemm {

// An element of the caller's result: batch entry, row and column. It may lie past the edge, where
// the functor's value is dropped.
struct Coordinates {
  int g, m, n;
};

}  // namespace nk::gemm
