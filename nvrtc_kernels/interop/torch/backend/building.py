"""Lowers a graph's calls on their fake values, to find faults early and to build their kernels."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor as TorchTensor
from torch.fx import Graph, Node, map_arg

from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.interop.torch import attention_operators as attention
from nvrtc_kernels.interop.torch.autograd import Differentiable
from nvrtc_kernels.interop.torch.backend import suitability
from nvrtc_kernels.interop.torch.backend.nodes import Left, dtype_of, hints, leaving_on_errors
from nvrtc_kernels.interop.torch.gemm_operator import gemm_operator, gemm_operator_call
from nvrtc_kernels.jit.batch import get_kernels
from nvrtc_kernels.jit.render import Unit, render
from nvrtc_kernels.ops.attention import api as attention_api
from nvrtc_kernels.ops.attention.backward import api as backward_api
from nvrtc_kernels.ops.attention.backward.spec import AttentionBackwardSpec
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.gemm import api as gemm_api
from nvrtc_kernels.ops.gemm.spec import GemmSpec, GroupedGemmSpec
from nvrtc_kernels.plans.dispatch import Dispatcher
from nvrtc_kernels.plans.validation import checked_results


class Calls(NamedTuple):
    """Those that an operator makes."""

    spec_type: type[Spec]
    dispatcher: Dispatcher
    call_of: Callable[..., Call]  # from its results, if they exist, and its arguments by name


CALLS: dict[Differentiable, Calls] = {
    gemm_operator: Calls(GemmSpec, gemm_api.dispatcher, gemm_operator_call),
    attention.forward: Calls(AttentionSpec, attention_api.dispatcher, attention.forward_call),
    attention.backward: Calls(
        AttentionBackwardSpec, backward_api.dispatcher, attention.backward_call
    ),
}


def lower(spec_type: type[Spec], call: Call) -> list[Unit]:
    """The call's kernels. Raises `Left` if it would be refused."""
    tensors = tuple(_describe(name, x) for name, x in call.arrays.items())
    target = suitability.target_of(next(iter(call.arrays.values())).device)
    with leaving_on_errors():
        return _units(spec_type, tensors, call.options, target)


@lru_cache(maxsize=256)  # since a model's layers are alike
def _units(
    spec_type: type[Spec], operands: tuple[Tensor, ...], options: Options, target: Target
) -> list[Unit]:
    tensors = {each.buffer: each for each in operands}
    spec = next(spec_type._implied(tensors, options))
    results = {each.buffer: each for each in checked_results(spec, tensors, options)}
    program = spec._lower(tensors | results, options, target, None)
    return [render(each, target.architecture, spec._summary()) for each in program.variants]


def rehearse(function: Differentiable, node: Node) -> list[Unit]:
    """The same, for a node that calls one of our operators."""
    values = map_arg(node.args, lambda each: as_hinted(each.meta["val"]))
    with leaving_on_errors():
        call = CALLS[function].call_of(None, **dict(zip(function.names, values, strict=True)))
    return lower(GroupedGemmSpec if "offsets" in call.arrays else CALLS[function].spec_type, call)


def as_hinted(value: Any) -> Any:
    """A symbolic number, as it is in the call that is being compiled."""
    if isinstance(value, torch.SymInt):
        return hints([value])[0]
    return value.node.hint if isinstance(value, torch.SymFloat | torch.SymBool) else value


def build_kernels(graph: Graph) -> None:
    """Side by side, into the cache. One that fails is built again by its call, which reports it."""
    units: dict[str, Unit] = {}
    for function in CALLS:
        for node in graph.find_nodes(op="call_function", target=function.operator):
            with suppress(Left):
                units |= {unit.id: unit for unit in rehearse(function, node)}
    for _ in get_kernels(list(units.values())):
        pass


def _describe(name: str, x: TorchTensor) -> Tensor:
    (offset,), dtype = hints([x.storage_offset()]), dtype_of(x)
    return Tensor(
        name, dtype, hints(x.shape), hints(x.stride()), offset * dtype.size % ALIGNMENT == 0
    )
