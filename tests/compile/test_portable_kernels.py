"""What ptxas and the PTX say of the portable kernels, on each target."""

import re

import pytest

import nvrtc_kernels as nk
from tests.support.attention_calls import DOCUMENTS
from tests.support.cards import PORTABLE_TARGETS, likeliest

CUBIN_TARGETS = [target for target in PORTABLE_TARGETS if target.name.startswith("sm_")]

BF16_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
FP16_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"


def assert_fits(kernel, variant, target):
    static = sum(map(int, re.findall(r"(\d+) bytes smem", kernel.log)))
    assert kernel.cubin.startswith(b"\x7fELF")
    assert (variant.shared_bytes + static) * variant.blocks_per_sm <= target.shared_bytes
    assert "bytes spill stores" in kernel.log
    assert kernel.spill_bytes == 0, kernel.name
    assert ("griddepcontrol" in kernel.ptx) == target.has_clusters


def on_every_target(cases):
    """The sample has each case on one target, and takes the targets in rotation."""
    for i, (spec, *rest) in enumerate(cases):
        for j, target in enumerate(CUBIN_TARGETS):
            marks = [pytest.mark.slow] * (i % len(CUBIN_TARGETS) != j)
            yield pytest.param(
                spec, *rest, target, id=f"{spec._summary()}-{target.name}", marks=marks
            )


def main_ptx(spec, target):
    kernel = likeliest(spec, target)
    assert_fits(kernel, spec._variants(target, None)[0], target)
    assert "cp.async.cg" in kernel.ptx
    return kernel.ptx


SPECS = [nk.GemmSpec(), nk.AttentionSpec(128, causal=True), nk.QuantizeSpec(), nk.DequantizeSpec()]
SPECS += [
    nk.PackWeightsSpec(weights="gptq", ordered=True),
    nk.UnpackWeightsSpec(weights="awq"),
    nk.QuantizeWeightsSpec(weights="nvfp4"),
    nk.DequantizeWeightsSpec(weights="int8", ordered=True),
]


@pytest.mark.parametrize(("spec", "target"), list(on_every_target(zip(SPECS))))
def test_all_of_a_specs_kernels_fit(spec, target):
    kernels = nk.build(spec, target.name)
    for kernel, variant in zip(kernels, spec._variants(target, None), strict=True):
        assert_fits(kernel, variant, target)


OTHERS = [
    (nk.GemmSpec(layout_a="col", layout_b="row", dtype="fp16"), "x4.trans"),
    (nk.GemmSpec(epilogue="silu(acc0) * acc1", out_dtype="e4m3"), BF16_MMA),
    (nk.GemmSpec(dtype="int8"), "m16n8k32.row.col.s32.s8.s8.s32"),
    (nk.GemmSpec(dtype="fp32", precision="tf32"), "m16n8k8.row.col.f32.tf32.tf32.f32"),
    (nk.GemmSpec(dtype="fp32"), "fma.rn.f32"),
    (nk.GemmSpec(dtype="fp64"), "m8n8k4.row.col.f64.f64.f64.f64"),
    (nk.GroupedGemmSpec(), BF16_MMA),
    (nk.GemmSpec(16, weights="int4"), BF16_MMA),
    (nk.GemmSpec(256, weights="gptq", dtype="fp16", epilogue="silu(acc0) * acc1"), FP16_MMA),
    (nk.GemmSpec(256, weights="nvfp4"), BF16_MMA),
    (nk.GemmSpec(64, dtype_b="e4m3", scale_b="128x128"), BF16_MMA),
    (nk.GroupedGemmSpec(weights="mxfp4"), BF16_MMA),
    (nk.AttentionSpec(64, dtype="fp16", window=True, bias="fp16"), FP16_MMA),
    (nk.AttentionSpec(128, causal=True, softcap=True, **DOCUMENTS), BF16_MMA),
    (nk.AttentionSpec(128, causal=True, packed=True, page_size=16), BF16_MMA),
    (nk.AttentionSpec(128, dtype="e4m3", page_size=1, seq_q=1), FP16_MMA),
    (nk.AttentionSpec(256, causal=True), BF16_MMA),
    (nk.AttentionSpec(576, head_dim_v=512, causal=True), BF16_MMA),
]


@pytest.mark.parametrize(("spec", "instruction", "target"), list(on_every_target(OTHERS)))
def test_other_kernels_fit_and_use_the_right_mma(spec, instruction, target):
    assert instruction in main_ptx(spec, target)


@pytest.mark.parametrize("target", CUBIN_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("scales", [("row", "column"), ("1x128", "128x128")], ids=str)
def test_fp8_is_widened_only_where_there_is_no_mma_for_it(scales, target):
    spec = nk.GemmSpec(dtype="e4m3", scale_a=scales[0], scale_b=scales[1])
    instruction = "m16n8k32.row.col.f32.e4m3.e4m3.f32" if target.has_fp8_mma else FP16_MMA
    assert instruction in main_ptx(spec, target)
