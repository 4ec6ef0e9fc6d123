"""The decode kernel, latent attention, and heads and pools of any size and alignment."""

from dataclasses import replace
from importlib import import_module
from itertools import product

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from tests.gpu.test_attention import run_a_random_problem
from tests.gpu.test_gemm import assert_passes
from tests.gpu.test_served_attention import each
from tests.support.attention_calls import ANY_HEAD_SPECS
from tests.support.served_calls import LATENT, shuffled_pages

FAMILIES = pytest.mark.parametrize(
    "family", [pytest.param(None, marks=pytest.mark.hopper), "portable"]
)


def expected(torch, q, k, v, **options):
    operands = (x.double() for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True, **options)


@each(ANY_HEAD_SPECS)
@settings(max_examples=8, phases=[Phase.generate])
@given(data=st.data())
def test_random_problems_at_any_head_size(device, spec, data):
    for decoding in (False, True):
        run_a_random_problem(device, spec, data, decoding)


@each(ANY_HEAD_SPECS[::2])
def test_any_head_size_in_the_portable_family(spec):
    sized = replace(spec, batch=2, heads=4, seq_q=150, seq_kv=333)
    assert_passes(sized, nk.AttentionConfig(family="portable"), padded=True)


@pytest.mark.parametrize("dtype_kv", ["bf16", "e4m3"])
@pytest.mark.parametrize("layout", [{}, {"page_size": 64}, {"packed": True}], ids=str)
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (16, 8), (40, 1), (128, 2)])
def test_latent_attention(heads, queries, layout, dtype_kv):
    seq_q = queries * (3 if "packed" in layout else 1)
    sizes = {"batch": 3, "heads": heads, "seq_q": seq_q, "seq_kv": 1600}
    assert_passes(replace(LATENT, dtype_kv=dtype_kv, **sizes, **layout), padded=True)


@FAMILIES
@pytest.mark.parametrize("sizes", [(576, 512), (320, 256), (512, 512)], ids=str)
def test_latent_prefill(sizes, family):
    spec = replace(LATENT, head_dim=sizes[0], head_dim_v=sizes[1], page_size=48, packed=True)
    spec = replace(spec, batch=5, heads=16, seq_q=700, seq_kv=960)
    assert_passes(spec, nk.AttentionConfig(family=family), padded=True)


@pytest.mark.parametrize("module", ["nvrtc_kernels", "nvrtc_kernels.interop.torch"])
def test_values_that_only_look_like_a_view_of_the_keys_are_read(torch, module):
    attend = import_module(module).attention
    q = torch.randn(2, 16, 1, 576, device="cuda").bfloat16()
    k, other = torch.randn(2, 2, 1, 300, 576, device="cuda").bfloat16()
    for source in [k] * 4 + [other] * 4 + [k]:  # often enough to take each shortcut
        v = source[..., :512]
        o = attend(q, k, v)
        torch.testing.assert_close(o.double(), expected(torch, q, k, v), atol=4e-3, rtol=1e-2)


def test_a_latent_plan_takes_numpy_views():
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal((1, *x, 320)).astype("f2") for x in ((16, 1), (1, 200)))
    plan = nk.Plan(nk.AttentionSpec(320, head_dim_v=256, latent=True, dtype="fp16"))
    apart = nk.attention(q, k, k[..., :256].copy())
    np.testing.assert_allclose(plan(q, k, k[..., :256]), apart, atol=1e-3)


@pytest.mark.parametrize(("batch", "keys"), [(33, 3000), (150, 700), (1100, 90)])
@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_of_many_sections(batch, keys, packed):
    sizes = {"batch": batch, "heads": 4, "seq_q": batch if packed else 1, "seq_kv": keys}
    assert_passes(nk.AttentionSpec(64, page_size=10, packed=packed, **sizes), padded=True)


@pytest.mark.parametrize("octaves", [-100, -20, 30, 100])
def test_an_fp8_cache_takes_queries_outside_fp16s_range(torch, octaves):
    torch.manual_seed(0)
    q = torch.randn(2, 8, 1, 128, device="cuda").bfloat16()
    q[:, 0] *= 2**-16  # rows that share a tile may differ greatly
    k, v = torch.randn(2, 2, 2, 900, 128, device="cuda").to(torch.float8_e4m3fn)
    o = nk.attention(q * 2.0**octaves, k, v, scale=2.0**-octaves / 8, out_dtype="fp32")
    torch.testing.assert_close(o.double(), expected(torch, q, k, v, scale=1 / 8), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "queries", "family"),
    [*product(["bfloat16", "float8_e4m3fn"], [1, 100], [None]), ("bfloat16", 100, "portable")],
)
def test_a_misaligned_pool_is_read_in_place(torch, dtype, queries, family):
    torch.manual_seed(0)
    q = torch.randn(2, 4, queries, 64, device="cuda").bfloat16()
    k, v = torch.randn(2, 2, 2, 320, 64, device="cuda").to(getattr(torch, dtype))
    k, v, table = shuffled_pages(k, v, 16)
    options = {"page_table": table, "seq_len_kv": table.new_tensor([320, 77])}
    options |= {"batch_invariant": True, "config": nk.AttentionConfig(family=family)}
    wanted = nk.attention(q, k, v, **options)
    for width, columns in ((68, np.s_[:64]), (80, np.s_[1:65]), (128, np.s_[::2])):
        room = torch.full((2, 20_000, 2, 16, width), torch.nan, device="cuda").to(k.dtype)
        pools = room[..., columns]
        pools[0, : len(k)], pools[1, : len(v)] = k, v
        torch.cuda.reset_peak_memory_stats()
        assert torch.equal(nk.attention(q, *pools, **options), wanted)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20
