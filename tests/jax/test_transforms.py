"""Under vmap, scan, checkpoint and shard_map, and the copies that XLA is spared."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nvrtc_kernels as nk
import nvrtc_kernels.interop.jax as nkj
from tests.support import plain_jax as plain
from tests.support.plain_jax import assert_agree, assert_close, custom_calls, normal, with_gradients

I, J = np.indices((40, 40))  # noqa: E741


def stacks(axes, *shapes):
    """Of three entries, along these axes."""
    pairs = zip(shapes, axes, strict=True)
    return [normal(*x) if i is None else normal(*x[:i], 3, *x[i:]) for x, i in pairs]


def assert_maps(ours, theirs, axes, *operands, folds=True):
    """With vmap inside grad, and outside it."""
    assert_agree(jax.vmap(ours, axes), jax.vmap(theirs, axes), *operands)
    each = [jax.vmap(with_gradients(function), axes) for function in (ours, theirs)]
    assert_close(jax.jit(each[0])(*operands), each[1](*plain.widened(operands)))
    if folds:
        assert len(custom_calls(jax.vmap(ours, axes), *operands)) == 1
        assert custom_calls(each[0], *operands)


@pytest.mark.parametrize(
    ("axes", "shapes"),
    [
        ((0, None, None), [(24,), (24, 16), (16,)]),
        ((None, 2, 0), [(2, 8, 24), (24, 16), (8, 1)]),
        ((None, None, 0), [(8, 24), (24,), (8,)]),
        ((0, 0, 0), [(24,), (24,), ()]),
    ],
)
def test_vmap_of_gemm(axes, shapes):
    ours = lambda a, b, x: nkj.gemm(a, b, alpha=0.25, epilogue="tanh(acc + x)", inputs={"x": x})
    assert_maps(ours, lambda a, b, x: jnp.tanh(a @ b / 4 + x), axes, *stacks(axes, *shapes))


def test_each_entry_sees_its_own_coordinates_and_tables():
    def ours(a, b, own, shared):
        epilogue = "acc + g + own[g] * shared[g, n], sum_m(acc)"
        return nkj.gemm(a, b, epilogue=epilogue, inputs={"own": own, "shared": shared})

    def theirs(a, b, own, shared):
        return a @ b + (jnp.arange(2)[:, None] + own[:, None] * shared)[:, None], (a @ b).sum(1)

    axes = 0, None, 0, None
    assert_maps(ours, theirs, axes, *stacks(axes, (2, 8, 24), (24, 16), (2,), (1, 16)))


def test_vmap_of_an_input_that_is_read_both_ways():
    ours = lambda a, b, x: nkj.gemm(a, b, epilogue="acc * x + x[m]", inputs={"x": x})
    theirs = lambda a, b, x: a @ b * x + x[:, None]
    assert_maps(ours, theirs, 0, *stacks([0] * 3, (8, 24), (24, 8), (8,)), folds=False)


def test_vmap_of_scales_alone():
    a, b = (normal(*x, dtype=jnp.float8_e4m3fn) for x in ((8, 32), (32, 16)))
    ours = jax.vmap(lambda scale: nkj.gemm(nk.Scaled(a, scale), b, out_dtype="fp32"))
    scales = jnp.float32([1, 2, 3])
    assert_close(ours(scales), scales[:, None, None] * jnp.matmul(*plain.widened((a, b))))


def test_weights_that_vmap_shares_get_their_gradient_from_one_gemm():
    ours = with_gradients(jax.vmap(nkj.gemm, (0, None)))
    calls = custom_calls(ours, normal(37, 24), normal(24, 16))
    assert len(calls) == 3
    assert not any("[37,24,16]" in each for each in calls)


@pytest.mark.parametrize("batch", [1, 2])
def test_vmap_of_attention(batch):
    def ours(q, k, v, bias, rates):
        options = {"score": "s * rates[b] + b * j / 64", "inputs": {"rates": rates / 2}}
        lengths = jnp.int32([33, 40][:batch])
        return nkj.attention(q, k, v, bias=bias, seq_len_kv=lengths, return_stats=True, **options)

    def theirs(q, k, v, bias, rates):
        b = np.arange(batch)[:, None, None, None]
        change = lambda s: s * rates[b] / 2 + b * J / 64 + bias
        return plain.attention(q, k, v, np.int32([33, 40])[b] > J, change)

    axes, heads = (0, None, 1, None, 0), (batch, 2, 40, 64)
    assert_maps(ours, theirs, axes, *stacks(axes, heads, heads, heads, (40, 40), (batch,)))


def test_vmap_of_the_drop_in():
    ours, theirs = (partial(x.dot_product_attention, is_causal=True) for x in (nkj, jax.nn))
    assert_maps(ours, theirs, 0, *stacks([0] * 3, *[(40, 2, 64)] * 3))


def test_each_entry_drops_what_it_would_alone():
    q, keys = normal(1, 2, 40, 64), jax.random.split(jax.random.key(0), 3)
    ours = lambda key: nkj.attention(q, q, q, dropout=0.5, seed=key)
    together = jax.vmap(ours)(keys)
    np.testing.assert_array_equal(together, jnp.stack([ours(key) for key in keys]))
    assert (together[0] != together[1]).any()


def test_vmap_of_moe_and_of_groups():
    experts = plain.rng.randint(0, 4, (8, 2), np.int32)
    ours, theirs = (
        partial(lambda f, x, *rest: f(x, experts, *rest), f) for f in (nkj.moe, plain.moe)
    )
    w_in, w_out = tuple(normal(2, 4, 64, 32, scale=0.1)), normal(4, 32, 64, scale=0.2)
    operands, axes = (normal(3, 8, 64), normal(8, 2), w_in, w_out), (0, None, None, None)
    assert_maps(ours, theirs, axes, *operands, folds=False)
    assert len(custom_calls(jax.vmap(ours, axes), *operands)) == 1

    grouped = partial(nkj.grouped_gemm, offsets=np.int32([0, 8]))
    assert_maps(
        grouped, lambda a, b: a @ b[1], 0, normal(3, 8, 24), normal(3, 2, 24, 16), folds=False
    )


def block(attend, multiply, x, w):
    heads = multiply(x, w).reshape(*x.shape[:2], 2, 64)
    return x + attend(heads, heads, heads, is_causal=True).reshape(x.shape)


ours, theirs = (
    partial(block, nkj.dot_product_attention, nkj.gemm),
    partial(block, jax.nn.dot_product_attention, jnp.matmul),
)


def test_scan_over_checkpointed_layers():
    def model(layer, x, weights):
        return jax.lax.scan(lambda x, w: (jax.checkpoint(jax.jit(layer))(x, w), None), x, weights)[
            0
        ]

    weights = normal(2, 128, 128, scale=0.03)
    assert_agree(partial(model, ours), partial(model, theirs), normal(2, 40, 128), weights)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_sums_the_gradient_of_shared_weights(axis_type):
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("data",), (axis_type,))
    x, w = normal(2, 40, 128), normal(128, 128, scale=0.03)
    expected = with_gradients(theirs)(*plain.widened((x, w)))
    x = jax.device_put(x, NamedSharding(mesh, P("data")))
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))

    def gathered(x, w):
        y = sharded(x, w)
        return jax.reshard(y, P()) if axis_type is AxisType.Explicit else y

    with jax.set_mesh(mesh):
        assert_close(jax.jit(with_gradients(gathered))(x, w), expected)
        unmapped = jax.jit(with_gradients(nkj.gemm))(x, w)  # XLA gathers the operands
    assert_close(unmapped, with_gradients(jnp.matmul)(*plain.widened((np.asarray(x), w))))


def test_nothing_is_transposed_in_memory():
    def step(x, w, q):
        heads = q.swapaxes(1, 2)
        attended = nkj.attention(heads, heads, heads).swapaxes(1, 2)
        return nkj.gemm(x, w), nkj.gemm(x, w.T), attended, nkj.dot_product_attention(q, q, q)

    operands = normal(40, 24), normal(24, 24), normal(2, 40, 2, 64)
    text = jax.jit(step).lower(*operands).compile().as_text()
    assert " transpose(" not in text
    assert " copy(" not in text
    gradients = jax.jit(lambda x, w, dy: jax.vjp(nkj.gemm, x, w)[1](dy))
    text = gradients.lower(normal(40, 24), normal(24, 16), normal(40, 16)).compile().as_text()
    assert " transpose(" not in text
    assert " copy(" not in text


def test_vmap_of_decoding_shares_its_scaled_pools():
    pools = [normal(6, 2, 16, 64, dtype=jnp.float8_e4m3fn) for _ in range(2)]
    k, v = (nk.Scaled(x, jnp.float32(0.5)) for x in pools)
    tables, lengths = plain.rng.randint(0, 6, (3, 2, 2), np.int32), np.int32([20, 32, 1])

    def ours(q, table, length):
        return nkj.attention(q, k, v, page_table=table, seq_len_kv=length)

    def theirs(q, table, length):
        keys, values = (
            x[table].swapaxes(1, 2).reshape(2, 2, 32, 64) / 2 for x in plain.widened(pools)
        )
        return plain.attention(q, keys, values, jnp.arange(32) < length)[0]

    operands = normal(3, 2, 4, 1, 64), tables, lengths
    assert_close(jax.vmap(ours)(*operands), jax.vmap(theirs)(*plain.widened(operands)))
    assert len(custom_calls(jax.vmap(ours), *operands)) == 1


def test_nested_vmaps_and_an_empty_one():
    ours, theirs = (jax.vmap(jax.vmap(f, (0, None)), (None, 0)) for f in (nkj.gemm, jnp.matmul))
    assert_agree(ours, theirs, normal(5, 24), normal(3, 24, 16))
    assert_agree(ours, theirs, normal(0, 24), normal(3, 24, 16))
