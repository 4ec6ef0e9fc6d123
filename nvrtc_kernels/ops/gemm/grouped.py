"""`grouped_gemm` and its spec: each run of a's rows meets its own matrix of b."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nvrtc_kernels.core.dtypes import INT8, INT32
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.extents import Extent
from nvrtc_kernels.core.fields import parse_flag
from nvrtc_kernels.core.spec import Call, Tensors
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.gemm.arguments import Options, sort_arguments
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.implied import implied_fields
from nvrtc_kernels.ops.gemm.operands import read_problem
from nvrtc_kernels.ops.gemm.outcome import COORDINATES, DEEPEST_INT8_SUM
from nvrtc_kernels.ops.gemm.product import ProductSpec
from nvrtc_kernels.plans.dispatch import Dispatcher


@dataclass(frozen=True, kw_only=True)
class GroupedGemmSpec(ProductSpec):
    """For a of (m, k), b of (groups, k, n) and a result of (m, n), so `m` counts all the rows.

    The other fields are as in `GemmSpec`.
    """

    groups: Extent = None

    _operator = "grouped_gemm"
    _extents = ("m", "n", "k", "groups")
    _is_grouped = True
    _coordinates = {name: COORDINATES[name] for name in "mn"}  # noqa: RUF012
    _typical_count = 8

    def _call(
        self, a: Any, b: Any, offsets: Any, *, alpha: Any = 1.0, inputs: Any = None, out: Any = None
    ) -> Call:
        arrays, scalars, formats, given = sort_arguments(a, b, None, alpha, 0, inputs, out, offsets)
        return Call(arrays, scalars, Options(formats, given))

    def _extents_of(self, tensors: Tensors) -> dict[str, int]:
        return _read_extents(tensors)

    def _shapes(self, extents: Mapping[str, int]) -> tuple[Shape, Shape, Shape]:
        m, n, k, groups = (extents[name] for name in self._extents)
        return (m, k), (groups, k, n), (m, n)

    def _result(self, tensors: Tensors) -> Tensor:
        return Tensor.dense("out", self._dtypes[2], self._shapes(_read_extents(tensors))[2])


def grouped_gemm(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    alpha: float = 1.0,
    epilogue: str | None = None,
    inputs: Mapping[str, Any] | None = None,
    precision: str = "accurate",
    batch_invariant: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """Multiplies the rows of `a` up to `offsets[g]`, and after the group before, by `b[g]`.

    `a` is (T, K), `b` is (G, K, N) or a pair of those, and `offsets` is int32 (G,), read on the
    device. Rows past the last offset are zero, whatever the epilogue. The other arguments are as
    in `gemm`. K is never split, so `batch_invariant` holds whether or not it is asked for.
    """
    parse_flag(batch_invariant, "batch_invariant")
    arrays, scalars, formats, given = sort_arguments(a, b, None, alpha, 0, inputs, out, offsets)
    options = Options(formats, given, out_dtype=out_dtype, precision=precision, epilogue=epilogue)
    return _dispatcher.call(arrays, scalars, options, config, stream)


def implied_specs(tensors: Tensors, options: Options) -> Iterator[GroupedGemmSpec]:
    extents: dict[str, Any] = _read_extents(tensors)
    shape = extents["m"], extents["n"]
    for fields in implied_fields(tensors, options, shape, GroupedGemmSpec._coordinates):
        yield GroupedGemmSpec(**fields | extents)


def _read_extents(tensors: Tensors) -> dict[str, int]:
    a, b, offsets = tensors["a"], tensors["b"], tensors.get("offsets")
    if (a.rank, b.rank) != (2, 3):
        raise SpecError(f"a has shape {a.shape} and b has {b.shape}. Give (T, K) and (G, K, N).")
    problem = read_problem(tensors)
    if offsets is None or (offsets.dtype, offsets.shape) != (INT32, b.shape[:1]):
        found = offsets and f"{offsets.dtype} of shape {offsets.shape}"
        raise SpecError(
            f"offsets is {found}. Give int32 of shape {b.shape[:1]}: the row at which each group "
            "ends, with no leading 0."
        )
    if problem.dtype is INT8 and problem.k > DEEPEST_INT8_SUM:
        raise UnsupportedError(
            f"K is {problem.k:,}, so a group's int8 sums could overflow int32. Keep K within "
            f"{DEEPEST_INT8_SUM:,}, or call gemm for each group."
        )
    return {"m": problem.m, "n": problem.n, "k": problem.k, "groups": b.shape[0]}


_dispatcher = Dispatcher(implied_specs)
