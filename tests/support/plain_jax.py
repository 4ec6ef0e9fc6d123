"""What our functions compute, in plain JAX, and how results and gradients are compared with it."""

import re

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.RandomState()  # seeded for each test


def normal(*shape, dtype=jnp.float16, scale=1):
    return jnp.asarray(rng.standard_normal(shape) * scale, dtype)


def widened(tree):
    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_float(x) else x, tree)


def assert_close(got, expected):
    """To a few of fp16's roundings, at the size of each array's largest value."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        largest = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=0, atol=4 * 2**-10 * largest, strict=True)


def with_gradients(function):
    """Each result's gradient is a fixed pattern, which every float dtype holds exactly."""

    def both(*arguments):
        results, pull_back = jax.vjp(function, *arguments)
        pattern = lambda x: (jnp.arange(x.size) * 7 % 11 - 5).reshape(x.shape).astype(x.dtype) / 8
        return results, pull_back(jax.tree.map(pattern, results))

    return both


def assert_agree(ours, plain, *arguments):
    """In their results and in every gradient. `plain` runs in fp32."""
    got = jax.jit(with_gradients(ours))(*arguments)
    assert jax.tree.map(lambda x: x.dtype, got[1]) == jax.tree.map(lambda x: x.dtype, arguments)
    assert_close(got, jax.jit(with_gradients(plain))(*widened(arguments)))


def custom_calls(function, *arguments):
    """Ours, as lines of the compiled program. None is in a loop."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    assert " while(" not in text
    return re.findall(r'.*custom_call_target="nvrtc_kernels".*', text)


def attention(q, k, v, visible=True, change=lambda s: s, sinks=None):
    """With its stats. `change` takes the scaled scores."""
    k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    s = jnp.where(visible, change(q @ k.mT * q.shape[-1] ** -0.5), -jnp.inf)
    if sinks is not None:
        s = jnp.concatenate([s, jnp.broadcast_to(sinks[:, None, None], (*s.shape[:-1], 1))], -1)
    return jax.nn.softmax(s)[..., : v.shape[-2]] @ v, jax.nn.logsumexp(s, -1)


def moe(x, experts, weights, w_in, w_out, out_bias=0):
    gate, up = (jnp.einsum("th,ehi->eti", x, w) for w in w_in)
    each = jax.nn.silu(gate) * up @ w_out + out_bias
    shares = (jax.nn.one_hot(experts, len(w_out)) * weights[..., None]).sum(1)
    return jnp.einsum("te,eth->th", shares, each)
