"""Masks and scores of the user's, caps, slopes and sinks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from tests.gpu.test_attention import random_operands, run_a_random_problem
from tests.gpu.test_gemm import assert_passes
from tests.gpu.test_quantize import few_examples
from tests.support.attention_calls import MODIFIED_SPECS

each_spec = pytest.mark.parametrize("spec", MODIFIED_SPECS, ids=lambda spec: str(spec._table()))


@pytest.fixture
def qkv(torch):
    torch.manual_seed(0)
    return torch.randn(3, 2, 4, 700, 64, device="cuda", dtype=torch.bfloat16)


@each_spec
@few_examples
@given(data=st.data())
def test_random_problems(device, spec, data):
    run_a_random_problem(device, spec, data)


@each_spec
def test_many_tiles_for_each_block(spec):
    assert_passes(replace(spec, batch=4, heads=12, seq_q=600, seq_kv=664), padded=True)


def test_more_tiles_of_keys_than_a_warp_has_lanes():
    spec = nk.AttentionSpec(64, batch=1, heads=2, seq_q=130, seq_kv=20_000, mask="j // 500 % 3")
    assert_passes(spec)


@pytest.mark.parametrize(
    "mask",
    [
        "abs(i - j) < 200 or j >= 900",
        "max(i, j) <= min(i, j) + 130",
        "~(i + 40 > j) | (i // 300 != j // 300)",
        "(i + 2147483000) + j > 2147484000",  # past int32
        "doc[j] == doc[i] and (doc[i] < j) | keep[j] | (j // 400 > i % 2)",
        "i / 2 > j",
    ],
)
def test_bounds_on_a_mask_never_misjudge_a_tile(mask):
    rng = np.random.default_rng(0)
    inputs = {"doc": np.arange(1100) // 290 << 33, "keep": rng.random(1100) < 0.5}
    inputs["doc"] -= 2**34
    inputs = inputs if "doc" in mask else {}
    i, j = np.indices((1000, 1000), np.int64)
    names = {"i": i, "j": j, "max": np.maximum, "min": np.minimum} | inputs
    visible = eval("(" + mask.replace(" or ", ") | (").replace(" and ", ") & (") + ")", names)
    operands = random_operands(1000, 1000)
    _, found = nk.attention(*operands, mask=mask, inputs=inputs, return_stats=True)
    scores = operands[0].astype("f8") @ operands[1].astype("f8").mT / 8
    expected = np.logaddexp.reduce(np.where(visible, scores, -np.inf), axis=-1)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_long_mask_and_score():
    terms = [f"(i + j) % {n}" for n in (3, 5, 7, 11, 13, 17)]
    expressions = {"mask": " | ".join(terms), "score": f"s + ({' + '.join(terms)}) / 16"}
    assert_passes(nk.AttentionSpec(64, batch=1, heads=2, seq_q=300, seq_kv=500, **expressions))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_masks_and_scores_agree_with_flex_attention(torch, qkv):
    from torch.nn.attention.flex_attention import flex_attention

    doc = torch.randint(4, (2, 700), device="cuda").sort().values
    slopes = torch.rand(4, device="cuda") / 8
    for options, modify in (
        (
            {"mask": "(j <= i) & (doc[b, i] == doc[b, j])", "inputs": {"doc": doc}},
            lambda s, b, h, i, j: s.where((j <= i) & (doc[b, i] == doc[b, j]), -torch.inf),
        ),
        (
            {"mask": "(i - j) % (h + 2) == 0", "softcap": 2, "alibi_slopes": slopes},
            lambda s, b, h, i, j: (2 * (s / 2).tanh() - slopes[h] * (i - j).abs()).where(
                (i - j) % (h + 2) == 0, -torch.inf
            ),
        ),
    ):
        expected = flex_attention(*qkv.float(), modify)
        o = nk.attention(*qkv, **options, out_dtype="fp32")
        torch.testing.assert_close(o, expected, atol=1e-2, rtol=0)


def test_a_graph_follows_its_masks_tensors(torch, qkv):
    doc = torch.zeros(2, 700, device="cuda", dtype=torch.int32)
    graph, options = torch.cuda.CUDAGraph(), {"mask": "doc[b, i] == doc[b, j]"}
    with torch.cuda.graph(graph):
        o = nk.attention(*qkv, **options, inputs={"doc": doc})
    for count in (5, 1, 2):
        doc.copy_(torch.randint(count, (2, 700)).sort().values)
        graph.replay()
        dense = doc[:, None, :, None] == doc[:, None, None]
        expected = torch.nn.functional.scaled_dot_product_attention(*qkv.float(), dense)
        torch.testing.assert_close(o.float(), expected, atol=1e-2, rtol=1e-2)


def test_emptied_tiles_are_never_read(torch, qkv):
    mask = "j < 100 or j > 650"
    expected = nk.attention(*qkv, mask=mask)
    qkv[1:, :, :, 256:512] = torch.nan
    assert torch.equal(nk.attention(*qkv, mask=mask), expected)


def test_fp8_reads_no_stale_scratch_before_the_first_key(torch, qkv):
    plan = nk.Plan(nk.AttentionSpec(64, dtype="e4m3", mask="j % 3"))
    operands, start = qkv.to(torch.float8_e4m3fn), torch.tensor([100, 300], device="cuda")
    stale = torch.full((2**22,), 0xFF, dtype=torch.uint8, device="cuda")
    o = plan.bind(*operands, start_kv=start, workspace=stale)()
    assert torch.equal(o, plan.bind(*operands, start_kv=start, workspace=stale * 0)())


def test_lengths_caps_and_scalars_compile_nothing(qkv):
    def call(n):
        nk.attention(*qkv[..., :n, :], softcap=n, mask="abs(i - j) < w", inputs={"w": n // 2})

    call(700)
    before = nk.stats()
    for n in range(1, 700, 7):
        call(n)
    assert nk.stats() == before


@pytest.mark.parametrize("mask", ["i < 4", np.arange(8)[:, None] < 4], ids=["text", "tensor"])
def test_fully_masked_rows_are_empty(mask):
    operands = random_operands(8, 8)
    o, stats = nk.attention(*operands, mask=mask, return_stats=True)
    assert (o[0, 0, 4:] == 0).all()
    assert (stats[0, 0, 4:] == -np.inf).all()
    np.testing.assert_array_equal(o[0, 0, :4], nk.attention(*operands)[0, 0, :4])


@pytest.mark.parametrize("keys", [0, 8])
def test_a_row_with_no_key_has_its_sink_and_a_padded_one_does_not(keys):
    options = {"mask": "i == 0", "sinks": np.float32([1.5]), "seq_len_q": np.int32([3])}
    o, stats = nk.attention(*random_operands(5, keys), **options, return_stats=True)
    assert (o[0, 0, 1:] == 0).all()
    assert stats[0, 0, 1:].tolist() == [1.5, 1.5, -np.inf, -np.inf]
