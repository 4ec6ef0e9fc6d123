"""Runs a Transformers experts module on `moe`, with its weights as it stores them."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from nvrtc_kernels.interop.torch.moe_operator import moe
from nvrtc_kernels.interop.transformers.gates import BIASES, Gate, trace_gate
from nvrtc_kernels.ops.moe.options import CONCATENATED


def is_experts(module: Any) -> bool:
    """Whether it asks Transformers' ExpertsInterface how to run."""
    return hasattr(module, "is_concatenated") and hasattr(module, "_apply_gate")


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    gate: Gate | None = getattr(module, "_nvrtc_kernels_gate", None)
    if gate is None or not gate.holds_for(module):
        gate = _keep_gate(module)
    name = "gate_up_proj" if module.has_gate else "up_proj"
    w_in, w_out = getattr(module, name), module.down_proj
    if not module.is_transposed:
        w_in, w_out = w_in.mT, w_out.mT
    biases, out_bias = [], None
    if module.has_bias:
        biases, out_bias = (
            halves(getattr(module, f"{name}_bias"), gate.fused),
            module.down_proj_bias,
        )
    options = options_of(gate, biases, out_bias)
    y = moe(hidden_states, top_k_index, top_k_weights, w_in, w_out, fused=gate.fused, **options)
    return y.to(hidden_states.dtype)


def options_of(gate: Gate, biases: Sequence[Tensor], out_bias: Tensor | None) -> dict[str, Any]:
    return {
        "epilogue": gate.with_biases if biases else gate.epilogue,
        "inputs": dict(zip(BIASES, biases, strict=False)),
        "out_bias": out_bias,
    }


def halves(stack: Tensor, fused: str | None) -> list[Tensor]:
    """Of each expert's rows."""
    if fused is None:
        return [stack]
    return list(stack.chunk(2, 1)) if fused == CONCATENATED else [stack[:, ::2], stack[:, 1::2]]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _keep_gate(module: Any) -> Gate:
    module._nvrtc_kernels_gate = gate = trace_gate(module)
    return gate


def trace_gates_on_loading(implementation: str) -> None:
    """So a model is refused as it loads, and torch.compile meets no tracing of ours.

    Transformers has no hook for that, but ends with one of these methods whenever it is chosen.
    """

    def tracing_after(method: Any) -> Any:
        @wraps(method)
        def traced(model: Any, *arguments: Any, **keywords: Any) -> None:
            method(model, *arguments, **keywords)
            for each in filter(is_experts, model.modules()):
                if each.config._experts_implementation == implementation:
                    _keep_gate(each)

        return traced

    for name in ("post_init", "set_experts_implementation"):
        setattr(PreTrainedModel, name, tracing_after(getattr(PreTrainedModel, name)))
