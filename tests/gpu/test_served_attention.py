"""Decoding, paged and packed keys, and merging."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from tests.gpu.test_attention import SPECS, run_a_random_problem
from tests.gpu.test_gemm import assert_passes
from tests.support.attention_calls import MODIFIED_SPECS, attention_calls
from tests.support.served_calls import SERVED_SPECS, dense_twin, serve

DECODING_SPECS = [*SPECS[:12:2], SPECS[1], *MODIFIED_SPECS, nk.AttentionSpec(128, dtype_kv="e4m3")]


def each(specs):
    return pytest.mark.parametrize("spec", specs, ids=lambda spec: str(spec._table()))


@pytest.fixture
def cache(torch):
    """Queries, and pools with pages of 16 that are in order."""
    torch.manual_seed(0)
    q = torch.randn(3, 8, 1, 128, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 3 * 256, 16, 2, 128, device="cuda", dtype=torch.bfloat16).transpose(2, 3)
    return q, k, v, torch.arange(3 * 256, device="cuda", dtype=torch.int32).view(3, 256)


def unpaged(pool):
    return pool.transpose(1, 2).reshape(3, -1, *pool.shape[1::2]).transpose(1, 2)


@each(SERVED_SPECS)
@settings(max_examples=24, phases=[Phase.generate])
@given(data=st.data())
def test_random_paged_and_packed_problems(spec, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    call = data.draw(attention_calls(dense_twin(spec), 520, decoding=bool(rng.integers(2))))
    arguments, unpack = serve(call, spec, rng)
    arguments |= {"score": spec.score} | ({"mask": spec.mask} if spec.mask else {})
    unpack(*(nk.attention_varlen if spec.packed else nk.attention)(**arguments))
    call.assert_done()


@each(DECODING_SPECS)
@settings(max_examples=6, phases=[Phase.generate])
@given(data=st.data())
def test_random_decoding_problems(device, spec, data):
    run_a_random_problem(device, spec, data, decoding=True)


@each(SERVED_SPECS)
def test_many_units_for_each_block(spec):
    page = spec.page_size or 1
    lengths = {"seq_q": 2000 if spec.packed else 70, "seq_kv": 2048 // page * page}
    assert_passes(replace(spec, batch=9, heads=12, **lengths), padded=True)


@pytest.mark.parametrize("page_size", [1, 2, 3, 8, 16, 24, 100, 128, 480, 528, 1024, 4001])
@pytest.mark.parametrize("queries", [2, 70])
def test_any_page_size(page_size, queries):
    keys = -(-3000 // page_size) * page_size
    extents = {"batch": 3, "heads": 8, "seq_q": queries, "seq_kv": keys}
    assert_passes(replace(SERVED_SPECS[0], page_size=page_size, **extents), padded=True)


@pytest.mark.parametrize("group", [3, 7, 48, 71, 128])
def test_any_group_of_heads(group):
    heads = {"heads": 2 * group, "heads_k": 2, "heads_v": 2}
    assert_passes(replace(SERVED_SPECS[0], batch=2, seq_q=23, seq_kv=800, **heads), padded=True)


def test_more_sequences_than_the_planner_has_threads():
    assert_passes(
        replace(SERVED_SPECS[1], batch=1300, heads=2, seq_q=4000, seq_kv=9000), padded=True
    )


def test_one_head_is_split_over_the_whole_gpu():
    assert_passes(nk.AttentionSpec(128, batch=1, heads=1, seq_q=1, seq_kv=100_000))


def test_one_graph_serves_a_whole_generation(torch, cache):
    q, k, v, table = cache
    lengths, graph = torch.zeros(3, device="cuda", dtype=torch.int32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = nk.attention(q, k, v, page_table=table, seq_len_kv=lengths)
    for now in ([1, 2, 3], [4096, 17, 900], [130, 4000, 4096]):
        lengths.copy_(torch.tensor(now))
        graph.replay()
        visible = torch.arange(4096, device="cuda") < lengths[:, None, None, None]
        expected = torch.nn.functional.scaled_dot_product_attention(
            q.float(), unpaged(k).float(), unpaged(v).float(), visible, enable_gqa=True
        )
        torch.testing.assert_close(o.float(), expected, atol=4e-3, rtol=1e-2)
        first = o.clone()
        for _ in range(20):
            graph.replay()
            assert torch.equal(o, first)


@pytest.mark.parametrize("rows", [1, 40])
def test_lengths_may_come_from_the_kernel_just_before(torch, cache, rows):
    """Our kernels overlap, so the guess at the first keys is then made from stale lengths."""
    q, k, v, table = cache
    q = q.repeat(1, 1, rows, 1)
    k, v = (x.repeat(1, 4, 1, 1) for x in (k, v))  # enough heads that one row needs no planner
    wanted = torch.tensor([4096, 17, 900], device="cuda", dtype=torch.int32)
    expected = nk.attention(q, k, v, page_table=table, seq_len_kv=wanted)
    is_counted = (torch.arange(2**16, device="cuda") < wanted[:, None]).to(torch.int8)
    ones, lengths = torch.ones_like(is_counted[:1]), wanted[None].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        nk.gemm(ones, is_counted.T, out=lengths, batch_invariant=True)
        o = nk.attention(q, k, v, page_table=table, seq_len_kv=lengths[0])
    for stale in (-(2**31), 0, 3000, 2**31 - 1):
        lengths.fill_(stale)
        graph.replay()
        assert torch.equal(o, expected)


def test_unsplit_keys_make_a_sequences_bits_its_own(torch, cache):
    q, k, v, table = cache
    options = {"page_table": table, "config": nk.AttentionConfig(split_kv=1)}
    lengths = torch.tensor([[3000, 1, 1], [3000, 4096, 4096]], device="cuda")
    first, second = (nk.attention(q, k, v, seq_len_kv=each, **options)[0] for each in lengths)
    assert torch.equal(first, second)


def test_unsplit_keys_give_the_same_bits_with_a_planner_and_without(torch, cache):
    q, k, v, table = cache
    options = {"seq_len_kv": table.new_tensor(400), "config": nk.AttentionConfig(split_kv=1)}
    narrow, wide = (nk.attention(q, k, v, page_table=x, **options) for x in (table[:, :32], table))
    assert torch.equal(narrow, wide)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_page_outside_the_pool_holds_zeros(torch, cache, dtype):
    q, k, v, table = cache
    k[5], v[5], wild = 0, 0, table.clone()
    wild[0, :4] = torch.tensor([-1, len(k), 2**31 - 1, -(2**31)])
    table[0, :4] = 5
    operands, length = (q, *(x.to(getattr(torch, dtype)) for x in (k, v))), table.new_tensor(100)
    found, expected = (
        nk.attention(*operands, page_table=x, seq_len_kv=length) for x in (wild, table)
    )
    assert torch.equal(found, expected)


def test_bad_offsets_only_make_sequences_empty(torch, cache):
    q = cache[1][:20].transpose(1, 2).flatten(0, 1)
    bad, clean = cache[3].new_tensor([[7, 200, -5, 100, 2**31 - 1], [7, 200, 200, 200, 320]])
    assert torch.equal(nk.attention_varlen(q, q, q, bad), nk.attention_varlen(q, q, q, clean))


@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
@pytest.mark.parametrize("tokens", [0, 5])
def test_tokens_of_no_sequence_are_padded_rows(tokens, offsets):
    x = np.full((tokens, 2, 64), np.nan, "f2")
    o, stats = nk.attention_varlen(x, x, x, np.int32(offsets), return_stats=True)
    assert (o.shape, stats.shape) == (x.shape, (2, tokens))
    assert (o == 0).all()
    assert (stats == -np.inf).all()


def test_new_lengths_and_batches_compile_nothing(torch, cache):
    q, k, v, table = cache
    nk.build(nk.AttentionSpec(128, packed=True, page_size=16))
    before = nk.stats().compiles
    for tokens in range(1, 200, 9):
        offsets = table.new_tensor([0, 1, tokens // 2, tokens])
        queries = q.new_zeros(tokens, 8, 128)
        nk.attention_varlen(queries, k, v, offsets, page_table=table, seq_len_kv=offsets[1:] * 9)
    assert nk.stats().compiles == before


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_merging(dtype):
    assert_passes(nk.MergeAttentionSpec(dtype=dtype))
    assert_passes(nk.MergeAttentionSpec(dtype=dtype, rows=1200, head_dim=128))


def test_merged_halves_are_the_whole_also_in_place(torch, cache):
    q, (k, v) = cache[0], map(unpaged, cache[1:3])
    options = {"return_stats": True, "out_dtype": "fp32"}
    parts = [nk.attention(q, k[:, :, x], v[:, :, x], **options) for x in np.s_[:1000, 1000:]]
    merged = nk.merge_attention(*parts[0], *parts[1])
    torch.testing.assert_close(merged, nk.attention(q, k, v, **options), atol=1e-3, rtol=1e-4)
    nk.merge_attention(*parts[0], *parts[1], out=parts[1])
    assert all(map(torch.equal, merged, parts[1]))
