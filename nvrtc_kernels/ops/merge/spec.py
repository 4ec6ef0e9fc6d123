"""What merging two results of attention computes."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import FLOATS, FP32, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import Extent, bounds, clamp
from nvrtc_kernels.core.fields import require_same
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.sampling import sample_extents
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.copy.lowering import copy_variant
from nvrtc_kernels.ops.families import SoleKernelSpec
from nvrtc_kernels.ops.merge import lowering
from nvrtc_kernels.ops.merge.reference import merge_reference

_REACH = {"rows": 2999, "head_dim": 299}
_TYPICAL = {"rows": 65_536, "head_dim": 128}
_EMPTY_SHARE = 0.2
_NO_VALUES = "head_dim is 0. Give each row at least one value."


@dataclass(frozen=True, kw_only=True)
class MergeAttentionSpec(SoleKernelSpec):
    """Two results of attention, merged by their stats (LSE).

    Each has `rows` rows in all, of `head_dim` values.
    """

    dtype: Any = declare.dtype(FLOATS, "Of both results.", "bf16")
    rows: Extent = declare.extent("Of each result, in all.")
    head_dim: Extent = declare.extent("The values in a row.")

    _operator, _form = "merge_attention", lowering.FORWARD
    _extents, _layer_extents = tuple(_REACH), ("head_dim",)
    _in_place = frozenset({("o1", "out"), ("o2", "out"), ("stats1", "stats"), ("stats2", "stats")})

    def __post_init__(self) -> None:
        super().__post_init__()
        if bounds(self.head_dim)[1] == 0:
            raise SpecError(_NO_VALUES)

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        read_extents(tensors)
        yield cls._shared(dtype=tensors["o1"].dtype)

    def _variants(self, target: Target, config: Any) -> list[Variant]:
        dtype = parse_dtype(self.dtype)
        return [lowering.merge_variant(self._form, dtype), copy_variant(dtype, dtype)]

    def _call(self, o1: Any, stats1: Any, o2: Any, stats2: Any, *, out: Any = None) -> Call:
        return merge_call(o1, stats1, o2, stats2, out)

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        self._require_within(read_extents(tensors))
        o = tensors["o1"]
        require_same(self.dtype, o.dtype.name, "dtype")
        out = Tensor.dense("out", o.dtype, o.shape, o.meaningful_order)
        return [out, Tensor.dense("stats", FP32, tensors["stats1"].shape)]

    def _extents_of(self, tensors: Tensors, options: Options) -> dict[str, int]:
        return read_extents(tensors)

    def _typical_call(self) -> tuple[Tensors, Options]:
        shape = (1, 1, *(clamp(value, getattr(self, name)) for name, value in _TYPICAL.items()))
        form, dtype = self._form, parse_dtype(self.dtype)
        tensors = {name: Tensor.dense(name, dtype, shape) for name in form.reads + form.writes}
        return tensors | {x: Tensor.dense(x, FP32, shape[:3]) for x in form.stats}, Options()

    def _lower(self, tensors: Tensors, options: Options, target: Target, config: Any) -> Program:
        return lowering.lower(self._form, tensors)

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        for extents in sample_extents({name: getattr(self, name) for name in _REACH}, _REACH, rng):
            rows, size = extents["rows"], max(extents["head_dim"], 1)
            heads = int(np.gcd(rows, 12))
            stats = rng.normal(0, 3, (2, heads, rows // heads)).astype(np.float32)
            stats[rng.random(stats.shape) < _EMPTY_SHARE] = -np.inf
            o = rng.standard_normal((*stats.shape, size)).astype(parse_dtype(self.dtype).numpy)
            o[stats == -np.inf] = np.nan
            spec = self._with_extents({"rows": rows, "head_dim": size})
            layouts = {"dense": (o[:, None], stats[:, None]), "varlen": (o.swapaxes(1, 2), stats)}
            for label, ((o1, o2), (stats1, stats2)) in layouts.items():
                arguments = {"o1": o1, "o2": o2, "stats1": stats1, "stats2": stats2}
                yield Sample(f"{rows} {label} rows of {size}", spec, arguments)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        return merge_reference(**sample.arguments)


def merge_call(o1: Any, stats1: Any, o2: Any, stats2: Any, out: Any) -> Call:
    if out is not None and (not isinstance(out, tuple | list) or len(out) != 2):
        raise SpecError(f"out is a {type(out).__name__}, for two results. Give (o, stats).")
    results = {x: y for x, y in zip(("out", "stats"), out or (), strict=False) if y is not None}
    arrays = {"o1": o1, "stats1": stats1, "o2": o2, "stats2": stats2}
    return MergeAttentionSpec._keywords.call(arrays, {}, results)


def read_extents(tensors: Tensors) -> dict[str, int]:
    first, second = tensors["o1"], tensors["o2"]
    if first.rank not in (3, 4) or (first.shape, first.dtype) != (second.shape, second.dtype):
        raise SpecError(
            f"o1 is {first.dtype} of shape {first.shape}, and o2 is {second.dtype} of shape "
            f"{second.shape}. Make them alike: (B, H, S, D), or (tokens, H, D)."
        )
    rows = first.shape[:3] if first.rank == 4 else first.shape[1::-1]
    shapes = [rows, (*rows, 1)] if first.rank == 4 else [rows]
    for stats in filter(None, map(tensors.get, ("stats1", "stats2", "dstats"))):
        if stats.dtype is not FP32 or stats.shape not in shapes:
            found = f"{stats.dtype} of shape {stats.shape}"
            raise SpecError(f"{stats.buffer} is {found}. Give fp32 of shape {rows}.")
    if first.shape[-1] == 0:
        raise SpecError(_NO_VALUES)
    return {"rows": prod(rows), "head_dim": first.shape[-1]}
