"""Translates PyTorch's pointwise operators into the expression language, one at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.tree import (
    DTYPE_KINDS,
    Constant,
    Conversion,
    Expression,
    Kind,
    apply,
    bounds_of,
    constant,
    convert,
)
from nvrtc_kernels.interop.torch.backend.nodes import Left, dtype_of, name_of, tensor_of

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
CASTS = ("convert_element_type", "_to_copy")

# Each of these gives its first argument's values, or a constant.
_COPIES = (*CASTS, "clone", "alias", "detach", "expand")
_FILLS = {"full": 1, "scalar_tensor": 0}  # which argument holds it
_LARGE_FACTOR = 2**16
_PRECISE = torch.float16, torch.bfloat16, torch.float32, torch.bool, torch.int32, torch.int64


def _is(node: Expression, value: float) -> bool:
    source = node.operand if isinstance(node, Conversion) else node
    return isinstance(source, Constant) and source.value == value


def _add(x: Expression, y: Expression, alpha: float = 1, operation: str = "+") -> Expression:
    if _is(y, 0) and x.kind >= y.kind:
        return x
    return apply(operation, x, y if alpha == 1 else apply("*", y, alpha))


def _multiply(x: Expression, y: Expression) -> Expression:
    is_whole = Kind.FLOAT not in (x.kind, y.kind)
    if is_whole and any(isinstance(z, Constant) and abs(z.value) >= _LARGE_FACTOR for z in (x, y)):
        raise Left("an integer may be meant to wrap, as in a hash")
    return apply("*", x, y)


def _divide(x: Expression, y: Expression, rounding_mode: str | None = None) -> Expression:
    if rounding_mode == "trunc" and not all(_is_natural(each) for each in (x, y)):
        raise Left("a division rounds towards zero")
    return apply("//" if rounding_mode else "/", x, y)


def _is_natural(x: Expression) -> bool:
    return x.kind is not Kind.FLOAT and bounds_of(x)[0] >= 0


def _compare(operation: str, x: Expression, y: Expression) -> Expression:
    """Transformers makes a mask that hides nothing by comparing positions with 0."""
    if operation == ">=" and _is_natural(x) and _is(y, 0):
        return constant(True)
    return apply(operation, x, y)


def _logical(operation: str, *operands: Expression) -> Expression:
    return _bitwise(operation, *(convert(each, Kind.BOOL) for each in operands))


def _bitwise(operation: str, *operands: Expression) -> Expression:
    if operation != "~" and all(each.kind is Kind.BOOL for each in operands):
        for own, other in (operands, operands[::-1]):
            if _is(other, operation == "&"):
                return own
    return apply(operation, *operands)


def _clamp(x: Expression, min: Any = None, max: Any = None) -> Expression:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


def _gelu(x: Expression, approximate: str = "none") -> Expression:
    return apply("gelu" if approximate == "none" else "gelu_tanh", x)


_SAME_NAMES = (
    *("abs", "exp", "log", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "silu", "relu"),
    *("sin", "cos", "exp2", "floor", "where", "fma"),
)
_OTHER_NAMES = {"neg": "negate", "pow": "**", "minimum": "min", "maximum": "max", "remainder": "%"}
_OTHER_NAMES |= {"clamp_min": "max", "clamp_max": "min", "floor_divide": "//"}
_OTHER_NAMES |= {"bitwise_right_shift": ">>", "__rshift__": ">>"}
_BITS = {"and": "&", "or": "|", "xor": "^", "not": "~"}

_RULES: dict[str, Callable[..., Expression]] = {
    **{name: partial(apply, name) for name in _SAME_NAMES},
    **{name: partial(apply, ours) for name, ours in _OTHER_NAMES.items()},
    **{name: partial(_compare, ours) for name, ours in COMPARISONS.items()},
    **{f"bitwise_{name}": partial(_bitwise, ours) for name, ours in _BITS.items()},
    **{f"logical_{name}": partial(_logical, ours) for name, ours in _BITS.items()},
    "add": _add,
    "sub": partial(_add, operation="-"),
    "rsub": lambda x, y, alpha=1: _add(y, x, alpha, "-"),
    "mul": _multiply,
    "div": _divide,
    "reciprocal": lambda x: apply("/", 1.0, x),
    "clamp": _clamp,
    "masked_fill": lambda x, mask, value: apply("where", mask, value, x),
    "gelu": _gelu,
}


def is_pointwise(node: Node) -> bool:
    return name_of(node) in (*_RULES, *_COPIES, *_FILLS)


def translate(node: Node, operand: Callable[[Node], Expression]) -> Expression:
    """`operand` gives each of its arguments at the same element. As in Inductor's own kernels,
    floats are not rounded between operations."""
    name, result = name_of(node), tensor_of(node)
    if not is_pointwise(node) or result.dtype not in _PRECISE:
        raise Left(f"{name or node.target} in {result.dtype} is not in the expression language")

    def argument(value: Any) -> Any:
        if isinstance(value, Node):
            return operand(value)
        if name in COMPARISONS and type(value) is float:  # PyTorch compares in the tensor's dtype
            return constant(_rounded(value, tensor_of(node.args[0]).dtype))
        return constant(value) if isinstance(value, int | float) else value

    try:
        if name in _FILLS and not isinstance(fill := node.args[_FILLS[name]], Node):
            tree: Expression = constant(_rounded(fill, result.dtype))
        elif name in _FILLS or name in _COPIES:
            tree = argument(node.args[_FILLS.get(name, 0)])
        else:
            keywords = {key: x if key == "alpha" else argument(x) for key, x in node.kwargs.items()}
            if isinstance(keywords.get("alpha"), Node):
                raise Left("alpha is symbolic")
            tree = _RULES[name](*map(argument, node.args), **keywords)
    except (SpecError, TypeError) as error:  # an overload with other arguments
        raise Left(f"{node.target} is not in the expression language") from error
    return _as_kind(tree, DTYPE_KINDS[dtype_of(result)])


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    if dtype.is_floating_point:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
    return value


def _as_kind(tree: Expression, kind: Kind) -> Expression:
    """An integer is as wide as it needs to be, whatever its dtype."""
    if kind in (Kind.BOOL, Kind.FLOAT):
        return convert(tree, kind)
    if tree.kind is Kind.FLOAT:
        raise Left("a float becomes an integer")
    return convert(tree, max(tree.kind, Kind.INT))
