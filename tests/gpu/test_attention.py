import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.ops.quantize.reference import data_of
from nvrtc_kernels.runtime.arrays import host
from tests.gpu.test_gemm import assert_passes
from tests.support.attention_calls import attention_calls
from tests.support.mirrors import Mirror

RESULTS = ("out", "stats", "amax")
HEAD_SIZES = [(64, 64), (128, 128), (256, 256), (192, 128), (8, 8), (40, 72), (96, 96), (80, 160)]
HEAD_SIZES += [(136, 24), (248, 200), (32, 256)]
SPECS = [
    nk.AttentionSpec(
        HEAD_SIZES[i % 11][0],
        head_dim_v=HEAD_SIZES[i % 11][1],
        dtype=("bf16", "fp16")[i // 4 % 2],
        out_dtype=(None, None, None, None, "fp32", None, "bf16")[i % 7],
        causal=bool(i & 1),
        window=bool(i & 2),
        bias=(None, "bf16", None, "fp32", None, None, "fp16", None, None)[i % 9],
    )
    for i in range(33)
]


@pytest.fixture
def normal(torch):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def random_operands(seq_q, seq_kv, head_dim=64):
    rng = np.random.default_rng(0)
    shapes = [(1, 1, length, head_dim) for length in (seq_q, seq_kv, seq_kv)]
    return [rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in shapes]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: str(spec._table()))
@settings(max_examples=16, phases=[Phase.generate])
@given(data=st.data())
def test_random_problems(device, spec, data):
    run_a_random_problem(device, spec, data)


def run_a_random_problem(device, spec, data, decoding=False):
    call = data.draw(attention_calls(spec, 520, decoding))
    mirrors = {}
    arrays = call.arguments(lambda x: mirrors.setdefault(id(x), Mirror(x, device)).array)
    arrays |= {name: host.to_device(values, device) for name, values in call.lengths.items()}
    out = tuple(map(arrays.pop, RESULTS))
    config = data.draw(
        st.sampled_from([None] if spec.bias or spec.inputs or decoding else nk.candidates(spec)[:2])
    )
    options = {"return_stats": True, "return_amax": True, "precision": spec.precision}
    options |= {"score": spec.score} | ({"mask": spec.mask} if spec.mask else {})
    o, *rest = nk.attention(**arrays, **call.options, **options, out=out, config=config)
    assert (data_of(o), *rest) == (data_of(out[0]), *out[1:])
    for name in RESULTS:
        mirrors[id(call.operands[name])].copy_back()
    call.assert_done()


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(
    ("fields", "padded"),
    [({}, False), ({"causal": True}, True), ({"window": True, "bias": "bf16"}, True)],
    ids=str,
)
def test_many_tiles_for_each_block(head_dim, fields, padded):
    spec = nk.AttentionSpec(head_dim, batch=5, heads=16, seq_q=600, seq_kv=664, **fields)
    for config in nk.candidates(spec)[:2]:
        assert_passes(spec, config, padded=padded)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [49, 300])
def test_many_short_sequences_of_small_heads(length, causal):
    spec = nk.AttentionSpec(32, batch=150, heads=8, seq_q=length, seq_kv=length, causal=causal)
    assert_passes(spec, padded=causal)


def test_many_tiles_of_a_single_step():
    assert_passes(nk.AttentionSpec(64, batch=70_000, heads=1, seq_q=2, seq_kv=3), padded=True)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("tile", "stages"),
    [((64, 32), 2), ((64, 192), 3), ((128, 176), None), ((128, 48), 7), ((192, 64), 2)],
)
def test_configs(tile, stages):
    spec = nk.AttentionSpec(128, causal=True, batch=4, heads=20, seq_q=400, seq_kv=700)
    assert_passes(spec, nk.AttentionConfig(tile=tile, stages=stages), padded=True)


def test_a_long_sequence():
    assert_passes(nk.AttentionSpec(128, dtype="fp16", batch=1, heads=1, seq_q=70, seq_kv=100_000))


def test_offsets_past_two_to_the_31(torch, normal):
    q, (k, v) = normal(1, 1, 2**24 + 200, 128), normal(2, 1, 1, 16, 128)
    assert torch.equal(nk.attention(q, k, v)[:, :, -200:], nk.attention(q[:, :, -200:], k, v))


def test_a_thousand_reruns_give_the_same_bits(torch, normal):
    q, k, v = normal(3, 4, 16, 700, 128)
    lengths = torch.tensor([700, 33, 512, 300], device="cuda")

    def run():
        options = {"seq_len_q": lengths, "seq_len_kv": lengths, "return_stats": True}
        return nk.attention(q, k, v, causal=True, **options)

    first = run()
    assert all(all(map(torch.equal, run(), first)) for _ in range(1000))


def test_packed_qkv_is_used_in_place_and_the_result_follows_q(torch, normal):
    q, k, v = normal(2, 300, 3, 4, 64).permute(2, 0, 3, 1, 4)
    launch = nk.Plan(nk.AttentionSpec(64)).bind(q, k, v)
    assert launch.workspace_bytes == 0
    assert launch().transpose(1, 2).is_contiguous()
    assert torch.equal(launch(), nk.attention(q.contiguous(), k.contiguous(), v.contiguous()))


def test_stats_may_be_given_as_a_column(torch, normal):
    q, column = normal(2, 3, 70, 64), torch.empty(2, 3, 70, 1, device="cuda")
    _, stats = nk.attention(q, q, q, return_stats=True)
    assert nk.attention(q, q, q, return_stats=True, out=(None, column))[1] is column
    assert torch.equal(column[..., 0], stats)


def test_a_given_scale_does_not_outlast_its_call(torch, normal):
    q = normal(1, 1, 70, 64)
    default, given = nk.attention(q, q, q), nk.attention(q, q, q, scale=0.01)
    assert not torch.equal(given, default)
    assert torch.equal(nk.attention(q, q, q), default)
    assert torch.equal(nk.attention(q, q, q, scale=0.125), default)


def test_lengths_scales_and_widths_compile_nothing(normal):
    q = normal(1, 2, 256, 64)
    for x in (q, q[:, :, :1]):  # the second gets the decode kernel
        nk.attention(x, x, x, window=(1, 1))
    before = nk.stats()
    for n in range(1, 201):
        nk.attention(*[q[:, :, :n]] * 3, scale=1 / n, window=(n, None))
    assert nk.stats() == before


def test_rows_masked_by_a_bias_are_empty():
    bias = np.zeros((8, 8), "float32")
    bias[4:] = -np.inf
    operands = random_operands(8, 8)
    o, stats = nk.attention(*operands, bias=bias, return_stats=True)
    assert (o[0, 0, 4:] == 0).all()
    assert (stats[0, 0, 4:] == -np.inf).all()
    np.testing.assert_allclose(
        *(x[0, 0, :4].astype("f4") for x in (o, nk.attention(*operands))), atol=0.01
    )


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_a_bias_of_the_lowest_finite_value_is_not_a_mask(dtype):
    q, k, v = random_operands(2, 304)
    bias = np.full((2, 304), ml_dtypes.finfo(dtype).min, dtype)
    bias[1, 200] = 0
    o = nk.attention(q, k, v, bias=bias)[0, 0].astype("f4")
    np.testing.assert_allclose(o[0], v[0, 0].astype("f4").mean(0), atol=1e-3)
    np.testing.assert_array_equal(o[1], v[0, 0, 200])


@pytest.mark.parametrize("length", [32, 48, 96])
def test_nan_past_the_length_changes_no_bit(length):
    q, k, v = random_operands(128, 128)
    results = []
    for filler in (0, np.nan):
        k[:, :, length:] = v[:, :, length:] = filler
        results.append(nk.attention(q, k, v, seq_len_kv=np.array([length])))
    assert np.isfinite(results[0]).all()
    assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize("size", [1, 2**40])
@pytest.mark.parametrize("key", [0, 299])
def test_hugely_negative_scores_still_pick_their_key(key, size):
    q, k, v = random_operands(4, 300)
    q[...], k[...], k[0, 0, key] = size, -1000, -900
    assert (nk.attention(q, k, v) == v[0, 0, key]).all()


@pytest.mark.parametrize("level", [-400, -3, 400])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_scores_may_leap_in_any_tile_of_keys(torch, normal, head_dim, level):
    """Most steps do not look for their largest score."""
    q, (k, v) = normal(1, 48, 768, head_dim), normal(2, 1, 48, 4096, head_dim)
    q[..., 0], k[..., 0] = 1, level
    for head in range(48):
        k[0, head, 85 * head, 0] += 120
    wanted = (q.double() @ k.double().mT).softmax(-1) @ v.double()
    for config in nk.candidates(nk.AttentionSpec(head_dim, batch=1, heads=48, seq_q=768))[:3]:
        o = nk.attention(q, k, v, scale=1, config=config)
        torch.testing.assert_close(o.double(), wanted, atol=2**-6, rtol=2**-7)


@pytest.mark.parametrize(
    ("dtype", "level", "leap"),
    [
        *[("bfloat16", *x) for x in ((-400, 120), (400, 120), (-3, 120), (-3, 24), (2048, 32))],
        *[("float16", *x) for x in ((-3, 120), (0, 12), (400, 8))],
    ],
)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_scores_may_leap_in_only_some_rows(torch, normal, head_dim, dtype, level, leap):
    q, (k, v) = normal(1, 48, 768, head_dim) / 4, normal(2, 1, 48, 4096, head_dim)
    q[..., 0], q[..., 1], k[..., 0], k[..., 1] = 1, 0, level, 0
    for head in range(48):
        q[0, head, head :: 1 + 5 * head, 1], k[0, head, 85 * head, 1] = 1, leap
    q, k, v = (x.to(getattr(torch, dtype)) for x in (q, k, v))
    wanted = (q.double() @ k.double().mT).softmax(-1) @ v.double()
    spec = nk.AttentionSpec(head_dim, batch=1, heads=48, seq_q=768, dtype=dtype)
    for config in nk.candidates(spec)[:3]:
        o = nk.attention(q, k, v, scale=1, config=config)
        torch.testing.assert_close(o.double(), wanted, atol=2**-6, rtol=2**-7)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_leap_in_one_row_changes_no_bit_of_the_others(torch, normal, dtype):
    q, k, v = normal(3, 1, 40, 2048, 64).to(getattr(torch, dtype))
    q[..., 0], k[..., 0] = 0, 0
    k[:, :, 700, 0] = 1000
    wanted = nk.attention(q, k, v, out_dtype="fp32")
    q[:, :, ::100, 0] = 1
    o, is_calm = nk.attention(q, k, v, out_dtype="fp32"), q[..., 0] == 0
    assert torch.equal(o[is_calm], wanted[is_calm])
    torch.testing.assert_close(o[:, :, 0], v[:, :, 700].float(), atol=0, rtol=2**-7)


def test_bottom_right_with_more_queries_than_keys():
    q, k, v = random_operands(5, 2)
    o, stats = nk.attention(q, k, v, causal=True, align="bottom_right", return_stats=True)
    assert (o[0, 0, :3] == 0).all()
    assert (stats[0, 0, :3] == -np.inf).all()
    assert (o[0, 0, 3] == v[0, 0, 0]).all()


def test_one_query_sees_one_key_or_all_of_them():
    q, k, v = random_operands(1, 8)
    assert (nk.attention(q, k, v, causal=True, align="top_left") == v[0, 0, 0]).all()
    assert (nk.attention(q, k, v, causal=True, align="bottom_right") == nk.attention(q, k, v)).all()


def test_lengths_out_of_range_are_clamped():
    q, k, v = random_operands(70, 70)
    huge, negative = np.array([2**32 + 5]), np.array([-(2**32) + 5])
    whole = nk.attention(q, k, v, seq_len_q=huge, seq_len_kv=huge, start_kv=negative)
    assert (whole == nk.attention(q, k, v)).all()
    assert (nk.attention(q, k, v, seq_len_kv=negative) == 0).all()


def test_empty_problems():
    assert nk.attention(*random_operands(0, 8)).shape == (1, 1, 0, 64)
    o, stats = nk.attention(*random_operands(3, 0), return_stats=True)
    assert (o == 0).all()
    assert (stats == -np.inf).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "align": "top_left", "scale": 0.123},
        {"causal": True, "align": "bottom_right", "padded": True},
        {"causal": True, "align": "top_left", "window": (100, None)},
        {"padded": True, "biased": True},
    ],
    ids=str,
)
def test_agrees_with_cudnn(torch, normal, options):
    pytest.importorskip("cudnn")
    from nvrtc_kernels.testbed.bench.cudnn_peer import cudnn_attention

    operands = normal(2, 8, 384, 128), normal(2, 2, 512, 128), normal(2, 4, 512, 128)
    options = {**options, "return_stats": True}
    if options.pop("padded", False):
        lengths = torch.tensor([[384, 77], [500, 130]], dtype=torch.int32, device="cuda")
        options |= {"seq_len_q": lengths[0], "seq_len_kv": lengths[1].clone()}
    if options.pop("biased", False):
        options["bias"] = normal(1, 8, 384, 512)
    o, stats = nk.attention(*operands, **options)
    their_o, their_stats = cudnn_attention(*operands, **options)()
    assert ((o - their_o).abs().amax(-1) <= 2**-6 * their_o.abs().amax(-1)).all()
    torch.testing.assert_close(stats, their_stats, atol=2e-3, rtol=1e-3)
