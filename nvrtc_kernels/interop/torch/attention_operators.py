"""`torch.ops.nvrtc_kernels.attention` and `attention_backward`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.options import Call
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.autograd import Differentiable, Named, Place, Tensors
from nvrtc_kernels.interop.torch.batching import register_vmap
from nvrtc_kernels.interop.torch.options import OptionSchema
from nvrtc_kernels.ops.attention import api
from nvrtc_kernels.ops.attention.backward import api as backward_api
from nvrtc_kernels.ops.attention.backward import options as backward_options
from nvrtc_kernels.ops.attention.options import VARLEN, attention_call, varlen_call
from nvrtc_kernels.ops.attention.problem import result_dtype, result_shapes

OPTIONS = OptionSchema("attention", VARLEN, without=["return_amax"])

_OPERANDS = {"operands": "Tensor[]", "offsets_q": "Tensor?", "offsets_kv": "Tensor?"}
_PARAMETERS = _OPERANDS | schema.SCALED | OPTIONS.parameters
# The backward operator returns dq, dk, dv and at most one more gradient. The rest are empty.
_OF_BACKWARD = {
    "d_o": "Tensor",
    "d_stats": "Tensor?",
    "o": "Tensor",
    "stats": "Tensor",
    "wrt": "str",
}


def differentiable_tensors(named: Named) -> dict[str, tuple[Place, Tensor]]:
    """By their names in `wrt`."""
    inputs = zip(named["inputs_names"].split(), named["inputs_tensors"], strict=False)
    found: dict[str, tuple[Place, Tensor]] = {}
    found |= {"qkv"[i]: (("operands", i), x) for i, x in enumerate(named["operands"])}
    found |= {
        x: ((x, None), named[x]) for x in ("bias", "sinks", "alibi_slopes") if named[x] is not None
    }
    return found | {
        argument_name(name): (("inputs_tensors", i), x) for i, (name, x) in enumerate(inputs)
    }


def result_names(wrt: str) -> list[str | None]:
    """Of the backward operator's results."""
    names = wrt.split(",")
    return [*(x if x in names else None for x in "qkv"), None if names[-1] in "qkv" else names[-1]]


def _allocate(operands: list[Tensor], **flat: Any) -> tuple[Tensor, Tensor]:
    q, _, v = operands
    dtype = flat["out_dtype"] or schema.torch_dtype(result_dtype(schema.our_dtype(q.dtype)))
    shape, rows = result_shapes(q.shape, v.shape, is_varlen=flat["offsets_q"] is not None)
    order = (0, 2, 1, 3) if q.dim() == 4 and q.stride(1) < q.stride(2) else range(len(shape))
    o = torch.empty_permuted(shape, tuple(order), dtype=dtype, device=q.device)
    return o, q.new_empty(rows, dtype=torch.float32)


def _restore(flat: Named) -> tuple[list[Any], list[Any], dict[str, Any]]:
    """The operands, any offsets, and the options."""
    operands = schema.restore_scaled(flat["operands"], *map(flat.__getitem__, schema.SCALED))
    offsets = [] if flat["offsets_q"] is None else [flat["offsets_q"], flat["offsets_kv"]]
    return operands, offsets, OPTIONS.restore(flat) | {"return_stats": True}


def _run(out: tuple[Tensor, Tensor], **flat: Any) -> None:
    operands, offsets, options = _restore(flat)
    function: Any = api.attention_varlen if offsets else api.attention
    with torch.no_grad():  # `gradient_rule` answers for the gradients
        function(*operands, *offsets, out=out, **options)


def _allocate_gradients(**flat: Any) -> tuple[Tensor, ...]:
    tensors, names = differentiable_tensors(flat), result_names(flat["wrt"])
    return tuple(torch.empty_like(tensors[x][1]) if x else flat["o"].new_empty(0) for x in names)


def _run_backward(out: Tensors, **flat: Any) -> None:
    operands, offsets, options = _restore(flat)
    options |= {"wrt": flat["wrt"], "out": _wanted(out, flat["wrt"]), "dstats": flat["d_stats"]}
    function: Any = (
        backward_api.attention_varlen_backward if offsets else backward_api.attention_backward
    )
    with torch.no_grad():
        function(flat["d_o"], *operands, flat["o"], flat["stats"], *offsets, **options)


def forward_call(out: Tensors | None, **flat: Any) -> Call:
    (q, k, v), offsets, options = _restore(flat)
    if offsets:
        return varlen_call((q, k, v, *offsets), out, options)
    return attention_call(q, k, v, out, options)


def backward_call(out: Tensors | None, **flat: Any) -> Call:
    operands, offsets, options = _restore(flat)
    options |= {"wrt": flat["wrt"], "dstats": flat["d_stats"]}
    tensors, both = (flat["d_o"], *operands, flat["o"], flat["stats"]), tuple(offsets) or None
    return backward_options.backward_call(tensors, both, out and _wanted(out, flat["wrt"]), options)


def _wanted(results: Tensors, wrt: str) -> list[Tensor]:
    return [x for name, x in zip(result_names(wrt), results, strict=True) if name]


def gradient_rule(
    named: Named, results: Tensors, gradients: Tensors, wanted: list[Place]
) -> Mapping[Place, Tensor]:
    (o, stats), (d_o, d_stats) = results, gradients
    d_o = o.new_zeros(()).expand_as(o) if d_o is None else d_o
    places = {
        name: place for name, (place, _) in differentiable_tensors(named).items() if place in wanted
    }
    operands, others = ([x for x in places if (x in "qkv") is kind] for kind in (True, False))
    found: dict[Place, Tensor] = {}
    for names in [operands + others[:1], *([each] for each in others[1:])]:
        given = backward(*named.values(), d_o, d_stats, o, stats, wrt := ",".join(names))
        found |= {places[name]: x for name, x in zip(result_names(wrt), given, strict=True) if name}
    return found


def _can_fold(named: Named) -> bool:
    """Only in a dense call that reads no other tensor, and nothing that depends on b."""
    others = [x for name, x in named.items() if name not in _OF_BACKWARD and isinstance(x, Tensor)]
    extras = (named[name] for name in ("scales", "score", "mask_text", "dropout"))
    return not others and not any(extras) and named["operands"][0].dim() == 4


forward = Differentiable(
    "attention", _PARAMETERS, "(Tensor, Tensor)", _run, _allocate, gradient_rule
)
backward = Differentiable(
    "attention_backward",
    _PARAMETERS | _OF_BACKWARD,
    "(Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _allocate_gradients,
)
register_vmap(forward, _can_fold)
register_vmap(backward, _can_fold)
