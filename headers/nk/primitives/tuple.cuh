// A few values of different types, and a loop over them that is unrolled in the source.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

template <int Value>
struct Index {
  static constexpr int kValue = Value;
  NK_DEVICE constexpr operator int() const { return Value; }
};

// Calls `body` with each Index below `End`.
template <int End, int First = 0, class Body>
NK_DEVICE void for_each_index(Body body) {
  if constexpr (First < End) {
    body(Index<First>{});
    for_each_index<End, First + 1>(body);
  }
}

template <class... Types>
struct Tuple {
  static constexpr int kSize = 0;
  template <template <class> class Wrapper>
  using Each = Tuple;
};

template <class First, class... Rest>
struct Tuple<First, Rest...> {
  static constexpr int kSize = 1 + sizeof...(Rest);
  template <template <class> class Wrapper>
  using Each = Tuple<Wrapper<First>, Wrapper<Rest>...>;

  First first;
  Tuple<Rest...> rest;

  template <int I>
  NK_DEVICE auto& operator[](Index<I>) {
    if constexpr (I == 0) {
      return first;
    } else {
      return rest[Index<I - 1>{}];
    }
  }

  template <int I>
  NK_DEVICE const auto& operator[](Index<I> i) const {
    return const_cast<Tuple&>(*this)[i];
  }
};

NK_DEVICE Tuple<> tuple() { return {}; }

template <class First, class... Rest>
NK_DEVICE Tuple<First, Rest...> tuple(First first, Rest... rest) {
  return {first, tuple(rest...)};
}

template <class Values, int I>
struct TypeAt : TypeAt<decltype(Values::rest), I - 1> {};
template <class Values>
struct TypeAt<Values, 0> {
  using type = decltype(Values::first);
};

// The type in a tuple at an Index.
template <class Values, class At>
using ElementOf = typename TypeAt<Values, At::kValue>::type;

}  // namespace nk
