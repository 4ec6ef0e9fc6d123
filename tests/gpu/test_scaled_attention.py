import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.ops.attention.reference import attention_reference
from nvrtc_kernels.ops.quantize.reference import tiled_offsets
from nvrtc_kernels.ops.quantize.samples import with_scales
from nvrtc_kernels.testbed.compare import compare
from tests.gpu.test_attention import HEAD_SIZES, RESULTS, run_a_random_problem
from tests.gpu.test_gemm import assert_passes

E4M3, BF16 = ml_dtypes.float8_e4m3fn, np.dtype(ml_dtypes.bfloat16)
KINDS = [
    {"dtype": "e4m3"},
    {"dtype": "e4m3", "mx": True},
    {"dtype": "e4m3", "precision": "fast", "out_dtype": "e4m3"},
    {"dtype": "fp16", "dtype_kv": "e4m3"},
    {"dtype": "e4m3", "dtype_kv": "e5m2", "out_dtype": "fp32"},
    {"dtype": "e5m2", "out_dtype": "fp16"},
    {"dtype_kv": "e5m2", "mx": True, "out_dtype": "e5m2"},
]
SPECS = [
    nk.AttentionSpec(
        HEAD_SIZES[i % 11][0],
        head_dim_v=HEAD_SIZES[i % 11][1],
        causal=bool(i & 1),
        window=bool(i & 2),
        bias=(None, None, "bf16", None, None, None, None, None, "fp32")[i % 9],
        **KINDS[i % 7],
    )
    for i in range(22)
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: str(spec._table()))
@settings(max_examples=12, phases=[Phase.generate])
@given(data=st.data())
def test_random_problems(device, spec, data):
    run_a_random_problem(device, spec, data)


@pytest.mark.parametrize("kind", KINDS[:4], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_many_tiles_for_each_block(kind, causal):
    spec = nk.AttentionSpec(128, batch=5, heads=16, seq_q=600, seq_kv=664, causal=causal, **kind)
    for config in nk.candidates(spec)[:2]:
        assert_passes(spec, config, padded=causal)


@pytest.mark.hopper
@pytest.mark.parametrize(("tile", "stages"), [((64, 32), 2), ((128, 256), None), ((192, 96), 3)])
def test_other_tiles(tile, stages):
    spec = nk.AttentionSpec(128, dtype="e4m3", window=True, batch=3, heads=8, seq_q=900, seq_kv=777)
    assert_passes(spec, nk.AttentionConfig(tile=tile, stages=stages), padded=True)


def test_the_error_does_not_grow_with_the_keys():
    assert_passes(nk.AttentionSpec(128, dtype="e4m3", batch=1, heads=1, seq_q=64, seq_kv=65_536))


@pytest.mark.parametrize(("length", "size"), [(512, 128), (200, 64), (200, 192), (200, 256)])
def test_mxfp8_views_of_a_packed_buffer(torch, length, size):
    rng, operands = np.random.default_rng(0), {}
    packed = rng.standard_normal((2, length, 3, 2, size)).astype(E4M3)
    on_device = torch.from_numpy(packed.view(np.uint8)).cuda().view(torch.float8_e4m3fn)
    arguments = {"scale": 0.123, "return_stats": True, "return_amax": True}
    for i, (name, scheme, octaves) in enumerate(
        [("q", "1x32", 3), ("k", "1x32", 3), ("v", "32x1", 20)]
    ):
        scaled = with_scales(rng, packed[:, :, i].swapaxes(1, 2), scheme, octaves, layout="128x4")
        scale = torch.from_numpy(scaled.scale.view(np.uint8)).cuda().view(2, 2, -1)
        operands[name] = nk.Scaled(on_device[:, :, i].transpose(1, 2), scale, scaled.block, "128x4")
        arguments[name] = scaled
    results = nk.attention(**arguments | operands, causal=True)

    assert results[0].dtype == torch.bfloat16
    assert results[0].transpose(1, 2).is_contiguous()
    references = attention_reference(BF16, causal=True, **arguments)
    for name, result in zip(RESULTS, results, strict=True):
        comparison = compare(name, result.float().cpu().numpy(), references[name])
        assert comparison.passed, comparison.faults()


def test_a_nan_scale_shows_only_where_its_block_is_used():
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, 1, 128, 64)).astype(BF16)
    k, v = nk.quantize(k, block=(1, 32)), nk.quantize(v, block=(32, 1), layout="128x4")
    lengths, offsets = np.int32([70]), tiled_offsets((1, 1, 4, 64), (32, 1))[0][0, 0]
    clean = nk.attention(q, k, v, seq_len_kv=lengths)
    k.scale[:, :, 70:] = v.scale[offsets[3]] = v.scale[offsets[2, 5]] = np.nan
    o = nk.attention(q, k, v, seq_len_kv=lengths)
    clean[..., 5] = np.nan
    np.testing.assert_array_equal(o.astype(np.float32), clean.astype(np.float32))


@pytest.mark.parametrize("peak", [0, 8191])
def test_small_weights_do_not_vanish(peak):
    q, k = np.zeros((1, 1, 1, 128), E4M3), np.zeros((1, 1, 8192, 128), E4M3)
    q[..., 0], k[0, 0, peak, 0] = 1, 8
    o = nk.attention(q, k, np.ones_like(k), scale=1.0, out_dtype="fp32")
    np.testing.assert_allclose(o, 1, rtol=0.02)


def test_amax_starts_afresh_on_every_replay(torch, make_graph):
    x = torch.randn(3, 2, 4, 300, 128, device="cuda", dtype=torch.bfloat16)
    q, k, v = (nk.quantize(each, per="head") for each in x)
    out = nk.Scaled(torch.empty_like(q.data), torch.tensor(0.01, device="cuda"))
    amax = torch.full((1, 1, 1, 1), 1e9, device="cuda")
    plan = nk.Plan(nk.AttentionSpec(128, dtype="e4m3", out_dtype="e4m3", precision="fast"))
    graph = make_graph(plan.bind(q, k, v, return_amax=True, out=(out, amax)))
    for _ in range(2):
        v.scale.mul_(0.25)
        graph.launch()
        assert amax.item() == pytest.approx(nk.dequantize(out, "fp32").abs().max().item(), rel=0.07)
    graph.destroy()


def test_amax_of_no_queries_is_zero():
    q, k = np.ones((1, 1, 0, 64), BF16), np.ones((1, 1, 8, 64), BF16)
    assert nk.attention(q, k, k, return_amax=True, out=(None, np.full((), 9, np.float32)))[1] == 0


def test_the_same_bits_every_time(torch):
    x = torch.randn(3, 4, 16, 1500, 128, device="cuda", dtype=torch.bfloat16)
    operands = [nk.quantize(each) for each in x]
    first = nk.attention(*operands, causal=True)
    assert all(torch.equal(nk.attention(*operands, causal=True), first) for _ in range(200))


@pytest.mark.parametrize("precision", ["accurate", "fast"])
def test_scores_far_from_zero_give_the_same_result(torch, precision):
    torch.manual_seed(0)
    q, k, v = (nk.quantize(x) for x in torch.randn(3, 2, 2, 700, 128, device="cuda"))
    # Every third row sees nothing until the third tile of keys.
    options = {"score": "s + shift * (i % 5 - 2)", "mask": "i % 3 > 0 or j > 300"}
    options |= {"precision": precision, "out_dtype": "fp32", "return_stats": True}
    near, far = (nk.attention(q, k, v, inputs={"shift": x}, **options) for x in (0.0, 2048.0))
    shifts = 2048 * (torch.arange(700, device="cuda") % 5 - 2)
    assert (far[0] - near[0]).norm() < 0.02 * near[0].norm()
    torch.testing.assert_close(far[1] - shifts, near[1], atol=2e-3, rtol=0)
