"""The one JAX primitive behind all the functions. Its parameter says which call it makes."""

from functools import lru_cache, partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters.xla import apply_primitive
from jax.sharding import PartitionSpec

from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.interop.jax.request import Arguments, Request
from nvrtc_kernels.runtime.arrays.jax import require_kept_dtype

primitive = Primitive("nvrtc_kernels")
primitive.multiple_results = True
primitive.def_impl(partial(apply_primitive, primitive))


def apply(operator: str, arguments: Arguments, heads_last: bool = False) -> list[jax.Array]:
    request, operands = Request.of(operator, arguments, heads_last)
    # Under vmap, the primitive would check only the call that holds the whole batch.
    result_types(request, *map(jax.typeof, operands))
    # Under shard_map, results vary along every axis that an operand does.
    varying = frozenset().union(*(jax.typeof(x).mat.varying for x in operands))
    operands = [_varying_along(_gathered(x), varying) for x in operands]
    return list(primitive.bind(*operands, request=request))


def _gathered(x: jax.Array) -> jax.Array:
    """XLA would gather it anyway. If its type names its sharding, so must its gradient's."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


def _varying_along(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    missing = tuple(sorted(axes - jax.typeof(x).mat.varying, key=str))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def result_types(request: Request, *operands: Any) -> list[Any]:
    results = _results(request, operands)
    for x in results:
        require_kept_dtype(x)
    like = operands[0]
    whole = like.sharding.update(spec=PartitionSpec())
    return [like.update(x.shape, x.dtype.numpy, False, sharding=whole) for x in results]


@lru_cache(maxsize=1024)  # since a model's layers are alike
def _results(request: Request, operands: tuple[Any, ...]) -> list[Tensor]:
    return request.results(request.describe(operands))


primitive.def_abstract_eval(lambda *operands, request: result_types(request, *operands))
