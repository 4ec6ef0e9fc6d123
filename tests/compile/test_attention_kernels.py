"""What ptxas and the PTX say of the kernels."""

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER, parse_target
from nvrtc_kernels.jit.cache import get_kernel
from nvrtc_kernels.jit.render import render
from tests.compile.test_gemm_kernels import assert_fast_hopper_kernel
from tests.support.attention_calls import DOCUMENTS

PLAIN_256 = nk.AttentionSpec(256, causal=True)


@pytest.mark.parametrize(
    "spec",
    [
        nk.AttentionSpec(64),
        nk.AttentionSpec(64, dtype="fp16", causal=True, window=True),
        nk.AttentionSpec(64, window=True),
        nk.AttentionSpec(64, causal=True, sinks="bf16"),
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
        nk.AttentionSpec(512, causal=True),
        nk.AttentionSpec(576, head_dim_v=512, latent=True, dtype_kv="e4m3", page_size=64),
        nk.AttentionSpec(576, head_dim_v=512, latent=True, batch_invariant=True),
    ],
    ids=lambda spec: str(spec._table()),
)
def test_default_kernels_use_wgmma_and_tma_and_do_not_spill(spec, sweep):
    main = [x for x in spec._variants(HOPPER, None) if x.name.startswith("nk_attention_sm90")]
    split_kv = [x for x in main if x.traits.operands.is_split_kv]
    assert 1 <= len(split_kv) <= (4 if spec.page_size else 2)
    assert len(main) - len(split_kv) <= 4
    for variant, kernel in sweep(spec, HOPPER).items():
        # There the accumulators alone take half of the registers, and no smaller tile is left.
        is_crowded = variant in split_kv and spec.head_dim_v == 256 and spec != PLAIN_256
        if variant in main:
            assert_fast_hopper_kernel(kernel, most_spill_bytes=96 * is_crowded)
        else:
            assert kernel.spill_bytes == 0


def sources(spec):
    return [render(x, HOPPER.name) for x in spec._variants(HOPPER, None)]


def test_masks_and_scores_are_printed_into_the_source():
    plain, *_ = sources(nk.AttentionSpec(128))
    staged, *others = sources(nk.AttentionSpec(128, causal=True, bias="bf16"))
    direct = next(kernel for kernel in others if "_direct" in kernel.name)
    assert "at.delta" not in plain.source
    assert "j < nk::minimum(at.len_kv, (i + at.delta) + 1)" in staged.source
    assert "s = s + staged;" in staged.source
    assert "nk::element<float>(p.bias" in direct.source


def test_a_bias_that_no_tile_has_room_to_stage_is_read_directly():
    spec = nk.AttentionSpec(256, bias="bf16", mask_tensor=True, seq_q=304)
    assert "_direct_bf16" in get_kernel(sources(spec)[0]).name


@pytest.mark.parametrize(
    "spec",
    [
        nk.AttentionBackwardSpec(64),
        nk.AttentionBackwardSpec(128, dtype="fp16", causal=True, packed=True),
        nk.AttentionBackwardSpec(128, causal=True, dropout=True),
        nk.AttentionBackwardSpec(128, window=True, softcap=True, **DOCUMENTS),
        nk.AttentionBackwardSpec(192, head_dim_v=128, causal=True),
        nk.AttentionBackwardSpec(256),
    ],
    ids=lambda spec: str(spec._table()),
)
def test_backward_kernels_use_wgmma_and_tma_and_do_not_spill(spec, sweep):
    for variant, kernel in sweep(spec, HOPPER).items():
        # S and dP of 128 queries leave no register to spare, and NVRTC 12.8 needs one more.
        is_crowded = spec.head_dim == 64 and kernel.nvrtc_version < (12, 9)
        if variant.family == "hopper":
            assert_fast_hopper_kernel(kernel, most_spill_bytes=4 * is_crowded)


@pytest.mark.parametrize("target", ["sm_86", "sm_120"])
def test_the_widest_backward_pass_fits_the_smallest_gpus(target, sweep):
    target = parse_target(target)
    for variant, kernel in sweep(nk.AttentionBackwardSpec(256, causal=True), target).items():
        assert variant.shared_bytes <= target.shared_bytes
        assert kernel.spill_bytes == 0
