"""Which paths a spec's calls can take, and what a kernel needs to know of each."""

from itertools import product
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BF16, FP8, FP16, parse_dtype
from nvrtc_kernels.core.extents import bounds, ceil_div, clamp, round_up
from nvrtc_kernels.ops.arch.sm90 import MMA_DEPTH_BYTES, MMA_ROWS
from nvrtc_kernels.ops.attention.fields import WIDE_COLUMNS, AttentionFields
from nvrtc_kernels.ops.attention.forward.kernel import (
    AttentionKernel,
    KvLoad,
    Operands,
    Path,
)
from nvrtc_kernels.ops.attention.options import MOST_DECODING_QUERIES

_V_HEAD_DIMS = (32, 64, 96, 128, 192, 256)
_TMA_PAGE_MULTIPLE = 8  # the rows of one swizzle pattern

# With less than about five waves of steps, planning and combining cost more than they save.
_WAVE_HEADS, _STEP_KEYS, _MOST_UNSPLIT_STEPS = 128, 128, 4


class Shape(NamedTuple):
    heads: int  # in the whole batch
    seq_q: int
    seq_kv: int
    group: int = 1  # heads that can share a tile


def path_of(spec: AttentionFields, shape: Shape, decode_rows: int, is_aligned: bool = True) -> Path:
    """`is_aligned` says whether TMA can read the pools, or else the bias."""
    if decode_rows and shape.seq_q * shape.group <= decode_rows:
        return Path.DECODE
    if spec.page_size:
        return Path.SPLIT_KV if is_aligned else Path.MISALIGNED_POOL
    steps = ceil_div(shape.heads, _WAVE_HEADS) * ceil_div(shape.seq_kv, _STEP_KEYS)
    is_decoding = shape.seq_q <= MOST_DECODING_QUERIES and steps > _MOST_UNSPLIT_STEPS
    # One step cannot be split, so only heads that share a tile would gain.
    is_decoding = is_decoding and (shape.group > 1 or shape.seq_kv > _STEP_KEYS)
    if is_decoding or spec.packed or spec.batch_invariant:
        return Path.SPLIT_KV
    return Path.STAGED_BIAS if spec.bias and is_aligned else Path.DENSE


def paths(spec: AttentionFields, decode_rows: int) -> list[Path]:
    """All that its calls can take, which are those of its extremes."""
    batch, heads, seq_q, seq_kv = map(bounds, (spec.batch, spec.heads, spec.seq_q, spec.seq_kv))
    queries = {*seq_q, clamp(MOST_DECODING_QUERIES, spec.seq_q)}
    if spec.packed or spec.batch_invariant:  # a hint, or a sequence's own length, may be shorter
        queries.add(1)
    groups = 1, min(heads[1] // max(bounds(spec.heads_k)[0], 1), MMA_ROWS)
    found = {
        path_of(spec, Shape(batch[i] * heads[i], count, seq_kv[i], group), decode_rows, is_aligned)
        for i, count, group, is_aligned in product((0, 1), queries, groups, (True, False))
    }
    return [path for path in Path if path in found]


def operands_of(spec: AttentionFields, path: Path, family: type[AttentionKernel]) -> Operands:
    """Only a dense kernel multiplies in FP8: if q is FP8 too, and none is MXFP8."""
    (dtype, given_kv), out_dtype = spec._dtypes, parse_dtype(spec.out_dtype)
    is_split_kv = family.is_decode or path not in (Path.STAGED_BIAS, Path.DENSE)
    is_plain_fp8 = given_kv in FP8 and not spec.mx
    if spec.mx:
        dtype = BF16
    elif dtype in FP8 and (is_split_kv or not family.has_fp8_mma):
        dtype = FP16
    kv_load = KvLoad.PAGED_TMA if spec.page_size else KvLoad.TMA
    suits_tma = path is not Path.MISALIGNED_POOL and not (spec.page_size or 0) % _TMA_PAGE_MULTIPLE
    if not family.has_tma or not suits_tma or (is_split_kv and is_plain_fp8):
        kv_load = KvLoad.CP_ASYNC
    if is_split_kv or not family.has_tma:
        path = Path.SPLIT_KV if is_split_kv else Path.DENSE
    if spec._is_wide:
        head_dim_v = round_up(spec.head_dim_v, WIDE_COLUMNS)
    else:
        head_dim_v = min(size for size in _V_HEAD_DIMS if size >= spec.head_dim_v)
    return Operands(
        path,
        dtype,
        given_kv if dtype in FP8 or (is_split_kv and is_plain_fp8) else dtype,
        out_dtype,
        head_dim_qk=round_up(spec.head_dim, MMA_DEPTH_BYTES // dtype.size),
        head_dim_v=head_dim_v,
        functors=spec._functors(stages_bias=path is Path.STAGED_BIAS),
        bias=spec.bias and parse_dtype(spec.bias),
        has_scales=out_dtype in FP8 or is_plain_fp8,
        promotes=dtype in FP8 and spec.precision == "accurate",
        is_paged=bool(spec.page_size),
        is_latent=spec.latent,
        kv_load=kv_load,
        is_invariant=spec.batch_invariant and (family.is_decode or spec._is_wide),
    )
