"""The call within a spec at which its candidates are ranked."""

from typing import TYPE_CHECKING

from nvrtc_kernels.core.dtypes import BOOL, INT32, parse_dtype
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.extents import ceil_div, clamp
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.attention.arguments import OFFSETS
from nvrtc_kernels.ops.attention.choice import Shape

if TYPE_CHECKING:
    from nvrtc_kernels.ops.attention.spec import AttentionSpec

_TYPICAL = {"batch": 4, "heads": 32, "seq_q": 4096, "seq_kv": 4096}


def typical_shape(spec: "AttentionSpec") -> Shape:
    batch, heads, seq_q, seq_kv = _extents(spec)
    shared = [clamp(heads, getattr(spec, name)) for name in ("heads_k", "heads_v")]
    return Shape(batch * heads, seq_q, seq_kv, heads // max(*shared, 1))


def typical_tensors(spec: "AttentionSpec") -> Tensors:
    batch, heads, seq_q, seq_kv = _extents(spec)
    rows = (seq_q, heads) if spec.packed else (batch, heads, seq_q)
    keys = (seq_kv, heads) if spec.packed else (batch, heads, seq_kv)
    tensors: dict[str, Tensor] = {}
    if spec.packed:
        tensors |= {
            x: Tensor.dense(x, INT32, (batch + 1,)) for x in OFFSETS[: 1 if spec.page_size else 2]
        }
    if spec.page_size:
        pages = ceil_div(seq_kv, spec.page_size)
        keys, seq_kv = (batch * pages, heads, spec.page_size), pages * spec.page_size
        tensors["page_table"] = Tensor.dense("page_table", INT32, (batch, pages))
        tensors["seq_len_kv"] = Tensor.dense("seq_len_kv", INT32, (batch,))
    layouts = {
        "q": (spec.dtype, (*rows, spec.head_dim)),
        "k": (spec.dtype_kv or spec.dtype, (*keys, spec.head_dim)),
        "v": (spec.dtype_kv or spec.dtype, (*keys, spec.head_dim_v)),
        "out": (spec.out_dtype, (*rows, spec.head_dim_v)),
        "bias": (spec.bias, (*rows, seq_kv)),
    }
    for name, (dtype, shape) in layouts.items():
        if dtype:
            tensors[name] = Tensor.dense(name, parse_dtype(dtype), shape)
    for name, dtype in (("alibi_slopes", spec.alibi_slopes), ("sinks", spec.sinks)):
        if dtype:
            tensors[name] = Tensor.dense(name, parse_dtype(dtype), (heads,))
    if spec.mask_tensor:
        tensors["mask"] = Tensor.dense("mask", BOOL, (seq_q, seq_kv))
    for name, (dtype, axes) in spec._input_types.items():
        if axes is not None:
            argument = argument_name(name)
            tensors[argument] = Tensor.dense(argument, dtype, (1,) * len(axes))
    return tensors


def _extents(spec: "AttentionSpec") -> list[int]:
    return [clamp(value, getattr(spec, name)) for name, value in _TYPICAL.items()]
