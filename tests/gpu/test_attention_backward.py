from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.ops.attention.backward.samples import forward_results
from nvrtc_kernels.runtime.arrays import host
from tests.gpu.test_gemm import assert_passes
from tests.support.attention_calls import attention_calls
from tests.support.backward_calls import PORTABLE, SPECS, Spec, faults, ids
from tests.support.mirrors import Mirror
from tests.support.views import placements

FAMILIES = pytest.mark.parametrize("config", [None, PORTABLE], ids=["default", "portable"])
SHORT = {"heads": range(1, 5), "seq_q": range(1, 600), "seq_kv": range(1, 700)}


@FAMILIES
@pytest.mark.parametrize("spec", SPECS, ids=ids)
@settings(max_examples=7, phases=[Phase.generate])
@given(data=st.data())
def test_random_problems(device, spec, config, data):
    """Operands and results lie in memory in every way, and padding holds NaN."""
    # The tolerance means nothing where the terms of a sum, or a row's columns, are all one.
    call, rng = data.draw(attention_calls(spec, 400, repeatable=(0,))), np.random.default_rng(0)
    for name in ("out", "stats", "amax"):
        del call.operands[name]
    arguments = call.arguments(lambda placed: placed.view) | call.lengths | call.options
    o, stats = forward_results(spec._constants | arguments, rng)
    do = np.where(np.isnan(arguments["q"][..., :1]), np.nan, rng.standard_normal(o.shape))
    more = {"o": o, "do": do, "stats": stats, "dstats": rng.standard_normal(stats.shape)}
    for name, values in more.items():
        dtype = "fp32" if "stats" in name else spec.out_dtype
        call.operands[name] = placed = data.draw(placements(values.shape, dtype, True, (1, 2)))
        placed.view[...] = values
        arguments[name] = placed.view
    operands = [(call.inputs | call.operands)[name] for name in spec.wrt.split(",")]
    out = [
        data.draw(placements(x.shape, x.storage.dtype, True, (0, -1 - (len(x.shape) > 1))))
        for x in operands
    ]

    mirrors = [Mirror(each, device) for each in out]
    given = call.arguments(lambda placed: Mirror(placed, device).array) | call.options
    given |= {name: host.to_device(values, device) for name, values in call.lengths.items()}
    given |= {"score": spec.score} | ({"mask": spec.mask} if spec.mask else {})
    nk.attention_backward(**given, wrt=spec.wrt, out=[x.array for x in mirrors], config=config)
    for each in mirrors:
        each.copy_back()
    assert not faults(spec, arguments, [each.view for each in out])
    assert all(each.untouched_outside_view() for each in out)


@FAMILIES
@pytest.mark.parametrize(
    "spec",
    [
        Spec(128, causal=True, window=True),
        Spec(256, dropout=True, sinks="fp32", alibi_slopes="bf16", wrt="q,k,v,sinks,alibi_slopes"),
        Spec(
            64,
            mask="(i // 50 + j // 140) % 3",
            score="s + t",
            inputs={"t": "fp32[h,j]"},
            wrt="q,k,v,t",
        ),
    ],
    ids=ids,
)
def test_varlen(spec, config):
    assert_passes(replace(spec, packed=True, batch=range(1, 40), **SHORT), config, padded=True)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("heads_kv", "causal"), [(24, False), (6, True)])
def test_many_units_for_each_block(head_dim, heads_kv, causal):
    extents = {"heads_k": heads_kv, "heads_v": heads_kv, "seq_q": 300, "seq_kv": 600}
    assert_passes(Spec(head_dim, causal=causal, batch=9, heads=24, **extents), padded=causal)


def test_every_candidate_is_right_and_the_fastest_is_stored(empty_cache):
    spec = Spec(64, causal=True, batch=2, heads=2, seq_q=300, seq_kv=500)
    tuning = nk.autotune(spec, jobs=2, padded=True)
    assert len(tuning.trials) > 2
    assert all(trial.seconds for trial in tuning.trials), str(tuning)
    assert_passes(spec)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_the_gradient_of_a_merge(dtype):
    assert_passes(nk.MergeAttentionBackwardSpec(dtype=dtype))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(ml_dtypes.bfloat16)


def both_passes(q, k, v, config=None, wrt="q,k,v", **options):
    o, stats = nk.attention(q, k, v, **options, return_stats=True)
    given = {"do": normal(*o.shape, seed=9), "q": q, "k": k, "v": v, "o": o, "stats": stats}
    return given | options, nk.attention_backward(**given, **options, wrt=wrt, config=config)


@FAMILIES
@pytest.mark.parametrize("head_dim", [64, 256])
def test_with_one_key_dq_and_dk_are_zero(config, head_dim):
    q, (k, v) = normal(2, 3, 100, head_dim), normal(2, 2, 3, 1, head_dim, seed=1)
    _, (dq, dk, dv) = both_passes(q, k, v, config)
    assert (dq.any(), dk.any(), dv.all()) == (False, False, True)


@FAMILIES
def test_scores_near_minus_130_at_a_ragged_length(config):
    q, k, v = normal(3, 1, 2, 77, 64)
    q[..., 0], k[..., 0] = 32, -32
    arguments, gradients = both_passes(q, k, v, config)
    assert arguments["stats"].max() < -110
    assert all(np.isfinite(each).all() for each in gradients)
    assert not faults(Spec(64), arguments, gradients)


@FAMILIES
def test_a_row_whose_bias_is_all_finfo_min_weighs_its_keys_alike(config):
    (q, k, v), bias = normal(3, 1, 1, 200, 64), np.full((200, 200), np.finfo("f4").min, "f4")
    arguments, (dv,) = both_passes(q, k, v, config, wrt=["v"], bias=bias)
    wanted = arguments["do"].astype("f8").mean(axis=2, keepdims=True)
    np.testing.assert_allclose(dv.astype("f8"), np.broadcast_to(wanted, dv.shape), rtol=2**-6)


@pytest.mark.parametrize("empty", range(4), ids=["batch", "heads", "queries", "keys"])
def test_empty_extents(empty):
    batch, heads, queries, keys = (0 if i == empty else n for i, n in enumerate((2, 4, 70, 90)))
    q, (k, v) = normal(batch, heads, queries, 64), normal(2, batch, 2, keys, 64)
    options = {"bias": normal(queries, keys), "sinks": normal(1)}
    _, gradients = both_passes(q, k, v, wrt="q,k,v,bias,sinks", **options)
    assert [x.shape for x in gradients] == [x.shape for x in (q, k, v, *options.values())]
    assert not any(each.any() for each in gradients)


def test_an_input_may_share_an_operands_name():
    (q, k, v), table = normal(3, 1, 2, 40, 64), normal(40, 40).astype("f4")
    options = {"score": "s + v", "inputs": {"v": table}}
    _, (dv, of_input) = both_passes(q, k, v, wrt=("v", "inputs['v']"), **options)
    _, (wanted_dv, of_bias) = both_passes(q, k, v, wrt=("v", "bias"), bias=table)
    assert np.array_equal(dv, wanted_dv)
    assert np.array_equal(of_input, of_bias)
