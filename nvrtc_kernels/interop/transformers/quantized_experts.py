"""A module that holds a layer's low-bit experts, and saves a checkpoint's own tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.interop.operands import one_or_pair
from nvrtc_kernels.interop.torch.checkpoints import Stored
from nvrtc_kernels.interop.torch.held_weights import HeldWeights
from nvrtc_kernels.interop.torch.moe_operator import moe
from nvrtc_kernels.interop.transformers.experts import halves, options_of
from nvrtc_kernels.interop.transformers.gates import Gate, trace_gate
from nvrtc_kernels.ops.moe.options import CONCATENATED

# For "gate", "up" and "down", tensors with an axis of experts.
Stacks = dict[str, dict[str, Tensor]]

_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_PROJECTIONS |= {"w1": "gate", "w3": "up", "w2": "down"}
_OF_ONE_EXPERT = re.compile(rf"([0-9]+)\.({'|'.join(_PROJECTIONS)})\.(\w+)")
_FUSED_NAMES = {"blocks": "weight_packed", "scales": "weight_scale", "bias": "bias"}


@dataclass(frozen=True)
class ByExpert:
    """Each expert has linear layers of its own, as in "3.up_proj.qweight"."""

    projections: tuple[str, ...]

    def stacks(self, stored: Stored) -> Stacks:
        found: Any = defaultdict(lambda: defaultdict(dict))
        for key, x in stored.items():
            if not (parts := _OF_ONE_EXPERT.fullmatch(key)):
                raise UnsupportedError(f"It has a tensor named {key!r}, whose effect is not known.")
            found[_PROJECTIONS[parts[2]]][parts[3]][int(parts[1])] = x
        count = 1 + max(max(each) for own in found.values() for each in own.values())
        for role, own in found.items():
            for name, each in own.items():
                if len(each) < count or len({(x.dtype, x.shape) for x in each.values()}) > 1:
                    raise UnsupportedError(
                        f"Its experts' {role} projections differ in their {name}, or some lack it."
                    )
        return {
            role: {name: torch.stack([each[i] for i in range(count)]) for name, each in own.items()}
            for role, own in found.items()
        }

    def stored(self, stacks: Stacks) -> dict[str, Tensor]:
        return {
            f"{i}.{projection}.{name}": x.clone()
            for projection in self.projections
            for name, stack in stacks[_PROJECTIONS[projection]].items()
            for i, x in enumerate(stack)
        }


@dataclass(frozen=True)
class Fused:
    """One tensor holds all the experts' gates and up projections, as gpt-oss's MXFP4 does."""

    fused: str | None

    def stacks(self, stored: Stored) -> Stacks:
        found: Stacks = defaultdict(dict)
        for key, x in stored.items():
            projection, _, part = key.rpartition("_")
            if part not in _FUSED_NAMES or projection not in ("gate_up_proj", "down_proj"):
                raise UnsupportedError(f"It has a tensor named {key!r}, whose effect is not known.")
            is_down = projection == "down_proj"
            parts = (
                {"down": x}
                if is_down
                else dict(zip(("gate", "up"), halves(x, self.fused), strict=False))
            )
            for role, each in parts.items():
                found[role][_FUSED_NAMES[part]] = each.contiguous()
        return found

    def stored(self, stacks: Stacks) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for part, name in _FUSED_NAMES.items():
            if name in stacks["down"]:
                pair = torch.stack(
                    [stacks[x][name] for x in ("gate", "up")],
                    1 if self.fused == CONCATENATED else 2,
                )
                found |= {
                    f"gate_up_proj_{part}": pair.flatten(1, 2),
                    f"down_proj_{part}": stacks["down"][name],
                }
        return found


Naming = ByExpert | Fused


def _naming_of(keys: Mapping[str, Any], gate: Gate) -> Naming:
    projections = {parts[2]: None for parts in map(_OF_ONE_EXPERT.fullmatch, keys) if parts}
    return ByExpert(tuple(projections)) if projections else Fused(gate.fused)


def _require_whole(stacks: Stacks, gate: Gate) -> None:
    wanted = {"gate", "up", "down"} if gate.fused else {"up", "down"}
    if stacks.keys() != wanted:
        raise SpecError(f"Its projections are {sorted(stacks)}, and not {sorted(wanted)}.")
    if len({"bias" in stacks[role] for role in wanted - {"down"}}) > 1:
        raise UnsupportedError("Only one of its gate and up projections has a bias.")


class QuantizedExperts(nn.Module):  # type: ignore[misc]
    """Frozen experts of 4 or 8 bits. Its state dict has the tensors of their checkpoint."""

    def __init__(self, gate: Gate, naming: Naming, projections: Mapping[str, HeldWeights]) -> None:
        super().__init__()
        self._gate, self._naming = gate._replace(settings=()), naming
        for role, each in projections.items():
            self.add_module(role, each)
        self._register_state_dict_hook(_save_as_stored)
        self.register_load_state_dict_pre_hook(_load_as_stacks)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        first = [self.gate, self.up] if self._gate.fused else [self.up]
        biases = [each.bias for each in first if each.bias is not None]
        y = moe(
            hidden_states,
            top_k_index,
            top_k_weights,
            one_or_pair([each.weights.mT for each in first]),
            self.down.weights.mT,
            **options_of(self._gate, biases, self.down.bias),
        )
        return y.to(hidden_states.dtype)


def maker_of_experts(
    module: Any, shapes: Stored, format_of: Callable[[Stored, tuple[int, ...]], str]
) -> Callable[[Any], QuantizedExperts]:
    """What makes `module`'s replacement from its tensors. It is refused from `shapes` alone."""
    gate = trace_gate(module)
    naming, formats = _naming_of(shapes, gate), {}
    _require_whole(stacks := naming.stacks(shapes), gate)
    if module.has_bias and not all("bias" in x for x in stacks.values()):
        raise SpecError("The checkpoint lacks its biases.")
    count, *of_down = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    for role, stored in stacks.items():
        stored.pop("bias", None)
        formats[role] = format_of(stored, (count, *of_down[:: 1 if role == "down" else -1]))

    def make(stored: dict[str, Any]) -> QuantizedExperts:
        held = {}
        for role, own in naming.stacks(stored).items():
            bias = own.pop("bias", None)
            held[role] = HeldWeights(formats[role], own, bias)
        return QuantizedExperts(gate, naming, held)

    return make


def take(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {
        key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)
    }


def _save_as_stored(module: QuantizedExperts, state: Any, prefix: str, _: Any) -> None:
    stacks = {role: take(state, f"{prefix}{role}.") for role in module._modules}
    state.update({prefix + key: x for key, x in module._naming.stored(stacks).items()})


def _load_as_stacks(module: QuantizedExperts, state: Any, prefix: str, *_: Any) -> None:
    if stored := take(state, prefix):
        for role, own in module._naming.stacks(stored).items():
            state.update({f"{prefix}{role}.{name}": x for name, x in own.items()})
