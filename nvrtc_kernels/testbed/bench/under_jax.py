"""Our functions inside `jax.jit`, against JAX's own on cuDNN and cuBLAS. Times are wall time."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

# JAX would otherwise take three quarters of the GPU's memory from the other groups.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp

import nvrtc_kernels.interop.jax as nkj
from nvrtc_kernels.testbed.bench.attention import case_name, flops_of
from nvrtc_kernels.testbed.bench.results import Row, paired_row
from nvrtc_kernels.testbed.bench.training import PASSES
from nvrtc_kernels.testbed.timing import REPLAYS

_ATTENTION_CALLS, _HOST_CALLS, _WARM_UP_ROUNDS = 4, 200, 2
_CHAINED = 20
_WAYS = {"each of 20": {}, "each of 20, with no CUDA graph": {"xla_gpu_enable_command_buffer": ""}}
_MOST_ERROR = 2**-7  # of the difference's norm, over the peer's


def attention() -> Iterator[Row]:
    for is_causal in (False, True):
        yield race_attention(2, 16, 16, 8192, 128, is_causal)


def host() -> Iterator[Row]:
    """These are too small for the GPU's time to count."""
    x, q, k, v = _normal((64, 64), *[(1, 16, 1, 64)] * 3)
    # With these, rounding errors do not grow along a chain.
    w, k = jnp.roll(jnp.eye(64, dtype=x.dtype), 1, 0), k / 4
    for case, sides, arrays in (
        ("gemm", (nkj.gemm, jnp.matmul), (x, w)),
        ("attention", _attentions(is_causal=True), (q, k, v)),
    ):
        ours, peer = map(jax.jit, sides)
        yield _race(f"{case}, as a whole compiled function", ours, peer, arrays, _HOST_CALLS)
        for way, options in _WAYS.items():
            ours, peer = (jax.jit(partial(_chain, x), compiler_options=options) for x in sides)
            row = _race(f"{case}, {way}", ours, peer, arrays, _HOST_CALLS // _CHAINED)
            yield replace(
                row, seconds=row.seconds / _CHAINED, peer_seconds=row.peer_seconds / _CHAINED
            )


def _chain(function: Callable[..., Any], x: Any, *others: Any) -> Any:
    for _ in range(_CHAINED):
        x = function(x, *others)
    return x


def race_attention(
    batch: int, heads: int, heads_kv: int, length: int, size: int, is_causal: bool
) -> Row:
    def with_gradients(attend: Callable[..., Any], do: Any, *qkv: Any) -> Any:
        o, pull_back = jax.vjp(attend, *qkv)
        return o, *pull_back(do)

    arrays = _normal(*[(batch, length, n, size) for n in (heads, heads, heads_kv, heads_kv)])
    ours, peer = (jax.jit(partial(with_gradients, x)) for x in _attentions(is_causal))
    shape = batch, heads, heads_kv, length, size
    case, flops = case_name(shape, causal=is_causal), PASSES * flops_of(shape, is_causal)
    return _race(case, ours, peer, arrays, _ATTENTION_CALLS, flops)


def _attentions(is_causal: bool) -> tuple[Any, Any]:
    peer = partial(jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn")
    return partial(nkj.dot_product_attention, is_causal=is_causal), peer


def _race(case: str, ours: Any, peer: Any, arrays: Any, calls: int, flops: float = 0) -> Row:
    def seconds(function: Any) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = function(*arrays)
        jax.block_until_ready(result)
        return (time.perf_counter() - started) / calls

    correct = jax.tree.all(jax.tree.map(_agree, ours(*arrays), peer(*arrays)))
    rounds = [
        list(map(seconds, (ours, peer, peer, ours))) for _ in range(_WARM_UP_ROUNDS + REPLAYS)
    ]
    pairs = [((a + d) / 2, (b + c) / 2) for a, b, c, d in rounds[_WARM_UP_ROUNDS:]]
    return paired_row(case, pairs, flops, correct)


def _agree(ours: Any, peer: Any) -> bool:
    ours, peer = ours.astype(jnp.float32), peer.astype(jnp.float32)
    return bool(jnp.linalg.vector_norm(ours - peer) <= _MOST_ERROR * jnp.linalg.vector_norm(peer))


def _normal(*shapes: tuple[int, ...]) -> list[Any]:
    return [jax.random.normal(jax.random.key(i), x, jnp.bfloat16) for i, x in enumerate(shapes)]
