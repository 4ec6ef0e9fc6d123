"""Paged and packed attention, as far as the host can tell."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.program import KernelStep
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.ops.attention.forward.loads import _page_arguments
from nvrtc_kernels.ops.attention.reference import attention_reference
from nvrtc_kernels.ops.quantize.reference import data_of
from nvrtc_kernels.runtime.arrays import host
from tests.support.attention_calls import attention_calls
from tests.support.cards import cards, usual_card
from tests.support.served_calls import LATENT, SERVED_SPECS, dense_twin, serve

OPTIONS = {
    "`causal`, `window`, lengths": {"causal": True, "window": True},
    "`softcap`, `alibi_slopes`, `sinks`": {
        "softcap": True,
        "alibi_slopes": "fp32",
        "sinks": "fp32",
    },
    "`score`, `mask` as expressions": {"score": "s * 2", "mask": "j % 2"},
    "`bias` as a tensor": {"bias": "bf16"},
    "`mask` as a tensor": {"mask_tensor": True},
    "`dropout`": {"dropout": True},
    "FP8": {"dtype": "e4m3", "out_dtype": "e4m3"},
    "MXFP8": {"dtype": "e4m3", "mx": True},
}
LAYOUTS = {
    "dense": {},
    "decoding": {"seq_q": 1},
    "paged": {"page_size": 16},
    "packed": {"packed": True},
    "packed and paged": {"packed": True, "page_size": 16},
}


def steps_of(spec, card=HOPPER, config=None, **arguments):
    arrays, _, options = spec._call(**arguments)
    tensors = host.describe_all(arrays)
    tensors |= {result.buffer: result for result in spec._results(tensors, options)}
    return [x for x in spec._lower(tensors, options, card, config).steps if type(x) is KernelStep]


def test_the_manuals_support_table_is_true():
    text = (Path(__file__).parents[2] / "docs/attention.md").read_text()
    table = re.search(r"## What combines\n.*?\n(\|.*?\|)\n\n", text, re.DOTALL)[1]
    heading, _, *rows = ([x.strip() for x in row.split("|")[1:-1]] for row in table.split("\n"))
    assert [row[0] for row in rows] == list(OPTIONS)
    assert heading[1:] == list(LAYOUTS)
    for option, *cells in rows:
        for layout, cell in zip(LAYOUTS.values(), cells, strict=True):
            if cell == "yes":
                nk.notes(nk.AttentionSpec(128, **OPTIONS[option], **layout), target="sm_90a")
            else:
                with pytest.raises(nk.UnsupportedError):
                    nk.AttentionSpec(128, **OPTIONS[option], **layout)


@settings(max_examples=60)
@given(spec=st.sampled_from(SERVED_SPECS), card=cards, data=st.data())
def test_any_call_lowers_to_the_specs_kernels_and_has_the_dense_calls_reference(spec, card, data):
    call = data.draw(attention_calls(dense_twin(spec), longest=40))
    arguments, unpack = serve(call, spec, np.random.default_rng(0))
    causal = arguments.pop("causal")
    steps = steps_of(spec, card, **arguments)
    assert {step.variant for step in steps} <= set(spec._variants(usual_card(card), None))

    out = arguments.pop("out")[0]
    arguments.pop("max_len_q", None)
    extras = {"formulas": spec._formulas, "result_scale": getattr(out, "scale", None)}
    o = data_of(out)
    references = attention_reference(o.dtype, causal=causal, **arguments, **extras)
    stats = np.empty(o.shape[1::-1] if spec.packed else o.shape[:3])
    stats.flat[references["stats"].rows] = references["stats"].values
    unpack(references["out"].values.reshape(o.shape), stats, references["amax"].values[0])
    call.assert_done()


def test_decoding_shares_a_tile_among_heads_and_may_split_its_keys():
    q, k = np.zeros((2, 32, 1, 128), "f2"), np.zeros((2, 8, 4096, 128), "f2")
    spec, operands = nk.AttentionSpec(128, dtype="fp16"), {"q": q, "k": k, "v": k}
    (attend,) = steps_of(spec, **operands)
    assert (attend.arguments["group_heads"], attend.variant.traits.tile[0]) == (4, 16)
    assert (attend.blocks, attend.cluster) == ((8, 8, 2), (8, 1, 1))
    (whole,) = steps_of(
        spec, config=nk.AttentionConfig(split_kv=1), q=q, k=k[:, :, :256], v=k[:, :, :256]
    )
    assert whole.blocks == (1, 8, 2)


def test_a_batch_that_may_be_uneven_is_planned():
    q, k = (
        np.zeros((32, 32, 1, 128), "f2"),
        np.broadcast_to(np.zeros(128, "f2"), (32, 8, 2**15, 128)),
    )
    spec, operands = nk.AttentionSpec(128, dtype="fp16"), {"q": q, "k": k, "v": k}
    assert len(steps_of(spec, **operands)) == 1
    plan, _, combine = steps_of(spec, **operands, seq_len_kv=np.zeros(32, "i4"))
    assert (plan.variant.name, combine.variant.name) == (
        "nk_split_kv_plan",
        "nk_split_kv_combine_fp16",
    )


@pytest.mark.parametrize(
    ("fields", "config", "kernel"),
    [
        ({}, {}, "sm90"),
        ({"page_size": 10}, {}, "decode"),
        ({"batch_invariant": True}, {}, "decode"),
        ({}, {"split_kv": 1}, "decode"),
        ({}, {"tile": (16, 64)}, "decode"),
        ({}, {"family": "portable"}, "decode"),
    ],
    ids=str,
)
def test_planned_decoding_goes_to_a_kernel_that_prefetches_if_it_may(fields, config, kernel):
    spec = nk.AttentionSpec(128, dtype="fp16", heads=8, seq_q=1, **{"page_size": 16} | fields)
    q, pool = np.zeros((2, 8, 1, 128), "f2"), np.zeros((5, 2, spec.page_size, 128), "f2")
    cache = PAGED | {"k": pool, "v": pool, "page_table": np.zeros((2, 4096), "i4")}
    config = nk.AttentionConfig(**config)
    plan, attend, *_ = steps_of(spec, config=config, q=q, **cache)
    assert plan.variant.name == "nk_split_kv_plan"
    assert attend.variant.name.startswith(f"nk_attention_{kernel}_")
    assert attend.variant in spec._variants(HOPPER, config)


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize("head_dim", [1, 100, 128, 512])
@given(card=cards)
@settings(max_examples=5)
def test_a_pool_is_never_copied(card, head_dim, queries):
    q, room = np.zeros((2, 2, queries, head_dim), "f2"), np.zeros((5, 2, 480, head_dim, 2), "f2")
    spec, paged = nk.AttentionSpec(head_dim, dtype="fp16", page_size=480), dict(PAGED)
    for pool in (room[..., 0], room[..., 0].copy()):
        steps = steps_of(spec, card, q=q, **paged | {"k": pool, "v": pool})
        assert {x.variant for x in steps} <= set(spec._variants(usual_card(card), None))
        assert not [
            x for x in steps if getattr(x.arguments.get("source"), "buffer", 0) in ("k", "v")
        ]


@given(size=st.integers(1, 2**28), key=st.integers(0, 2**28 - 1))
def test_a_keys_page_is_found_exactly(size, key):
    found = _page_arguments(host.describe("table", TABLE), size)
    assert found["page_reciprocal"] < 2**32
    for each in (key, max(key // size * size - 1, 0), 2**28 - 1):
        assert (each << 4) * found["page_reciprocal"] >> 32 >> found["page_shift"] == each // size


def test_only_a_view_of_the_keys_makes_a_call_latent():
    q, k = np.zeros((1, 16, 1, 576), "f2"), np.zeros((1, 1, 64, 576), "f2")

    def implied(v):
        tensors = host.describe_all({"q": q, "k": k, "v": v})
        return [spec.latent for spec in nk.AttentionSpec._implied(tensors, Options())]

    assert implied(k[..., :512]) == [True, False]
    for other in (k.copy()[..., :512], k[..., 64:], k[..., :500], k.reshape(-1)[: 64 * 512]):
        assert implied(other.reshape(1, 1, 64, -1)) == [False]
    with pytest.raises(nk.SpecError, match="v is not a view of k"):
        nk.Plan(replace(LATENT, dtype="fp16", causal=False))(q, k, k[..., 64:])


@given(card=cards, batch=st.integers(1, 600), pages=st.integers(1, 999), tokens=st.integers(1, 99))
@pytest.mark.parametrize("heads", [4, 64])
def test_invariant_tiles_and_splits_follow_from_the_layer_alone(heads, card, batch, pages, tokens):
    spec = nk.AttentionSpec(64, dtype="fp16", packed=True, page_size=16, batch_invariant=True)

    def last_launch(batch, pages, tokens):
        """Its kernel, and the most splits of a sequence that fills the table."""
        q, offsets = np.zeros((tokens, heads, 64), "f2"), np.zeros(batch + 1, "i4")
        cache = {"k": POOL, "v": POOL, "page_table": np.zeros((batch, pages), "i4")}
        steps = steps_of(spec, card, q=q, offsets_q=offsets, seq_len_kv=offsets[1:], **cache)
        *_, before, last = None, *(x for x in steps if "combine" not in x.variant.name)
        if last.arguments["plan"] is None:
            return last.variant, last.blocks[0]
        limit = before.arguments["fixed_limit"] * last.variant.traits.tile[1]
        return last.variant, min(-(-16 * pages // limit), before.arguments["max_splits"])

    assert last_launch(batch, pages, tokens) == last_launch(1, pages, 1)


def test_batch_invariance_refuses_what_would_break_it():
    with pytest.raises(nk.UnsupportedError, match="place in the batch"):
        nk.AttentionSpec(64, dropout=True, batch_invariant=True)
    spec = nk.AttentionSpec(64, batch_invariant=True)
    with pytest.raises(nk.SpecError, match="fixes the tile"):
        nk.build(spec, "sm_90a", nk.AttentionConfig(tile=(64, 64)))


def test_scratch_memory_does_not_grow_with_the_pool():
    spec = nk.AttentionSpec(128, dtype_kv="e4m3", page_size=16, batch=256, seq_q=1, seq_kv=2**17)
    assert nk.notes(spec, target="sm_90a").workspace_bytes < 2**20


TOKENS, POOL = np.zeros((9, 2, 64), "f2"), np.zeros((5, 2, 16, 64), "f2")
ENDS, TABLE = np.int32([0, 4, 9]), np.zeros((2, 3), "i4")
PAGED = {"k": POOL, "v": POOL, "page_table": TABLE, "seq_len_kv": ENDS[1:]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets_q": None}, "offsets_q is None"),
        ({"offsets_q": ENDS.astype("i8")}, "Give int32"),
        ({"offsets_kv": ENDS[1:]}, r"offsets_kv is int32 of shape \(2,\)"),
        ({"k": TOKENS[1:], "v": TOKENS[1:]}, "Give offsets_kv"),
        ({"q": TOKENS[None]}, "tokens, heads, head size"),
        ({"causal": True}, "paged or packed, so the diagonal is ambiguous"),
        ({"max_len_q": -1}, "max_len_q"),
        (PAGED | {"offsets_kv": ENDS}, "both given"),
        (PAGED | {"seq_len_kv": None}, "without seq_len_kv"),
        (PAGED | {"page_table": TABLE[:1]}, r"Give int32 of shape \(2, "),
        (PAGED | {"v": POOL[1:]}, "number of pages"),
    ],
)
def test_refusals(changes, message):
    arguments = {"q": TOKENS, "k": TOKENS, "v": TOKENS, "offsets_q": ENDS} | changes
    with pytest.raises(nk.SpecError, match=message):
        nk.attention_varlen(**arguments)


def test_a_plan_refuses_another_layout():
    spec = nk.AttentionSpec(64, dtype="fp16", packed=True)
    with pytest.raises(nk.SpecError, match="page_size"):
        nk.Plan(spec)(TOKENS, offsets_q=ENDS, **PAGED)
    with pytest.raises(nk.SpecError, match="packed"):
        nk.Plan(replace(spec, packed=False))(TOKENS, TOKENS, TOKENS, ENDS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"o2": TOKENS[1:]}, "Make them alike"),
        ({"stats2": np.zeros((9, 2), "f4")}, r"Give fp32 of shape \(2, 9\)"),
        ({"out": TOKENS}, "two results"),
    ],
)
def test_merge_refusals(changes, message):
    stats = np.zeros((2, 9), "f4")
    with pytest.raises(nk.SpecError, match=message):
        nk.merge_attention(
            **{"o1": TOKENS, "stats1": stats, "o2": TOKENS, "stats2": stats} | changes
        )
