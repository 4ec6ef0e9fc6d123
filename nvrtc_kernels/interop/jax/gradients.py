"""The primitive's derivative: what each operator's forward call saves, and its backward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import Zero

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.scaled import scale_name
from nvrtc_kernels.interop.gemm_gradients.backward import FACTORS, Backward
from nvrtc_kernels.interop.gemm_gradients.saving import describe_inputs, saving
from nvrtc_kernels.interop.jax.gemm_framework import JAX
from nvrtc_kernels.interop.jax.primitive import apply, primitive, result_types
from nvrtc_kernels.interop.jax.request import Arguments, Request
from nvrtc_kernels.interop.operands import data_of
from nvrtc_kernels.ops.moe.backward.options import arrays_named
from nvrtc_kernels.ops.moe.options import W_IN, each_of

Arrays = Sequence[Any]
Gradients = Mapping[str, jax.Array]  # by their names among a call's arrays


class Pass(NamedTuple):
    """A forward call, and the names of the arrays that need a gradient."""

    request: Request
    arguments: Arguments
    wanted: list[str]


class Rule(NamedTuple):
    forward: Callable[[Pass], list[jax.Array]]  # the results, and then what else it saves
    backward: Callable[[Pass, Arrays, Arrays], Gradients]  # from those, and their gradients or None


def differentiate(primals: Arrays, tangents: Arrays, *, request: Request) -> tuple[Any, Any]:
    """As the primitive's rule, and not a wrapper round it, this comes after any vmap inside grad.

    The gradient of weights that a batch shares is then one GEMM, and not one for each entry.
    """
    if not (rule := _RULES.get(request.operator)):
        name = request.operator.removesuffix("_backward")
        raise UnsupportedError(f"{name} has no second derivative.")
    places = request.places(len(primals))
    wanted = [name for name, i in places.items() if type(tangents[i]) is not Zero]
    for name in wanted:
        if primals[places[name]].dtype.itemsize == 1 or name.endswith(scale_name("")):
            raise UnsupportedError(
                f"{name} is FP8 or its scale, and has no gradient. Use jax.lax.stop_gradient."
            )
    count = len(result_types(request, *map(jax.typeof, primals)))

    def forward(*given: Any) -> tuple[Any, Any]:
        operands = [each.value for each in given]
        results = rule.forward(Pass(request, request.restore(operands), wanted))
        return results[:count], (operands, results)

    def backward(saved: Any, upstream: Arrays) -> tuple[Any, ...]:
        operands, results = saved
        upstream = [None if type(x) is SymbolicZero else x for x in upstream]
        found = rule.backward(Pass(request, request.restore(operands), wanted), results, upstream)
        by_place = {places[name]: x for name, x in found.items()}
        return tuple(map(by_place.get, range(len(operands))))

    call = jax.custom_vjp(lambda *operands: list(primitive.bind(*operands, request=request)))
    call.defvjp(forward, backward, symbolic_zeros=True)
    varied = [places[name] for name in wanted]

    def of_wanted(*values: Any) -> Any:
        return call(*(dict(enumerate(primals)) | dict(zip(varied, values, strict=True))).values())

    both: tuple[Any, Any] = jax.jvp(
        of_wanted, *([x[i] for i in varied] for x in (primals, tangents))
    )
    return both


def _gemm(call: Pass) -> list[jax.Array]:
    given = call.arguments
    inputs = describe_inputs(JAX, given.get("inputs") or {}, call.wanted)
    of_product = any(name in call.wanted for name in (*FACTORS, "c"))
    dtype = JAX.dtype_of(data_of(given["a"]))
    epilogue, dtypes = saving(
        given.get("epilogue"), given.get("out_dtype"), dtype, inputs, of_product
    )
    return apply(call.request.operator, given | {"epilogue": epilogue, "out_dtype": dtypes})


def _gemm_backward(call: Pass, results: Arrays, upstream: Arrays) -> Gradients:
    options = dict(call.arguments)
    a, b, c, offsets = (options.pop(name, None) for name in ("a", "b", "c", "offsets"))
    return Backward(JAX, a, each_of(b), c, offsets, options).gradients(
        results, upstream, call.wanted
    )


def _attention(call: Pass) -> list[jax.Array]:
    arguments = call.arguments | {"return_stats": True}
    o, stats, *amax = apply("attention", arguments, call.request.heads_last)
    return [o, stats, *amax] if call.arguments.get("return_stats") else [o, *amax, stats]


def _attention_backward(call: Pass, results: Arrays, upstream: Arrays) -> Gradients:
    given, o = call.arguments, results[0]
    if given.get("return_amax") and upstream[-1] is not None:
        raise UnsupportedError("amax has no gradient. Use jax.lax.stop_gradient.")
    stats, dstats = (results[1], upstream[1]) if given.get("return_stats") else (results[-1], None)
    do = jnp.zeros_like(o) if upstream[0] is None else upstream[0]
    own = {"do": do, "o": o, "stats": stats, "dstats": dstats, "wrt": call.wanted}
    found = apply("attention_backward", given | own, call.request.heads_last)
    return dict(zip(call.wanted, found, strict=True))


def _moe(call: Pass) -> list[jax.Array]:
    return apply("moe", call.arguments | {"return_preactivations": True})


def _moe_backward(call: Pass, results: Arrays, upstream: Arrays) -> Gradients:
    if any(x is not None for x in upstream[1:]):
        raise UnsupportedError("moe has no second derivative.")
    given = {name: x for name, x in call.arguments.items() if name != "return_preactivations"}
    wrt = ",".join(dict.fromkeys(W_IN[0] if name in W_IN else name for name in call.wanted))
    found = apply("moe_backward", given | {"dy": upstream[0], "saved": results[1], "wrt": wrt})
    return dict(zip(arrays_named(wrt, len(each_of(given["w_in"])) > 1), found, strict=True))


_RULES = {
    "gemm": Rule(_gemm, _gemm_backward),
    "grouped_gemm": Rule(_gemm, _gemm_backward),
    "attention": Rule(_attention, _attention_backward),
    "moe": Rule(_moe, _moe_backward),
}
