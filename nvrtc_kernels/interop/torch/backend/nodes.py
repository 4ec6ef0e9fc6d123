"""What can be known of a graph's node from its fake value. Sizes may be symbolic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import Error
from nvrtc_kernels.interop.torch import schema


class Left(Exception):
    """Something stays with Inductor. The message says why."""


@contextmanager
def leaving_on_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Left(str(error).split(". ")[0]) from error


def name_of(node: Node) -> str:
    """Of an ATen or prims operator, without its overload. Other nodes have none."""
    is_known = getattr(node.target, "namespace", None) in ("aten", "prims")
    return str(node.target.overloadpacket.__name__) if is_known else ""


def may_mutate(node: Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "mutation" in node.target.name()
    return bool(isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable)


def tensor_of(node: Any) -> Tensor:
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, Tensor):
        raise Left("a value is not a tensor")
    return value


def example_of(node: Node) -> Any:
    """In a graph that Dynamo has traced."""
    if "example_value" not in node.meta:
        raise Left("its shapes are not known")
    return node.meta["example_value"]


def dtype_of(tensor: Tensor) -> DType:
    try:
        return schema.our_dtype(tensor.dtype)
    except Error:
        raise Left(f"a tensor is {tensor.dtype}") from None


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether sizes are equal whatever their symbols' values. Asking adds no guard."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(x == y) for x, y in pairs)


def is_one(size: Any) -> bool:
    return bool(statically_known_true(size == 1))


def is_dense(tensor: Tensor) -> bool:
    """Whether it is surely contiguous."""
    axes = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
    return all(is_one(n) or same([step], [prod(tensor.shape[i + 1 :])]) for i, (n, step) in axes)


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Their values in the call that is being compiled."""
    found = [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]
    if None in found:
        raise Left("a size depends on the data")
    return tuple(map(int, found))
