"""Formulas for PyTorch's `FlopCounterMode`. Like its own, they count the scores that masks hide."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from nvrtc_kernels.interop.operands import shape_of
from nvrtc_kernels.interop.torch import attention_operators, narrow_linear, schema
from nvrtc_kernels.interop.torch.moe_operator import backward, forward, sizes_of
from nvrtc_kernels.ops.gemm.shapes import matrix_shape

_OPERATORS = torch.ops.nvrtc_kernels


def _linear(x: Any, weight: Any, *_: Any, **__: Any) -> int:
    flops: int = 2 * prod(x) * weight[0]
    return flops


def _narrow_linear(x: Any, *_: Any, out_shape: Any, **__: Any) -> int:
    flops: int = 2 * prod(x) * out_shape[-1]
    return flops


def _gemm(factors: Any, c: Any, offsets: Any, *rest: Any, **__: Any) -> int:
    """Groups share the rows of a, or else K."""
    a, b = map(shape_of, schema.restore_scaled(factors, *rest[: len(schema.SCALED)])[:2])
    results = prod(matrix_shape(a, b, None if offsets is None else 1)[1])
    flops: int = 2 * results * a[-1] * len(factors[1:])
    return flops


def _moe(*arguments: Any, **_: Any) -> int:
    """Every choice is taken to name an expert."""
    return sum(_moe_products(dict(zip(forward.names, arguments, strict=True))))


def _moe_backward(*arguments: Any, **_: Any) -> int:
    named = dict(zip(backward.names, arguments, strict=True))
    (by_in, by_out), wrt = _moe_products(named), set(named["wrt"].split(","))
    return by_in * len(wrt & {"x", "w_in"}) + by_out * ((wrt != {"out_bias"}) + ("w_out" in wrt))


def _moe_products(named: dict[str, Any]) -> tuple[int, int]:
    sizes, is_paired = sizes_of(named)
    flops = 2 * sizes.rows * sizes.hidden * sizes.intermediate
    return flops * (1 + is_paired), flops


def _attention(*arguments: Any, **_: Any) -> int:
    scores, head_dim, head_dim_v = _scores(arguments)
    return 2 * scores * (head_dim + head_dim_v)


def _attention_backward(*arguments: Any, **_: Any) -> int:
    """S, dQ and dK are as deep as q, and dP and dV as v."""
    scores, head_dim, head_dim_v = _scores(arguments)
    return 2 * scores * (3 * head_dim + 2 * head_dim_v)


def _scores(arguments: tuple[Any, ...]) -> tuple[int, int, int]:
    """Their number, and the two head sizes."""
    named = dict(zip(attention_operators.forward.names, arguments, strict=False))
    (q, k, v), table, offsets = named["operands"], named["page_table"], named["offsets_q"]
    if table is not None or offsets is None:
        keys = k.shape[2] * (1 if table is None else table.shape[1])
        return prod(q.shape[:-1]) * keys, q.shape[-1], v.shape[-1]
    of_keys = offsets if named["offsets_kv"] is None else named["offsets_kv"]
    return q.shape[1] * _pairs(offsets, of_keys, len(q) * len(k)), q.shape[-1], v.shape[-1]


def _pairs(offsets_q: Tensor, offsets_kv: Tensor, of_all_tokens: int) -> int:
    """With no values to read, the sequences are taken to be equally long."""
    if offsets_q.is_meta or is_fake(offsets_q):
        return of_all_tokens // max(len(offsets_q) - 1, 1)
    return int((offsets_q.diff().long() * offsets_kv.diff()).sum())


def register() -> None:
    register_flop_formula(_OPERATORS.linear)(_linear)
    register_flop_formula(narrow_linear.operator.overloadpacket)(_narrow_linear)
    register_flop_formula(_OPERATORS.gemm, get_raw=True)(_gemm)
    register_flop_formula(_OPERATORS.moe, get_raw=True)(_moe)
    register_flop_formula(_OPERATORS.moe_backward, get_raw=True)(_moe_backward)
    register_flop_formula(_OPERATORS.attention, get_raw=True)(_attention)
    register_flop_formula(_OPERATORS.attention_backward, get_raw=True)(_attention_backward)
