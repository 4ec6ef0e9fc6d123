"""What ptxas and the PTX say of the kernels."""

import re

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER, TARGETS
from tests.support.cards import likeliest
from tests.support.moe_calls import spec_of
from tests.support.processes import run_script

FEW_ROWS = range(1, 513)
WGMMA_FROM_REGISTERS = re.compile(r"wgmma\.mma_async[^;]*\},\s*\{")


def assert_fast_hopper_kernel(kernel, most_spill_bytes=0):
    assert kernel.cubin.startswith(b"\x7fELF")
    assert "wgmma.mma_async" in kernel.ptx
    assert "cp.async.bulk.tensor.4d.shared::cluster.global" in kernel.ptx
    assert "bytes spill stores" in kernel.log
    assert kernel.spill_bytes <= most_spill_bytes
    assert kernel.registers > 0
    assert "C75" not in kernel.log  # the notes that wgmma was serialised or setmaxnreg ignored


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"dtype": "fp16", "layout_a": "col", "layout_b": "row"},
        {"out_dtype": "fp32", "layout_b": "row"},
        {"dtype": "fp16", "out_dtype": "bf16", "layout_b": "row", "layout_d": "col"},
    ],
    ids=str,
)
def test_default_kernels_use_wgmma_and_tma_and_do_not_spill(fields, sweep):
    for variant, kernel in sweep(nk.GemmSpec(**fields), HOPPER).items():
        assert kernel.spill_bytes == 0
        if kernel.name.startswith("nk_gemm"):
            assert_fast_hopper_kernel(kernel)
            is_skinny = variant.traits.operands.is_skinny
            assert is_skinny or "cp.async.bulk.tensor.4d.global.shared" in kernel.ptx


@pytest.mark.parametrize(
    ("fields", "instruction"),
    [
        ({"dtype": "e4m3", "scale_a": "row", "scale_b": "column"}, "k32.f32.e4m3.e4m3"),
        (
            {"m": range(33, 9999), "dtype": "e5m2", "dtype_b": "e4m3", "scale_b": "128x128"},
            "e5m2.e4m3",
        ),
        ({"m": range(1, 65), "dtype_b": "e4m3", "scale_b": "32x1"}, "k16.f32.bf16.bf16"),
        ({"dtype": "int8"}, "k32.s32.s8.s8"),
        (
            {"dtype": "int8", "epilogue": "acc * 100", "m": 4096, "n": 4096, "k": 4096},
            "k32.s32.s8.s8",
        ),
        ({"dtype": "fp32", "precision": "tf32"}, "k8.f32.tf32.tf32"),
        ({"epilogue": "gelu(acc + bias)", "inputs": {"bias": "bf16[n]"}}, "k16.f32.bf16.bf16"),
        ({"epilogue": "silu(acc0) * acc1", "out_dtype": "e4m3"}, "k16.f32.bf16.bf16"),
    ],
    ids=str,
)
def test_other_kernels_use_the_right_wgmma_and_do_not_spill(fields, instruction, sweep):
    for kernel in sweep(nk.GemmSpec(**fields), HOPPER).values():
        assert kernel.spill_bytes == 0
        if kernel.name.startswith("nk_gemm"):
            assert_fast_hopper_kernel(kernel)
            assert instruction in kernel.ptx


@pytest.mark.parametrize(
    "fields", [{}, {"dtype": "e4m3", "scale_a": "1x128", "scale_b": "128x128"}]
)
def test_grouped_kernels_do_not_spill(fields, sweep):
    for kernel in list(sweep(nk.GroupedGemmSpec(**fields), HOPPER).values())[:4]:
        assert_fast_hopper_kernel(kernel)


@pytest.mark.parametrize(
    "spec",
    [
        nk.GemmSpec(range(1, 8193), weights="int4"),
        nk.GemmSpec(FEW_ROWS, weights="awq", dtype="fp16", epilogue="silu(acc0) * acc1"),
        nk.GemmSpec(FEW_ROWS, weights="int8", epilogue="gelu(acc + b)", inputs={"b": "bf16[n]"}),
        nk.GemmSpec(weights="nvfp4", dtype="fp16"),
        nk.GemmSpec(4096, weights="mxfp4", epilogue="gelu(acc + b)", inputs={"b": "bf16[n]"}),
        nk.GemmSpec(dtype_b="e4m3", scale_b="column"),
        nk.GroupedGemmSpec(weights="mxfp4", epilogue="silu(acc0) * acc1"),
    ],
    ids=lambda spec: spec._summary(),
)
def test_narrow_weights_are_converted_in_registers_and_do_not_spill(spec, sweep):
    for kernel in sweep(spec, HOPPER).values():
        assert kernel.spill_bytes == 0
        if kernel.name.startswith("nk_gemm"):
            assert_fast_hopper_kernel(kernel)
            assert WGMMA_FROM_REGISTERS.search(kernel.ptx)


@pytest.mark.parametrize("target", [HOPPER, TARGETS["sm_86"]], ids=lambda target: target.name)
@pytest.mark.parametrize(
    "spec",
    [
        spec_of("pair", return_preactivations=True),
        spec_of("gpt-oss"),
        spec_of("mxfp4"),
        spec_of("concatenated", backward=True),
    ],
    ids=["pair", "gpt-oss", "mxfp4", "backward"],
)
def test_the_kernels_of_a_mixture_of_experts_do_not_spill(spec, target, sweep):
    for kernel in sweep(spec, target).values():
        assert kernel.spill_bytes == 0, kernel.name
        assert "C75" not in kernel.log
        assert "gathering" not in kernel.name or "cp.async.cg" in kernel.ptx


@pytest.mark.parametrize("dtype", ["fp32", "fp64"])
def test_wide_floats_use_the_fp64_tensor_cores(dtype, sweep):
    kernel, *_ = sweep(nk.GemmSpec(dtype=dtype), HOPPER).values()
    assert "row.col.f64.f64.f64.f64" in kernel.ptx
    assert kernel.spill_bytes == 0


def test_a_large_problem_gets_clusters_and_specialised_warps():
    ptx = likeliest(nk.GemmSpec(4096, 4096, 4096), HOPPER).ptx
    assert "multicast::cluster" in ptx
    assert "setmaxnreg.inc" in ptx


@pytest.mark.parametrize(
    ("tile", "cluster", "stages"),
    [((192, 192, 64), (1, 2), 3), ((256, 128, 64), (2, 2), 4), ((64, 256, 128), (4, 1), 2)],
)
def test_a_config_reaches_the_kernel(tile, cluster, stages):
    config = nk.GemmConfig(tile=tile, cluster=cluster, stages=stages)
    spec = nk.GemmSpec(epilogue="acc, sum_n(acc)")  # whose kernels have no runtime width
    kernel = likeliest(spec, HOPPER, config)
    assert_fast_hopper_kernel(kernel)
    assert f"m64n{tile[1]}k16" in kernel.ptx
    assert f".reqnctapercluster {cluster[0] * cluster[1]}, 1, 1" in kernel.ptx
    assert f"kMaxStages = {stages}," in kernel.source


def test_building_takes_under_500_mb(empty_cache):
    script = """
        import re, nvrtc_kernels as nk
        nk.build(nk.GemmSpec(), "sm_90a", nk.GemmConfig(tile=(128, 256, 64)))
        status = open("/proc/self/status").read()
        print(nk.stats().compiles, re.search(r"VmHWM:\\s*(\\d+)", status)[1])
    """
    compiles, kibibytes = map(int, run_script(script).split())
    assert compiles == 4
    assert kibibytes * 1024 < 500e6
