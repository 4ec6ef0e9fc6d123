"""An attention call as one checked value, and the shapes and dtypes of its results."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nvrtc_kernels.core.dtypes import BF16, BOOL, FP8, INT32, INT64, DType
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.formats import PER_TENSOR, shared_along
from nvrtc_kernels.core.options import Array, Options
from nvrtc_kernels.core.scaled import scale_name
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors, is_first_columns
from nvrtc_kernels.ops.attention.options import ATTENTION, CU_SEQLENS, LENGTHS
from nvrtc_kernels.ops.quantize.grid import Grids, read_grids

SCALED = ("q", "k", "v", "out")
# Those that are dequantised ahead, with blocks along the axis that each operand is summed over.
MX_FORMATS = {
    name: [each.name for each in shared_along(axis) if each.converts_to is BF16]
    for name, axis in (("q", -1), ("k", -1), ("v", -2))
}
NO_SERVED_BLOCKS = (
    "Scales for blocks, as in MXFP8, have no kernel over paged or varlen (packed) keys. Give a "
    "scale for each tensor or head."
)
ARRAY_AXES = {name: x.axes for name, x in ATTENTION.items() if isinstance(x, Array) and x.axes}

_AXIS_NAMES = {"b": "batch", "h": "heads", "i": "queries", "j": "keys"}


@dataclass(frozen=True)
class Problem:
    tensors: Tensors
    options: Options
    batch: int
    heads: int
    heads_k: int
    heads_v: int
    seq_q: int
    seq_kv: int
    head_dim: int
    head_dim_v: int
    dtype: DType
    dtype_kv: DType
    page_size: int | None
    packed: bool  # varlen. Then seq_q counts all the tokens, and so does seq_kv unless it is paged.

    @property
    def spec_fields(self) -> dict[str, Any]:
        """Those that are compiled in."""
        names = ("head_dim", "head_dim_v", "dtype", "dtype_kv", "page_size", "packed")
        return {name: getattr(self, name) for name in names}

    @property
    def score_shape(self) -> Shape:
        return self.batch, self.heads, self.seq_q, self.seq_kv

    def shape_along(self, axes: Iterable[str]) -> Shape:
        return tuple(self.score_shape["bhij".index(axis)] for axis in axes)

    @cached_property
    def views(self) -> Tensors:
        return _as_batches(self.tensors)

    @cached_property
    def bias(self) -> Tensor | None:
        bias = self.tensors.get("bias")
        return bias and bias.broadcast_to(self.score_shape)

    @cached_property
    def scales(self) -> Grids:
        return _read_scales(self)

    @property
    def values_lie_in_keys(self) -> bool:
        """Whether v is a view of k's first columns."""
        return is_first_columns(self.tensors["v"], self.tensors["k"])

    @property
    def mx(self) -> bool:
        """Whether the FP8 operands are MXFP8. Either all are, or none."""
        return any(grid.format.is_blocked for grid in self.scales.values())


def result_dtype(q: DType) -> DType:
    """Unless the caller chooses another."""
    return BF16 if q in FP8 else q


def result_shapes(q: Shape, v: Shape, is_varlen: bool) -> tuple[Shape, Shape]:
    """Of o and its LSE. Fake tensors use this too, so the extents may be symbolic."""
    return (*q[:-1], *v[-1:]), q[1::-1] if is_varlen else q[:-1]


def read_problem(tensors: Tensors, options: Options) -> Problem:
    """Refuses operands that do not make one."""
    packed, paged = "offsets_q" in tensors, "page_table" in tensors
    for name in "qkv":
        _check_rank(tensors[name], is_pool=paged and name != "q", packed=packed)
    q, k, v = map(_as_batches(tensors).__getitem__, "qkv")
    if k.dtype is not v.dtype:
        raise SpecError(f"k is {k.dtype} and v is {v.dtype}. Cast one.")
    for first, second, axis, what in (
        (k, v, 0, "number of pages") if paged else (q, k, 0, "batch"),
        (k, v, 0, "batch"),
        (q, k, 3, "head size"),
        (k, v, 2, "page size" if paged else "sequence length"),
    ):
        if first.shape[axis] != second.shape[axis]:
            one, other = tensors[first.buffer], tensors[second.buffer]
            raise SpecError(
                f"{one.buffer} has shape {one.shape} and {other.buffer} has {other.shape}. "
                f"Make their {what} the same."
            )
    (batch, heads, seq_q, head_dim), (pages, heads_v, seq_kv, head_dim_v) = q.shape, v.shape
    page_size = None
    if packed:
        batch = _count_sequences(tensors)
    if paged:
        page_size, seq_kv = seq_kv, _table_width(tensors, batch) * seq_kv * (pages > 0)
    problem = Problem(
        *(tensors, options, batch, heads, k.shape[1], heads_v, seq_q, seq_kv, head_dim, head_dim_v),
        *(q.dtype, k.dtype, page_size, packed),
    )
    for name in LENGTHS:
        if name in tensors:
            _check_lengths(tensors[name], batch)
    for name, axes in (ARRAY_AXES | {"mask": "bhij"}).items():
        if name in tensors and not tensors[name].broadcasts_to(shape := problem.shape_along(axes)):
            raise SpecError(
                f"{name} has shape {tensors[name].shape}, which does not broadcast to "
                f"({', '.join(map(_AXIS_NAMES.__getitem__, axes))}), {shape}. "
                "Give each of its axes that size, or 1."
            )
    if "mask" in tensors and tensors["mask"].dtype is not BOOL:
        raise SpecError(
            f"mask is {tensors['mask'].dtype}. Give bools, true to keep; or add it, as bias."
        )
    _check_seed(tensors.get("seed"), options)
    return problem


def _as_batches(tensors: Tensors) -> Tensors:
    """Varlen operands and results as a batch of one, with the axes that dense ones have."""
    if "offsets_q" not in tensors:
        return tensors
    views = dict(tensors)
    for name in (name for name in SCALED if name in tensors and tensors[name].rank == 3):
        shape = tensors[name].shape
        for part in {name, scale_name(name)} & views.keys():
            if not views[part].broadcasts_to(shape):
                raise SpecError(
                    f"{part} has shape {views[part].shape}, which does not broadcast to {shape}. "
                    f"Give one value, or one for each head in the shape ({shape[1]}, 1)."
                )
            views[part] = views[part].broadcast_to((1, *shape)).permuted((0, 2, 1, 3))
    if "stats" in views:
        views["stats"] = views["stats"].broadcast_to((1, *views["stats"].shape))
    return views


def _read_scales(problem: Problem) -> Grids:
    tensors, is_served = problem.tensors, problem.packed or "page_table" in problem.tensors
    if is_served and any(layout.block for _, layout in problem.options.scaled):
        raise UnsupportedError(NO_SERVED_BLOCKS)
    grids = read_grids(problem.views, problem.options.scaled, allowed=SCALED)
    for name, grid in grids.items():
        wanted = MX_FORMATS.get(name, [])
        if grid.format is not PER_TENSOR and grid.format.name not in wanted:
            kind = SpecError if grid.format.converts_to else UnsupportedError
            blocks = "".join(f", or per {each} block" for each in wanted if not is_served)
            shape = tensors[name].shape
            per_head = (shape[1], 1) if len(shape) == 3 else (shape[1], 1, 1)
            raise kind(
                f"{name} has a scale per {grid.format.name}, which attention does not take. Give "
                f"one per tensor, or per head in the shape {per_head}{blocks}."
            )
        if name in "kv" and "page_table" in tensors and grid.view.strides[0]:
            raise SpecError(f"{name} has a scale for each page. Give one per tensor, or per head.")
    mx = [name for name, grid in grids.items() if grid.format.is_blocked]
    for name in "qkv":
        if mx and name not in mx and tensors[name].dtype in FP8:
            raise UnsupportedError(f"{mx[0]} is MXFP8 and {name} is other FP8. Make them alike.")
    return grids


def _check_rank(tensor: Tensor, is_pool: bool, packed: bool) -> None:
    axes = ["tokens", "heads"] if packed else ["batch", "heads", "sequence"]
    axes = ["pages", "heads", "page size"] if is_pool else axes
    if tensor.rank != len(axes) + 1:
        raise SpecError(
            f"{tensor.buffer} has shape {tensor.shape}. Give ({', '.join(axes)}, head size); a "
            "transposed view is used in place."
        )


def _count_sequences(tensors: Tensors) -> int:
    first, second = map(tensors.get, CU_SEQLENS)
    assert first
    for each in filter(None, (first, second)):
        if each.dtype is not INT32 or each.rank != 1 or not each.size or each.size != first.size:
            raise SpecError(
                f"{each.buffer} is {each.dtype} of shape {each.shape}. Give int32 of shape "
                "(sequences + 1,): the token at which each starts, then the end."
            )
    if second and "page_table" in tensors:
        raise SpecError("offsets_kv and page_table are both given. With pages, give seq_len_kv.")
    tokens = [tensors[name].shape[0] for name in "qk"]
    if not second and "page_table" not in tensors and tokens[0] != tokens[1]:
        raise SpecError("q has {} tokens and k has {}. Give offsets_kv.".format(*tokens))
    return first.size - 1


def _table_width(tensors: Tensors, batch: int) -> int:
    table = tensors["page_table"]
    if table.dtype is not INT32 or table.rank != 2 or table.shape[0] != batch:
        raise SpecError(
            f"page_table is {table.dtype} of shape {table.shape}. Give int32 of shape ({batch}, "
            "pages for each sequence)."
        )
    if "seq_len_kv" not in tensors:
        raise SpecError("page_table is given without seq_len_kv. Give each sequence's length.")
    return table.shape[1]


def _check_lengths(lengths: Tensor, batch: int) -> None:
    if lengths.dtype not in (INT32, INT64):
        raise SpecError(f"{lengths.buffer} is {lengths.dtype}. Give int32 or int64.")
    if lengths.size != 1 and lengths.shape not in ((batch,), (batch, 1, 1, 1)):
        raise SpecError(
            f"{lengths.buffer} has shape {lengths.shape}. "
            f"Give one value, or the shape ({batch},) or ({batch}, 1, 1, 1)."
        )


def _check_seed(seed: Tensor | None, options: Options) -> None:
    if seed and (seed.dtype is not INT64 or seed.shape != (2,)):
        raise SpecError(
            f"seed is {seed.dtype} of shape {seed.shape}. Give two int64, a seed and an offset, "
            "or a Python int."
        )
    if options.get("dropout") and options.get("seed") is None:
        raise SpecError("dropout is given without a seed. Give one, and the same for the gradient.")
