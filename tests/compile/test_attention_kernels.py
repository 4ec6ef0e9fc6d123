"""What ptxas and the PTX say of the kernels."""

import pytest

import nvrtc_kernels as nk
from tests.compile.test_gemm_kernels import assert_fast_hopper_kernel
from tests.support.attention_calls import DOCUMENTS

PLAIN_256 = nk.AttentionSpec(256, causal=True)


@pytest.mark.parametrize(
    "spec",
    [
        nk.AttentionSpec(64),
        nk.AttentionSpec(64, dtype="fp16", causal=True, window=True),
        nk.AttentionSpec(64, window=True),
        nk.AttentionSpec(128),
        nk.AttentionSpec(128, dtype="fp16", causal=True),
        nk.AttentionSpec(128, causal=True, window=True),
        nk.AttentionSpec(128, causal=True, bias="bf16"),
        nk.AttentionSpec(192, head_dim_v=128, causal=True),
        PLAIN_256,
        nk.AttentionSpec(256, out_dtype="fp32", bias="fp32"),
        nk.AttentionSpec(40, head_dim_v=72, window=True, bias="fp16"),
        nk.AttentionSpec(128, out_dtype="fp32"),
        nk.AttentionSpec(128, dtype="e4m3", causal=True),
        nk.AttentionSpec(128, dtype="e4m3", window=True),
        nk.AttentionSpec(256, dtype="e4m3"),
        nk.AttentionSpec(256, dtype="e4m3", out_dtype="e4m3", precision="fast"),
        nk.AttentionSpec(128, dtype_kv="e4m3", causal=True),
        nk.AttentionSpec(128, causal=True, softcap=True, sinks="bf16"),
        nk.AttentionSpec(128, causal=True, alibi_slopes="fp32"),
        nk.AttentionSpec(128, mask="0 <= i - j <= width", inputs={"width": int}),
        nk.AttentionSpec(128, causal=True, **DOCUMENTS),
        nk.AttentionSpec(128, causal=True, packed=True, page_size=16),
        nk.AttentionSpec(128, causal=True, page_size=1, dtype_kv="e4m3"),
    ],
    ids=lambda spec: str(spec._table()),
)
def test_default_kernels_use_wgmma_and_tma_and_do_not_spill(spec):
    kernels = [each for each in nk.build(spec, "sm_90a") if each.name.startswith("nk_attention")]
    planned = [each for each in kernels if "_split_kv" in each.name]
    assert 1 <= len(planned) <= 2
    assert len(kernels) - len(planned) <= 4
    for kernel in kernels:
        # There the sums alone take half of the registers, and no smaller tile is left.
        is_crowded = kernel in planned and spec.head_dim_v == 256 and spec != PLAIN_256
        assert_fast_hopper_kernel(kernel, most_spill_bytes=96 * is_crowded)


def test_masks_and_scores_are_printed_into_the_source():
    plain = nk.build(nk.AttentionSpec(128), "sm_90a")[0].source
    staged, *others = nk.build(nk.AttentionSpec(128, causal=True, bias="bf16"), "sm_90a")
    direct = next(kernel for kernel in others if "_direct" in kernel.name)
    assert "at.delta" not in plain
    assert "j < nk::minimum(at.len_kv, (i + at.delta) + 1)" in staged.source
    assert "s = s + staged;" in staged.source
    assert "nk::element<float>(p.bias" in direct.source


def test_a_bias_that_no_tile_has_room_to_stage_is_read_directly():
    spec = nk.AttentionSpec(256, bias="bf16", mask_tensor=True, seq_q=304)
    assert "_direct_mask" in nk.build(spec, "sm_90a")[0].name
