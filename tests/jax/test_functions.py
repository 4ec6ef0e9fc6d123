"""Results and gradients against plain JAX in fp32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nvrtc_kernels as nk
import nvrtc_kernels.interop.jax as nkj
from nvrtc_kernels.ops.attention.host_dropout import kept
from tests.support import plain_jax as plain
from tests.support.plain_jax import assert_agree, assert_close, normal, widened

I, J = np.indices((72, 72))  # noqa: E741
gelu = partial(jax.nn.gelu, approximate=False)


def qkv(batch=2):
    return normal(batch, 4, 72, 64), normal(batch, 2, 72, 64), normal(batch, 2, 72, 64)


@pytest.mark.parametrize(
    ("a", "b"),
    [((40, 24), (24, 56)), ((3, 5, 24), (24, 8)), ((2, 1, 9, 8), (3, 8, 7)), ((24,), (24, 8))],
)
def test_gemm(a, b):
    assert_agree(nkj.gemm, jnp.matmul, normal(*a), normal(*b))


def test_a_call_outside_jit_takes_numpy_arrays_too():
    a, b = np.asarray(normal(40, 24)), normal(24, 56)
    assert_close(nkj.gemm(a, b, alpha=np.float32(2), out_dtype=jnp.float32), 2 * widened(a) @ b)


def test_an_epilogue_with_several_results():
    def ours(x, w, c, bias, table):
        epilogue = "gelu(acc + bias) * s + table[m % 4], sum_n(acc * acc), max_m(acc)"
        inputs = {"s": 0.5, "bias": bias, "table": table}
        return nkj.gemm(x, w.T, c, beta=2, epilogue=epilogue, inputs=inputs)

    def theirs(x, w, c, bias, table):
        acc = x @ w.T + 2 * c
        return gelu(acc + bias) / 2 + table[np.arange(40) % 4, None], (acc**2).sum(1), acc.max(0)

    operands = normal(40, 24), normal(56, 24, scale=0.2), normal(40, 56), normal(56), normal(4)
    assert_agree(ours, theirs, *operands)


def test_a_pair_and_a_second_derivative():
    ours = lambda x, *pair: nkj.gemm(x, pair, epilogue="silu(acc0) * acc1")
    theirs = lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up)
    operands = normal(40, 24), normal(24, 64, scale=0.2), normal(24, 64, scale=0.2)
    assert_agree(ours, theirs, *operands)
    slope = lambda f: jax.grad(lambda *given: f(*given).astype(jnp.float32).sum())
    assert_agree(slope(ours), slope(theirs), *operands)


def test_grouped_gemm():
    offsets = np.array([10, 10, 37], np.int32)
    groups, is_real = np.searchsorted(offsets[:-1], np.arange(40), "right"), np.arange(40) < 37

    def ours(x, w, bias):
        return nkj.grouped_gemm(x, w, offsets, epilogue="tanh(acc + b[g, n])", inputs={"b": bias})

    def theirs(x, w, bias):
        return jnp.tanh(jnp.einsum("tk,tkn->tn", x, w[groups]) + bias[groups]) * is_real[:, None]

    assert_agree(ours, theirs, normal(40, 24), normal(3, 24, 56, scale=0.2), normal(3, 56))


def test_scaled_operands_pass_through_jit():
    a, b = (normal(n, 128, dtype=jnp.float8_e4m3fn) for n in (40, 56))
    a, b = (nk.Scaled(x, normal(len(x), 1, dtype=jnp.float32)) for x in (a, b))
    got = jax.jit(lambda a, b: nkj.gemm(a, b.mT, out_dtype="fp32"))(a, b)
    values = [widened(x.data) * x.scale for x in (a, b)]
    assert_close(got, values[0] @ values[1].T)
    assert_agree(lambda x: nkj.gemm(x, b.mT), lambda x: x @ values[1].T, normal(40, 128))
    with pytest.raises(nk.UnsupportedError, match=r"b\.scale is FP8 or its scale"):
        jax.grad(lambda s: nkj.gemm(a, nk.Scaled(b.data, s).mT, out_dtype="fp32").sum())(b.scale)


def test_packed_weights_are_scanned_over_and_give_x_a_gradient(on_gpu):
    if not on_gpu:
        pytest.skip("packing needs a GPU")
    packed = nk.quantize_weights(normal(3, 128, 128, scale=0.1), "int4")
    layers = lambda multiply, w, x: jax.lax.scan(lambda x, w: (multiply(x, w.mT), None), x, w)[0]
    values = nk.dequantize(packed, "fp32")
    ours, theirs = partial(layers, nkj.gemm, packed), partial(layers, jnp.matmul, values)
    assert_agree(ours, theirs, normal(40, 128))
    with pytest.raises(nk.SpecError, match=r"were packed with \(3,\)"):
        jax.tree.map(lambda x: x[0], packed).unpack()


def test_attention_with_stats_bias_sinks_and_expressions():
    doc = np.arange(144, dtype=np.int32).reshape(2, 72) // 50
    visible = (doc[:, None, :, None] == doc[:, None, None]) & (J <= I)

    def ours(q, k, v, bias, sinks, table):
        options = {"mask": "doc[b, i] == doc[b, j]", "score": "s + t[h, abs(i - j)]"}
        options |= {"inputs": {"doc": doc, "t": table}, "bias": bias, "sinks": sinks}
        return nkj.attention(q, k, v, causal=True, return_stats=True, **options)

    def theirs(q, k, v, bias, sinks, table):
        return plain.attention(q, k, v, visible, lambda s: s + table[:, abs(I - J)] + bias, sinks)

    assert_agree(ours, theirs, *qkv(), normal(4, 72, 72), normal(4), normal(4, 72))


def test_attention_varlen():
    offsets, sequence = np.array([0, 30, 72], np.int32), np.arange(72) >= 30
    ours = lambda *qkv: nkj.attention_varlen(*qkv, offsets, softcap=5.0)

    def theirs(*qkv):
        visible, cap = sequence[:, None] == sequence, lambda s: 5 * jnp.tanh(s / 5)
        return plain.attention(*(x.swapaxes(0, 1) for x in qkv), visible, cap)[0].swapaxes(0, 1)

    assert_agree(ours, theirs, *(x[0].swapaxes(0, 1) for x in qkv()))


def test_dropout_follows_a_key():
    key = jax.random.key(2**31 - 5)
    low, high = map(int, jax.random.key_data(key))
    keep = np.array([[kept(high << 32 | low, 0.25, 0, h, I, J) for h in range(4)]])

    def theirs(q, k, v):
        weights = plain.attention(q, k, jnp.broadcast_to(jnp.eye(72), (1, 2, 72, 72)))[0]
        return weights * keep / 0.75 @ jnp.repeat(v, 2, 1)

    assert_agree(partial(nkj.attention, dropout=0.25, seed=key), theirs, *qkv(1))


def test_latent_attention_reads_its_pool_in_place():
    q, pool = normal(2, 16, 1, 576), normal(4, 64, 1, 576)
    table, lengths = np.array([[3, 1], [0, 2]], np.int32), np.array([100, 128], np.int32)

    def ours(q, pool):
        k = pool.swapaxes(1, 2)
        return nkj.attention(q, k, k[..., :512], page_table=table, seq_len_kv=lengths)

    keys = widened(pool)[table].reshape(2, 1, 128, 576)
    visible = np.arange(128) < lengths[:, None, None, None]
    assert_close(
        jax.jit(ours)(q, pool), plain.attention(widened(q), keys, keys[..., :512], visible)[0]
    )
    assert "4,1,64,512" not in plain.custom_calls(ours, q, pool)[0].partition("backend_config")[0]


def test_values_that_are_a_corner_of_the_keys():
    ours = lambda q, k: nkj.attention(q, k, k[:, :1, :, :32])
    theirs = lambda q, k: plain.attention(q, k, k[:, :1, :, :32])[0]
    assert_agree(ours, theirs, *qkv()[:2])


def test_moe():
    experts = plain.rng.randint(-1, 4, (40, 2), np.int32)
    ours = lambda x, weights, *rest, bias: nkj.moe(x, experts, weights, *rest, out_bias=bias)
    w_in = normal(4, 64, 32, scale=0.1), normal(4, 64, 32, scale=0.1)
    assert_agree(
        lambda *given: ours(*given[:-1], bias=given[-1]),
        lambda x, weights, *rest: plain.moe(x, experts, weights, *rest[:-1], rest[-1][:, None]),
        *(normal(40, 64), normal(40, 2), w_in, normal(4, 32, 64, scale=0.2), normal(4, 64)),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.2, "implementation": "xla"},
        {"local_window_size": 9, "mask": (I + J) % 3 != 1},
        {"query_seq_lengths": np.int32([72, 9]), "key_value_seq_lengths": np.int32([40, 72])},
    ],
    ids=lambda options: ", ".join(options),
)
def test_the_drop_in(options):
    ours, theirs = (partial(x.dot_product_attention, **options) for x in (nkj, jax.nn))
    assert_agree(ours, theirs, *(x.swapaxes(1, 2) for x in qkv()), normal(1, 4, 72, 72))


def test_the_drop_in_without_a_batch_with_a_traced_scale_and_its_residual():
    def call(module, scale, *qkv):
        return module.dot_product_attention(*qkv, scale=scale, is_causal=True, return_residual=True)

    q, k, v = (x[0].swapaxes(0, 1) for x in qkv())
    assert_agree(partial(call, nkj), partial(call, jax.nn), jnp.float32(0.1), q[:50], k, v)


def test_forward_mode_is_refused():
    x = normal(8, 8)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(nkj.gemm, (x, x), (x, x))


def test_integer_results_and_unused_operands_get_no_gradient():
    def ours(a, b, c):
        y, positive = nkj.gemm(a, b, c, beta=0, epilogue="acc, acc > 0", out_dtype=(None, "bool"))
        return y * positive

    assert_agree(ours, lambda a, b, c: jax.nn.relu(a @ b), *normal(3, 16, 16))


def test_fp64_needs_only_x64():
    with jax.enable_x64(True):
        a, b = normal(2, 16, 16, dtype=jnp.float64)
        got, expected = (plain.with_gradients(f)(a, b) for f in (nkj.gemm, jnp.matmul))
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-12, strict=True), got, expected)


def test_moe_with_fused_weights_and_a_bias_in_its_epilogue():
    experts, weights = plain.rng.randint(0, 4, (40, 2), np.int32), normal(40, 2)

    def ours(x, gate_up, down, bias):
        options = {"epilogue": "silu(acc0) * acc1 + b[g, n]", "inputs": {"b": bias}}
        return nkj.moe(x, experts, weights, gate_up.mT, down.mT, fused="concatenated", **options)

    def theirs(x, gate_up, down, bias):
        pair, w_out = jnp.split(gate_up.mT, 2, -1), down.mT
        return plain.moe(x, experts, weights, pair, w_out, bias[:, None] @ w_out)

    matrices = normal(4, 64, 64, scale=0.1), normal(4, 64, 32, scale=0.2)
    assert_agree(ours, theirs, normal(40, 64), *matrices, normal(4, 32))
