import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.ops.gemm.families.hopper.family import TILES
from nvrtc_kernels.ops.gemm.kernel import CLUSTERS
from nvrtc_kernels.testbed.suite import built_in_suite
from tests.support.gemm_calls import DTYPE_PAIRS, gemm_calls
from tests.support.mirrors import Mirror

LAYOUTS = [{"layout_a": a, "layout_b": b} for a in ("row", "col") for b in ("row", "col")]


def assert_passes(spec, config=None, **options):
    report = nk.check(spec, config, **options)
    assert report, str(report)


def candidate(spec, index):
    configs = nk.candidates(spec)
    return configs[index] if index < len(configs) else pytest.skip("this target has fewer kernels")


def exact_product(a, b):
    return (a.double() @ b.double()).to(a.dtype)


@pytest.mark.parametrize("problem", built_in_suite(), ids=lambda problem: repr(problem.spec))
def test_built_in_suite(problem):
    assert_passes(problem.spec, problem.config, **problem.options)


@pytest.mark.parametrize(("dtype", "out_dtype"), DTYPE_PAIRS)
@settings(max_examples=80)
@given(data=st.data())
def test_any_shapes_and_views(device, dtype, out_dtype, data):
    call = data.draw(gemm_calls(dtype, out_dtype, largest=300))
    mirrors = {id(placed): Mirror(placed, device) for placed in call.operands.values()}
    arrays = {name: mirrors[id(placed)].array for name, placed in call.operands.items()}
    assert nk.gemm(**arrays, **call.scalars) is arrays["out"]
    mirrors[id(call.operands["out"])].copy_back()
    call.assert_done()


@pytest.mark.parametrize("layouts", LAYOUTS, ids=str)
@pytest.mark.parametrize("index", range(8))
def test_every_default_kernel_over_several_waves(index, layouts):
    config = candidate(nk.GemmSpec(**layouts), index)
    assert_passes(nk.GemmSpec(2200, 2312, 200, **layouts), config, alpha=0.5, beta=-2)


@pytest.mark.hopper
@pytest.mark.parametrize("index", range(2 * len(TILES)))
def test_every_tile_and_cluster(index):
    dtype, out_dtype = DTYPE_PAIRS[index // 2 % len(DTYPE_PAIRS)]
    spec = nk.GemmSpec(
        1100, 1320, 330, batch=3, dtype=dtype, out_dtype=out_dtype, **LAYOUTS[index // 3 % 4]
    )
    deep = index % 2 and TILES[index // 2] != (192, 192)  # which would not fit
    tile = (*TILES[index // 2], 128 if deep else 64)
    config = nk.GemmConfig(
        tile=tile,
        cluster=CLUSTERS[index % (len(CLUSTERS) - 1) + 1],
        stages=2 if index % 2 else None,
    )
    assert_passes(spec, config, beta=index % 3)


@pytest.mark.hopper
@pytest.mark.parametrize("width", [*range(40, 192, 8), *range(192, 256, 16)])
def test_every_runtime_width(width):
    dtype, out_dtype = DTYPE_PAIRS[width // 8 % len(DTYPE_PAIRS)]
    config = nk.GemmConfig(tile=(64 if width % 24 else 128, width, 64), cluster=(1, 1), split_k=3)
    for n in (2312, 1001):  # rows that end on 16 bytes, and rows that do not
        spec = nk.GemmSpec(1100, n, 1160, dtype=dtype, out_dtype=out_dtype)
        assert_passes(spec, config, beta=width % 32)


@pytest.mark.parametrize("out_dtype", ["fp64", "fp32", "int32", "fp16", "e4m3", "int8"])
def test_every_result_of_a_shape_that_runtime_widths_suit(out_dtype):
    assert_passes(nk.GemmSpec(1067, 2048, 512, out_dtype=out_dtype), alpha=1 / 16)


@pytest.mark.hopper
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("cluster", CLUSTERS, ids=str)
@pytest.mark.parametrize("tile", [(64, 72), (128, 224), (192, 120), (256, 64)], ids=str)
def test_every_launch_of_a_kernel_with_a_runtime_width(tile, cluster, turned):
    """K laps the pipeline, and some blocks of a cluster lie past the last tile."""
    for m, n, splits in ((271, 520, 1), (271, 520, 3), (1544, 2312, 1)):
        config = nk.GemmConfig(tile=(*tile, 64), cluster=cluster, split_k=splits, turned=turned)
        assert_passes(nk.GemmSpec(m, n, 1160), config, beta=sum(cluster) % 2, integers=True)


@pytest.mark.hopper
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("layout_c", ["row", "col"])
@pytest.mark.parametrize(
    ("m", "n", "layout_d"), [(77, 203, "row"), (200, 75, "col"), (9, 1, "row")]
)
def test_swap_ab_has_any_result(m, n, layout_d, layout_c, splits):
    spec = nk.GemmSpec(m, n, 200, batch=3, dtype="fp16", layout_d=layout_d)
    config = nk.GemmConfig(turned=True, split_k=splits)
    assert_passes(spec, config, alpha=0.5, beta=-2, layout_c=layout_c)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("tile", "joined", "fields"),
    [
        *[((m, 16), joined, {}) for m in (64, 128) for joined in (2, 3, 4)],
        ((64, 16), 4, {"out_dtype": "fp32", "layout_b": "row"}),
        ((64, 16), 2, {"epilogue": "acc * r, sum_n(acc)", "inputs": {"r": "bf16[m, n]"}}),
        ((128, 16), 4, {"epilogue": "acc0 - acc1, max_m(acc0)"}),
    ],
    ids=str,
)
def test_a_cluster_joins_the_splits_of_a_tile(tile, joined, fields):
    """The splits are uneven, lap the pipeline, are fewer than the cluster, or take many waves."""
    config = nk.GemmConfig(tile=(*tile, 64), cluster=(1, 1, joined))
    for m, n, k, beta in ((13, 520, 4392, 1), (24, 520, 136, 0), (171, 2312, 1160, 1)):
        spec = nk.GemmSpec(m, n, k, **fields)
        assert_passes(spec, config, beta=beta * ("acc1" not in str(fields)), integers=True)


@pytest.mark.hopper
@pytest.mark.parametrize(("tile", "splits"), [((128, 16, 64), 2), ((64, 16, 64), 4)])
def test_a_cluster_gives_the_second_kernels_bits(torch, tile, splits):
    a, b = torch.randn(2, 128, 4096, device="cuda").bfloat16()
    joined, reduced = (
        nk.gemm(
            a, b.T, out_dtype="fp32", config=nk.GemmConfig(tile=tile, cluster=x, split_k=splits)
        )
        for x in ((1, 1, splits), (1, 1))
    )
    assert torch.equal(joined, reduced)


def test_a_long_sum_stays_within_tolerance():
    assert_passes(nk.GemmSpec(256, 256, 16_384, out_dtype="fp32"))


def test_offsets_past_two_to_the_31(torch, integers):
    a, b = integers(66_000, 16), integers(32_768, 16).T
    result = nk.gemm(a, b)
    for rows in (slice(0, 128), slice(65_400, None)):
        assert torch.equal(result[rows], exact_product(a[rows], b))


def test_a_copy_past_two_to_the_31(torch, integers):
    a, b = integers(66_000, 16), integers(32_767, 16).T
    assert torch.equal(nk.gemm(a, b)[65_400:], exact_product(a[65_400:], b))


def test_a_batch_of_70000(torch, integers):
    a, b = integers(70_000, 8, 16), integers(70_000, 16, 8)
    assert torch.equal(nk.gemm(a, b), exact_product(a, b))


@pytest.mark.parametrize(("n", "k"), [(64, 64), (1953, 64), (64, 7)])
def test_the_same_shape_one_element_into_a_buffer(torch, integers, n, k):
    a, b, out = integers(64 * k + 1), integers(k * n + 1), integers(64 * n + 1)
    for part in (slice(0, -1), slice(1, None), slice(0, -1)):
        operands = a[part].view(64, k), b[part].view(k, n)
        result = nk.gemm(*operands, out=out[part].view(64, n))
        assert torch.equal(result, exact_product(*operands))


@pytest.mark.parametrize("stride", [1, 4609])
def test_the_stride_of_an_axis_of_size_one_means_nothing(torch, integers, stride):
    a, b = integers(64).as_strided((1, 64), (stride, 1)), integers(64, 72)
    assert torch.equal(nk.gemm(a, b), exact_product(a, b))
    assert torch.equal(nk.gemm(b.T, a.T), exact_product(b.T, a.T))


def test_broadcast_operands(torch, integers):
    a, b, c = integers(64).expand(3, 200, 64), integers(64, 72), integers(72)
    assert torch.equal(nk.gemm(a, b, c), exact_product(a, b) + c)


def test_c_is_not_read_when_beta_is_zero(torch, integers):
    a, c = integers(64, 64), integers(64, 64).fill_(float("nan"))
    assert torch.equal(nk.gemm(a, a, c, beta=0), exact_product(a, a))


def test_empty_problems(torch, integers):
    assert nk.gemm(integers(0, 8), integers(8, 4)).shape == (0, 4)
    assert nk.gemm(integers(0, 4, 8), integers(8, 4)).shape == (0, 4, 4)
    c = integers(4, 8)
    assert torch.equal(nk.gemm(integers(4, 0), integers(0, 8), c, beta=2), 2 * c)
    assert torch.equal(nk.gemm(integers(4, 0), integers(0, 8)), 0 * c)


def test_nan_and_overflow_reach_only_their_own_elements():
    a, b = np.ones((130, 72), "float16"), np.ones((72, 80), "float16")
    a[1, 71], a[129] = np.nan, 60_000
    expected = np.full((130, 80), 72, "float16")
    expected[1], expected[129] = np.nan, np.inf
    np.testing.assert_array_equal(nk.gemm(a, b), expected)


def test_the_same_call_gives_the_same_bits(torch):
    a, b = torch.randn(2, 3000, 3000, device="cuda", dtype=torch.bfloat16)
    first = nk.gemm(a, b)
    assert all(torch.equal(nk.gemm(a, b), first) for _ in range(200))


def test_a_chain_of_calls_waits_for_each_result(torch, integers):
    """Each kernel starts before the last one ends, and reuses memory that the last one read."""
    start, roll = integers(2048, 2048), torch.eye(2048, device="cuda").half().roll(1, 1)
    x = start
    for _ in range(300):
        x = nk.gemm(x, roll)
    assert torch.equal(x, start.roll(300, 1))
