"""What the operators share: their library, and how richer arguments pass through a schema."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nvrtc_kernels.core.dtypes import DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.interop.operands import data_of
from nvrtc_kernels.ops.weights.packed import Origin, PackedWeights, Packing
from nvrtc_kernels.runtime.arrays.pytorch_refusals import require_whole_and_dense

SCALED = {"scales": "Tensor[]", "blocks": "int[]", "layouts": "str"}  # from `flatten_scaled`

Kernel = Callable[..., Any]

_library = torch.library.Library("nvrtc_kernels", "DEF")


def define(name: str, types: Mapping[str, str], results: str, run: Kernel, allocate: Kernel) -> Any:
    """`allocate` is the fake. `run` is given its results to fill, so the two cannot disagree.

    Both take the arguments by name.
    """

    def fake(*arguments: Any) -> Any:
        return allocate(**dict(zip(types, arguments, strict=True)))

    def real(*arguments: Any) -> Any:
        named = dict(zip(types, arguments, strict=True))
        run(out := allocate(**named), **named)
        return out

    return register(name, types, results, real, fake)


def register(name: str, types: Mapping[str, str], results: str, real: Kernel, fake: Kernel) -> Any:
    """Both take the arguments in order, and return the results."""
    parameters = ", ".join(f"{kind} {parameter}" for parameter, kind in types.items())
    _library.define(f"{name}({parameters}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    # For every device, so that a tensor on the host meets our own refusal.
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_library.ns}::{name}", fake, lib=_library)
    return getattr(torch.ops.nvrtc_kernels, name).default


def flatten_scaled(operands: Sequence[Any]) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The operands' data, and the arguments that `SCALED` declares. Some may be packed weights."""
    scaled = [each for each in operands if isinstance(each, Scaled)]
    blocks = [size for each in scaled for size in each.block or (0, 0)]
    layouts = ",".join([_layout_of(each, operands[-1]) for each in operands])
    return [data_of(each) for each in operands], ([x.scale for x in scaled], blocks, layouts)


def restore_scaled(
    data: Sequence[Tensor], scales: Sequence[Tensor], blocks: Sequence[int], layouts: str
) -> list[Any]:
    operands, scaled = list(data), zip(scales, blocks[::2], blocks[1::2], strict=True)
    for i, layout in enumerate(layouts.split(",")):
        if ":" in layout:
            text, turn, order = layout.split(":")
            operands[i] = PackedWeights(
                data[i], Packing.parse(text), Origin(0, (), order), bool(turn)
            )
        elif layout:
            scale, *block = next(scaled)
            operands[i] = Scaled(
                data[i], scale, (block[0], block[1]) if any(block) else None, layout
            )
    return operands


def _layout_of(operand: Any, last: Any) -> str:
    if not isinstance(operand, PackedWeights):
        return operand.layout if isinstance(operand, Scaled) else ""
    # Naming the order itself would give each layer a graph of its own.
    differs = isinstance(last, PackedWeights) and operand._origin.order != last._origin.order
    turn, order = "mT" if operand._transposed else "", "own" if differs else ""
    return f"{operand._packing.text}:{turn}:{order}"


@cache
def our_dtype(dtype: torch.dtype) -> DType:
    return parse_dtype(dtype)


@cache
def torch_dtype(dtype: DType | str) -> torch.dtype:
    return getattr(torch, parse_dtype(dtype).long_name)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def dtype_name(dtype: Any) -> str:
    return parse_dtype(dtype).name


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    listed = [x for each in arguments for x in (each if isinstance(each, list) else [each])]
    return [each for each in listed if isinstance(each, Tensor)]


def needs_gradient(values: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in values
    )


def refuse_gradients(operator: str, arguments: Iterable[Any]) -> None:
    refuse_unfit(operator, given := tensors_in(arguments), takes_dtensors=False)
    if needs_gradient(given):
        raise UnsupportedError(
            f"An argument of {operator} requires a gradient, which it does not have. "
            "Call it under torch.no_grad() or torch.inference_mode(), or detach the tensor."
        )


def refuse_unfit(
    operator: str, tensors: Iterable[Tensor | None], takes_dtensors: bool = True
) -> None:
    """The dispatcher would drop a tangent without a word, and not say why it refuses the rest."""
    for x in tensors:
        if x is None:
            continue
        require_whole_and_dense(f"An argument of {operator}", x, takes_dtensors)
        if forward_ad.unpack_dual(x).tangent is not None:
            raise UnsupportedError(f"{operator} has no forward-mode derivative. Use PyTorch's own.")


def require_broadcast(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in sizes):
        raise SpecError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {tuple(shape)}. "
            "Give each of its axes that size, or 1."
        )
