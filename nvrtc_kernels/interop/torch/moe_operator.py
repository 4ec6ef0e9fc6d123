"""`moe`, which autograd and torch.compile can follow."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.interop.operands import data_of, one_or_pair, shape_of
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.autograd import Differentiable, Named, Place, Tensors
from nvrtc_kernels.interop.torch.batching import register_vmap
from nvrtc_kernels.interop.torch.eager import autocast, is_plain_eager
from nvrtc_kernels.interop.torch.options import OptionSchema
from nvrtc_kernels.ops.moe import api
from nvrtc_kernels.ops.moe.options import LAYER, LayerOptions, each_of
from nvrtc_kernels.ops.moe.problem import Sizes, read_sizes

_OPTIONS = OptionSchema("moe", LAYER)
_SIDES = "w_in", "w_out"


def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    w_in: Any,
    w_out: Any,
    **options: Unpack[LayerOptions],
) -> Any:
    """`nk.moe` as an operator, with gradients. It has no `out` or `config`."""
    x, of_in, w_out = autocast(x), [_autocast(each) for each in each_of(w_in)], _autocast(w_out)
    matrices = [data_of(each) for each in (*of_in, w_out)]
    scales = [each.scale for each in (*of_in, w_out) if isinstance(each, Scaled)]
    if not is_dynamo_compiling():
        values = [x, experts, weights, *matrices, *scales, *_OPTIONS.values(options)]
        if is_plain_eager(*values) and not schema.needs_gradient(values):
            return api.moe(x, experts, weights, one_or_pair(of_in), w_out, **options)

    arguments: list[Any] = [x, experts, weights]
    for side in (of_in, [w_out]):
        data, scaled = schema.flatten_scaled(side)
        arguments += [data, *scaled]
    arguments += _OPTIONS.flatten(options)
    tensors = schema.tensors_in(arguments)
    schema.refuse_unfit("moe", tensors, takes_dtensors=False)
    if schema.needs_gradient([*scales, *[each for each in matrices if each.dtype.itemsize == 1]]):
        raise UnsupportedError(
            "FP8 weights of moe, or their scales, require a gradient, which only wider weights "
            "have. Detach them."
        )
    return forward(*arguments, schema.needs_gradient(tensors))[0]


def _autocast(weights: Any) -> Any:
    return (
        autocast(weights) if isinstance(weights, Tensor) and weights.dtype.itemsize > 1 else weights
    )


def _weights(flat: Named, side: str) -> list[Any]:
    return schema.restore_scaled(flat[side], *(flat[f"{side}_{name}"] for name in schema.SCALED))


def _operands(flat: Named) -> list[Any]:
    w_in, w_out = (one_or_pair(_weights(flat, side)) for side in _SIDES)
    return [flat["x"], flat["experts"], flat["weights"], w_in, w_out]


def sizes_of(flat: Named) -> tuple[Sizes, bool]:
    """With whether the first GEMM has a pair of weights."""
    operands = [flat["x"], flat["experts"], flat["weights"]]
    operands += [each for side in _SIDES for each in _weights(flat, side)]
    bias = None if flat["out_bias"] is None else tuple(flat["out_bias"].shape)
    sizes = read_sizes(*map(shape_of, operands), fused=flat["fused"], out_bias=bias)
    return sizes, bool(flat["fused"] or flat["w_in"][1:])


def _allocate(saves: bool, **flat: Any) -> list[Tensor]:
    x, (sizes, is_paired) = flat["x"], sizes_of(flat)
    return [x.new_empty(shape) for shape in [x.shape, *[sizes.saved_shape(is_paired)] * saves]]


def _run(out: list[Tensor], saves: bool, **flat: Any) -> None:
    with torch.no_grad():  # `_rule` answers for the gradients
        api.moe(*_operands(flat), **_OPTIONS.restore(flat), return_preactivations=saves, out=out)


def _differentiated(flat: Named, wrt: str) -> list[tuple[Place, Tensor]]:
    """The tensors that `wrt` names, in the order of their gradients."""
    places: dict[str, list[Place]] = {name: [(name, None)] for name in ("x", "weights", "out_bias")}
    places |= {side: [(side, i) for i in range(len(flat[side]))] for side in _SIDES}
    for i, name in enumerate(flat["inputs_names"].split()):
        places[argument_name(name)] = [("inputs_tensors", i)]
    named = (place for name in wrt.split(",") for place in places[name])
    return [((name, i), flat[name] if i is None else flat[name][i]) for name, i in named]


def _rule(
    named: Named, results: Tensors, gradients: Tensors, wanted: list[Place]
) -> Mapping[Place, Tensor]:
    flat = {name: named[name] for name in _PARAMETERS}
    # Under a transform of torch.func, the call may not have known that a gradient would be asked.
    saved = results[1] if results[1:] else forward(*flat.values(), True)[1]
    inputs = flat["inputs_names"].split()
    names = (
        argument_name(inputs[i]) if name == "inputs_tensors" and i is not None else name
        for name, i in wanted
    )
    wrt = ",".join(dict.fromkeys(names))
    found = backward(*flat.values(), gradients[0], saved, wrt)
    return {
        place: x
        for (place, _), x in zip(_differentiated(flat, wrt), found, strict=True)
        if place in wanted
    }


def _allocate_gradients(wrt: str, **flat: Any) -> list[Tensor]:
    return [torch.empty_like(each) for _, each in _differentiated(flat, wrt)]


def _run_backward(out: list[Tensor], dy: Tensor, saved: Tensor, wrt: str, **flat: Any) -> None:
    (x, experts, weights, w_in, w_out), options = _operands(flat), _OPTIONS.restore(flat)
    with torch.no_grad():
        api.moe_backward(dy, x, experts, weights, w_in, w_out, saved, wrt=wrt, out=out, **options)


_PARAMETERS = dict.fromkeys(("x", "experts", "weights"), "Tensor")
for _side in _SIDES:
    _PARAMETERS |= {_side: "Tensor[]"} | {f"{_side}_{x}": y for x, y in schema.SCALED.items()}
_PARAMETERS |= _OPTIONS.parameters

forward = Differentiable(
    "moe", _PARAMETERS | {"saves": "bool"}, "Tensor[]", _run, _allocate, _rule, unsaved_results=1
)
backward = Differentiable(
    "moe_backward",
    _PARAMETERS | {"dy": "Tensor", "saved": "Tensor", "wrt": "str"},
    "Tensor[]",
    _run_backward,
    _allocate_gradients,
)
for _function in (forward, backward):
    register_vmap(_function, can_fold=lambda named: False)
