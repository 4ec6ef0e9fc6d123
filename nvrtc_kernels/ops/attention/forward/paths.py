"""Which paths a spec's calls can take, and what a kernel needs to know of each."""

from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BF16, FP8, FP16, parse_dtype
from nvrtc_kernels.core.extents import bounds, ceil_div, round_up
from nvrtc_kernels.ops.arch.sm90 import MMA_DEPTH_BYTES
from nvrtc_kernels.ops.attention.fields import AttentionFields
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel, KvLoad, Operands, Path
from nvrtc_kernels.ops.attention.options import MOST_DECODING_QUERIES

_V_HEAD_DIMS = (32, 64, 96, 128, 192, 256)
_LEAST_TMA_PAGE = 8  # the rows of one swizzle pattern

# With less than about five waves of steps, planning and combining cost more than they save.
_WAVE_HEADS, _STEP_KEYS, _MOST_UNSPLIT_STEPS = 128, 128, 4


class Shape(NamedTuple):
    heads: int  # in the whole batch
    seq_q: int
    seq_kv: int
    group: int = 1  # heads that can share a tile


def path_of(spec: AttentionFields, shape: Shape, can_stage: bool) -> Path:
    steps = ceil_div(shape.heads, _WAVE_HEADS) * ceil_div(shape.seq_kv, _STEP_KEYS)
    is_decoding = shape.seq_q <= MOST_DECODING_QUERIES and steps > _MOST_UNSPLIT_STEPS
    if is_decoding or spec.packed or spec.page_size:
        return Path.SPLIT_KV
    return Path.STAGED_BIAS if spec.bias and can_stage else Path.DENSE


def paths(spec: AttentionFields) -> list[Path]:
    """All that its calls can take, which are those of its extremes."""
    batch, heads, seq_q, seq_kv = map(bounds, (spec.batch, spec.heads, spec.seq_q, spec.seq_kv))
    ends = (Shape(batch[i] * heads[i], seq_q[1 - i], seq_kv[i]) for i in (0, 1))
    found = {path_of(spec, shape, can_stage) for shape in ends for can_stage in (True, False)}
    return [path for path in Path if path in found]


def operands_of(spec: AttentionFields, path: Path, family: type[AttentionKernel]) -> Operands:
    """Only a dense kernel multiplies in FP8: if q is FP8 too, and none is MXFP8."""
    (dtype, given_kv), out_dtype = spec._dtypes, parse_dtype(spec.out_dtype)
    is_split_kv, is_plain_fp8 = path is Path.SPLIT_KV, given_kv in FP8 and not spec.mx
    if spec.mx:
        dtype = BF16
    elif dtype in FP8 and (is_split_kv or not family.has_fp8_mma):
        dtype = FP16
    if path is Path.STAGED_BIAS and not family.has_tma:
        path = Path.DENSE
    kv_load = KvLoad.PAGED_TMA if spec.page_size else KvLoad.TMA
    has_small_pages = 0 < (spec.page_size or 0) < _LEAST_TMA_PAGE
    if not family.has_tma or (is_split_kv and (is_plain_fp8 or has_small_pages)):
        kv_load = KvLoad.CP_ASYNC
    return Operands(
        path,
        dtype,
        given_kv if dtype in FP8 or (is_split_kv and is_plain_fp8) else dtype,
        out_dtype,
        head_dim_qk=round_up(spec.head_dim, MMA_DEPTH_BYTES // dtype.size),
        head_dim_v=min(size for size in _V_HEAD_DIMS if size >= spec.head_dim_v),
        functors=spec._functors(stages_bias=path is Path.STAGED_BIAS),
        bias=spec.bias and parse_dtype(spec.bias),
        has_scales=out_dtype in FP8 or is_plain_fp8,
        promotes=dtype in FP8 and spec.precision == "accurate",
        is_paged=bool(spec.page_size),
        kv_load=kv_load,
    )
