"""A drop-in for `jax.nn.dot_product_attention`."""

from typing import Any

import jax
import jax.numpy as jnp

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.fields import parse_choice
from nvrtc_kernels.interop.jax.primitive import apply

_NARROW = jnp.float16, jnp.bfloat16


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """A drop-in for JAX's, in fp16 and bf16. Operands are (B, S, H, D) or (S, H, D).

    Either `implementation` runs our kernel. A query that sees no key gets zeros.
    """
    if implementation is not None:
        parse_choice(implementation, "implementation", ("xla", "cudnn"))
    given = {"query": query, "key": key, "value": value}
    q, k, v = (_with_four_axes(name, x) for name, x in given.items())
    if isinstance(window := local_window_size, int):
        window = window, window
    if bias is not None and (bias := jnp.asarray(bias)).dtype not in _NARROW:
        bias = bias.astype(jnp.float32)
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "offsets": None,
        "bias": bias,
        "mask": _as_array(mask),
        "causal": is_causal,
        "align": "top_left",
        "window": window,
        "seq_len_q": _as_array(query_seq_lengths),
        "seq_len_kv": _as_array(key_value_seq_lengths),
        "return_stats": return_residual,
    }
    if isinstance(scale, jax.core.Tracer):
        arguments |= {"scale": 1.0, "score": "s * scale", "inputs": {"scale": scale}}
    elif scale is not None:
        arguments["scale"] = float(scale)
    o, *stats = apply("attention", arguments, heads_last=True)
    rows = jnp.shape(query)[:-1]
    o = o.reshape(*rows, o.shape[-1])
    return (o, jax.lax.stop_gradient(stats[0]).mT.astype(k.dtype).reshape(rows)) if stats else o


def _with_four_axes(name: str, given: Any) -> jax.Array:
    x = jnp.asarray(given)
    if x.dtype not in _NARROW:
        raise UnsupportedError(f"{name} is {x.dtype}, which has no kernel. Use fp16 or bf16.")
    if x.ndim > 4:
        raise SpecError(f"{name} has shape {x.shape}. Give (batch, sequence, heads, head size).")
    return jnp.expand_dims(x, range(4 - x.ndim))


def _as_array(x: Any) -> jax.Array | None:
    return None if x is None else jnp.asarray(x)
