"""Attention's masks and score changes, as expressions."""

from dataclasses import dataclass

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.expressions.tree import Element, Expression, Kind, Variable, apply

_B, _H, _DELTA, _LEN_KV, _START_KV = (
    Variable(f"at.{name}", Kind.INT) for name in ("b", "h", "delta", "len_kv", "start_kv")
)
_I, _J, _LEFT, _RIGHT = (Variable(name, Kind.INT) for name in ("i", "j", "p.left", "p.right"))
_SCORE, _STAGED = (Variable(name, Kind.FLOAT) for name in ("s", "staged"))


@dataclass(frozen=True)
class Functors:
    first_key: Expression  # that query i sees
    end_key: Expression
    mask: Expression
    score: Expression | None


def functors(causal: bool, window: bool, bias: DType | None, bias_is_staged: bool) -> Functors:
    diagonal = apply("+", _I, _DELTA)
    first: Expression = _START_KV
    end: Expression = _LEN_KV
    if window:
        first = apply("max", first, apply("-", diagonal, _LEFT))
    if window or causal:
        last = diagonal if causal else apply("+", diagonal, _RIGHT)
        end = apply("min", end, apply("+", last, 1))
    mask = apply("&", apply("<=", first, _J), apply("<", _J, end))
    if bias is None:
        return Functors(first, end, mask, None)
    term = _STAGED if bias_is_staged else Element("bias", bias, (_B, _H, _I, _J))
    return Functors(first, end, mask, apply("+", _SCORE, term))
