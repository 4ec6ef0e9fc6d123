"""The public functions. Each is the function of that name, without `out`, `config` or `stream`."""

from collections.abc import Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.options import Keywords, require_known_options
from nvrtc_kernels.interop.jax.primitive import apply
from nvrtc_kernels.interop.jax.request import SEED_WORDS, Arguments
from nvrtc_kernels.ops.attention.options import ATTENTION, VARLEN, AttentionOptions, VarlenOptions
from nvrtc_kernels.ops.gemm.options import GEMM, GROUPED_GEMM, GemmOptions, GroupedGemmOptions
from nvrtc_kernels.ops.gemm.results import parts_of
from nvrtc_kernels.ops.moe.options import LAYER, LayerOptions

_MAY_HOLD_ARRAYS = "array", "mask", "inputs", "seed"  # among the types of options


@GEMM.spell_out
def gemm(a: Any, b: Any, c: Any = None, **options: Unpack[GemmOptions]) -> Any:
    """`nk.gemm`, with gradients."""
    return multiply(a, b, c, None, _checked("gemm", GEMM, options))


@GROUPED_GEMM.spell_out
def grouped_gemm(a: Any, b: Any, offsets: Any, **options: Unpack[GroupedGemmOptions]) -> Any:
    """`nk.grouped_gemm`, with gradients."""
    if offsets is None:
        raise SpecError("offsets is None. Give the row at which each group ends.")
    return multiply(a, b, None, offsets, _checked("grouped_gemm", GROUPED_GEMM, options))


@ATTENTION.spell_out
def attention(q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]) -> Any:
    """`nk.attention`, with gradients. For dropout, `seed` may be a JAX random key."""
    arguments = {"q": q, "k": k, "v": v, "offsets": None}
    return _one_or_all(apply("attention", arguments | _checked("attention", ATTENTION, options)))


@VARLEN.spell_out
def attention_varlen(
    q: Any, k: Any, v: Any, offsets_q: Any, offsets_kv: Any = None, **options: Unpack[VarlenOptions]
) -> Any:
    """`nk.attention_varlen`, likewise."""
    arguments = {"q": q, "k": k, "v": v, "offsets": (offsets_q, offsets_kv)}
    return _one_or_all(
        apply("attention", arguments | _checked("attention_varlen", VARLEN, options))
    )


@LAYER.spell_out
def moe(
    x: Any, experts: Any, weights: Any, w_in: Any, w_out: Any, **options: Unpack[LayerOptions]
) -> Any:
    """`nk.moe`, with gradients."""
    arguments = {"x": x, "experts": experts, "weights": weights, "w_in": w_in, "w_out": w_out}
    return apply("moe", arguments | _checked("moe", LAYER, options))[0]


def multiply(a: Any, b: Any, c: Any, offsets: Any, options: Mapping[str, Any]) -> Any:
    operator, third = (
        ("gemm", {"c": c}) if offsets is None else ("grouped_gemm", {"offsets": offsets})
    )
    results = apply(operator, {"a": a, "b": b, **third, **options})
    return tuple(results) if parts_of(options.get("epilogue")).is_tuple else results[0]


def _one_or_all(results: list[jax.Array]) -> Any:
    return tuple(results) if results[1:] else results[0]


def _checked(function: str, keywords: Keywords, options: Mapping[str, Any]) -> Arguments:
    require_known_options(function, options, keywords)
    for name, value in options.items():
        if keywords[name].type not in _MAY_HOLD_ARRAYS and any(
            map(_is_array, jax.tree.leaves(value))
        ):
            raise SpecError(
                f"{name} is an array. Give a Python value, which must be static under jit. "
                "A number that is traced can go in `inputs`, for an expression to use."
            )
    seed: Any = options.get("seed")
    if _is_array(seed) and (seed := jnp.asarray(seed)).dtype != jnp.int64:
        return {**options, "seed": _words_of(seed)}
    return dict(options)


def _words_of(key: jax.Array) -> jax.Array:
    """The bytes of a seed and an offset."""
    words = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
    if words.dtype != jnp.uint32 or words.shape not in ((2,), (SEED_WORDS,)):
        raise SpecError(
            f"seed is {key.dtype} of shape {key.shape}. Give one key from jax.random, or a Python "
            "int."
        )
    return jnp.pad(words, (0, SEED_WORDS - len(words)))


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)
