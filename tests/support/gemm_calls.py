"""Random GEMM calls on small integers, so that the one right answer is known exactly."""

from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

from tests.support.views import Placed, placements

DTYPE_PAIRS = [(dtype, out) for dtype in ("fp16", "bf16") for out in ("fp16", "bf16", "fp32")]


@dataclass
class GemmCall:
    operands: dict[str, Placed]  # "c" may be the very object that "out" is
    scalars: dict[str, float]
    expected: np.ndarray = field(repr=False)

    @property
    def tensors(self):
        return {name: placed.tensor(name) for name, placed in self.operands.items()}

    def assert_done(self):
        out = self.operands["out"]
        np.testing.assert_array_equal(out.view.astype(np.float64), self.expected)
        assert out.untouched_outside_view()


def extents(largest):
    edges = [n for n in (0, 1, 7, 8, 63, 64, 65, 128, 129, 192, 256, 257, 520) if n <= largest]
    multiples = st.integers(1, largest // 8).map(lambda n: 8 * n)
    return st.one_of(multiples, st.integers(1, largest), st.sampled_from(edges))


@st.composite
def gemm_calls(draw, dtype, out_dtype, largest):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    batch = tuple(draw(st.lists(st.sampled_from([2, 3, 1, 2, 3, 1, 0]), max_size=4)))
    m, n, k = (draw(extents(largest if len(batch) < 3 else 24)) for _ in range(3))

    def shrunk(shape):
        kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
        return tuple(1 if draw(st.integers(0, 3)) == 3 else extent for extent in kept)

    def filled(placed):
        placed.view[...] = rng.integers(-3, 4, placed.shape)
        return placed

    operands = {
        "a": filled(draw(placements((*shrunk(batch), m, k), dtype))),
        "b": filled(draw(placements((*shrunk(batch), k, n), dtype))),
    }
    scalars = {name: draw(st.sampled_from([1.0, -2.0, 0.5])) for name in ("alpha", "beta")}
    a, b = (operands[name].view.astype(np.float64) for name in "ab")
    expected = scalars["alpha"] * (a @ b)
    out = draw(placements(expected.shape, out_dtype, writable=True))
    kind_of_c = draw(st.sampled_from(["none", "own", "out"]))
    if kind_of_c != "none":
        c_dtype = draw(st.sampled_from([out_dtype, dtype])) if out_dtype == "fp32" else out_dtype
        c = out if kind_of_c == "out" else draw(placements(shrunk(expected.shape), c_dtype))
        operands["c"] = filled(c)
        expected = expected + scalars["beta"] * c.view.astype(np.float64)
    rounded = expected.astype(out.storage.dtype).astype(np.float64)
    return GemmCall({**operands, "out": out}, scalars, rounded)
