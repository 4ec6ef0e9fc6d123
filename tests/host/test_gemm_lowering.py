from contextlib import suppress
from dataclasses import replace
from math import prod

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import BF16
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.plans.validation import checked_results
from tests.support.cards import cards, hopper_cards, usual_card
from tests.support.gemm_calls import DTYPE_PAIRS, gemm_calls
from tests.support.interpreter import Interpreter


def linear_layer(m, n, k, **changes):
    tensors = {
        "a": Tensor.dense("a", BF16, (m, k)),
        "b": Tensor.dense("b", BF16, (k, n), order=(1, 0)),
        "out": Tensor.dense("out", BF16, (m, n)),
    }
    return {name: replace(t, **changes.get(name, {})) for name, t in tensors.items()}


def lower(tensors, target=HOPPER):
    return next(nk.GemmSpec._implied(tensors, Options()))._lower(tensors, Options(), target, None)


@pytest.mark.parametrize(("dtype", "out_dtype"), DTYPE_PAIRS)
@settings(max_examples=80)
@given(data=st.data(), card=cards)
def test_any_views_lower_to_the_right_answer_on_the_specs_own_kernels(dtype, out_dtype, data, card):
    call = data.draw(gemm_calls(dtype, out_dtype, largest=72))
    spec = data.draw(st.sampled_from(list(nk.GemmSpec._implied(call.tensors, Options()))))
    checked_results(spec, call.tensors, Options())
    others = [nk.GemmConfig(schedule="pingpong"), nk.GemmConfig(family="portable")]
    config = data.draw(st.sampled_from([None, None, *others * card.is_hopper]))
    program = spec._lower(call.tensors, Options(), card, config)
    Interpreter(program, call.operands, call.scalars).run()
    call.assert_done()
    assert set(program.variants) <= set(spec._variants(usual_card(card), config))


@settings(max_examples=150)
@given(call=gemm_calls("bf16", "fp16", largest=72), card=hopper_cards, splits=st.integers(1, 2))
def test_swap_ab_takes_any_views(call, card, splits):
    specs = nk.GemmSpec._implied(call.tensors, Options())
    spec = next((x for x in specs if (x.layout_a, x.layout_b) == ("row", "col")), None)
    assume(spec)
    config = nk.GemmConfig(turned=True, split_k=splits)
    program = spec._lower(call.tensors, Options(), card, config)
    Interpreter(program, call.operands, call.scalars).run()
    call.assert_done()
    assert all(getattr(x, "arguments", {}).get("is_swap_ab", True) for x in program.steps)
    assert set(program.variants) <= set(spec._variants(HOPPER, config))


@given(
    extents=st.tuples(*[st.integers(1, 40_000)] * 3),
    loose=st.sets(st.sampled_from("mnk")),
    misaligned=st.sets(st.sampled_from(["a", "b", "out"])),
    config=st.sampled_from([None, nk.GemmConfig(stages=3), nk.GemmConfig(tile=(128, 256, 64))]),
    card=cards,
)
def test_a_spec_lists_every_kernel_that_a_call_can_pick(extents, loose, misaligned, config, card):
    fields = {x: None if x in loose else n for x, n in zip("mnk", extents, strict=True)}
    spec = nk.GemmSpec(**fields)
    tensors = linear_layer(*extents, **{name: {"aligned": False} for name in misaligned})
    assert set(spec._lower(tensors, Options(), card, config).variants) <= set(
        spec._variants(usual_card(card), config)
    )


@given(extents=st.tuples(*[st.integers(1, 5000).map(lambda n: 8 * n)] * 3), card=cards)
def test_an_aligned_call_is_one_persistent_kernel_and_the_first_candidate(extents, card):
    program = lower(linear_layer(*extents), card)
    step, *rest = program.steps
    assert [each.variant.name[:17] for each in rest] in ([], ["nk_split_k_reduce"])
    assert list(program.scratch) == ["partials"] * len(rest)
    if step.cluster[1] == 1:
        assert step.blocks <= max(card.sm_count, prod(step.arguments.get("cluster", ())))
    else:  # a cluster along K takes just one tile
        tiles = step.arguments["cluster_tiles_m"] * step.arguments["cluster_tiles_n"]
        assert (step.blocks, rest) == ((tiles, step.cluster[1], 1), [])
    assert step.variant.shared_bytes <= card.shared_bytes
    first = nk.GemmSpec(*extents)._candidates(card)[0]
    assert (
        program.steps == nk.GemmSpec()._lower(linear_layer(*extents), Options(), card, first).steps
    )


@pytest.mark.parametrize("stride", [1, 4609])
def test_the_stride_of_an_axis_of_size_one_causes_no_copy(stride):
    odd = {"strides": (stride, 1)}
    assert len(lower(linear_layer(1, 64, 64, a=odd, out=odd)).steps) == 1


def test_long_repacked_rows_start_on_lines_of_l2():
    copy = lower(linear_layer(4097, 4095, 4099)).steps[0]
    assert copy.arguments["destination"].byte_strides[-2] % 128 == 0


def test_a_broadcast_operand_is_read_in_place():
    assert len(lower(linear_layer(64, 64, 64, a={"strides": (0, 1)})).steps) == 1


@pytest.mark.parametrize("extents", [(0, 8, 8), (8, 0, 8)])
def test_an_empty_result_launches_nothing(extents):
    assert lower(linear_layer(*extents)).steps == []


@pytest.mark.parametrize(
    "extents",
    [
        (1067, 2048, 6144),
        (401, 2560, 10240),
        (482, 3072, 9216),
        # Bound by memory, which needs most SMs loading.
        (82, 10240, 2560),
        (97, 10752, 3584),
        (75, 10752, 3072),
    ],
)
def test_runtime_widths_fill_one_wave(extents):
    (step,) = lower(linear_layer(*extents)).steps
    assert 0.8 * HOPPER.sm_count < step.arguments["units"] * step.cluster[0] <= HOPPER.sm_count


@pytest.mark.parametrize(("out_dtype", "step"), [("bf16", 8), ("e4m3", 16), ("fp64", 64)])
def test_a_runtime_width_is_only_as_fine_as_its_results_can_be_stored(out_dtype, step):
    spec, accepted = nk.GemmSpec(out_dtype=out_dtype), []
    for width in range(36, 257, 4):
        with suppress(nk.SpecError):
            spec._variants(HOPPER, nk.GemmConfig(tile=(128, width, 64)))
            accepted.append(width)
    assert accepted == [width for width in range(36, 257) if width % step == 0]


@pytest.mark.parametrize(("width", "is_default"), [(144, True), (136, False), (240, False)])
def test_a_width_between_the_default_ones_has_a_kernel_of_its_own(width, is_default):
    spec, config = nk.GemmSpec(), nk.GemmConfig(tile=(128, width, 64), cluster=(1, 1), split_k=1)
    (step,) = spec._lower(linear_layer(999, 999 * 8, 64), Options(), HOPPER, config).steps
    assert step.arguments["tile_columns"] == width
    assert width in step.variant.traits.narrower_widths
    assert (step.variant in spec._variants(HOPPER, None)) == is_default


@pytest.mark.parametrize("extents", [(1, 2048, 2048), (16, 512, 2048), (8, 1024, 4096)])
def test_a_cluster_joins_the_splits_unless_the_config_has_another(extents):
    (step,) = lower(linear_layer(*extents)).steps
    assert step.cluster[1] == step.blocks[1] > 1
    fixed = nk.GemmConfig(cluster=(1, 1))
    step, *_ = nk.GemmSpec()._lower(linear_layer(*extents), Options(), HOPPER, fixed).steps
    assert step.cluster == (1, 1, 1)


def test_large_clusters_split_only_the_wave_that_they_surely_leave_over():
    """An H100 is sure to hold 30 of them, so 2 of these 32 cluster tiles are left over."""
    config = nk.GemmConfig(tile=(64, 64, 64), cluster=(4, 1), split_k=15)
    step, _ = nk.GemmSpec()._lower(linear_layer(1024, 512, 9600), Options(), HOPPER, config).steps
    assert (step.arguments["whole_tiles"], step.arguments["split_tiles"]) == (30, 2)


@pytest.mark.parametrize("extents", [(1161, 3584, 12544), (100, 512, 32768), (40, 1024, 16384)])
def test_swap_ab_gets_few_splits_since_its_reduction_has_few_threads(extents):
    config = nk.GemmConfig(turned=True)
    steps = nk.GemmSpec()._lower(linear_layer(*extents), Options(), HOPPER, config).steps
    assert all(step.arguments["splits"] <= 16 for step in steps[1:])


def test_a_few_hundred_rows_are_not_rounded_up_to_whole_strips():
    config = nk.candidates(nk.GemmSpec(265, 12288, 4096), "sm_90a")[0]
    assert config.turned
    assert -265 % config.tile[1] < 32
    assert not any(x.turned for x in nk.candidates(nk.GemmSpec(265, 12287, 4096), "sm_90a"))


@pytest.mark.parametrize("fields", [{}, {"layout_b": "row"}, {"epilogue": "silu(acc0) * acc1"}])
@pytest.mark.parametrize("extents", [(32, 4096, 4096), (24, 4096, 28672), (20, 12288, 3072)])
def test_a_few_rows_read_large_weights_once(extents, fields):
    """Two tiles of 16 rows take up to 1.4 times as long."""
    assert nk.candidates(nk.GemmSpec(*extents, **fields), "sm_90a")[0].tile[1] >= 32


def test_a_kernel_serves_all_its_widths_clusters_and_stages_either_way_round():
    configs = [
        nk.GemmConfig(tile=(64, n, 64), stages=n // 16, cluster=cluster, turned=turned)
        for n, cluster, turned in ((80, (1, 1), True), (96, (4, 1), False), (128, (1, 2), True))
    ]
    assert len({nk.GemmSpec()._variants(HOPPER, config)[0] for config in configs}) == 1


def test_small_problems_get_small_tiles_and_large_ones_large():
    def area(side):
        tile = nk.candidates(nk.GemmSpec(side, side, side), "sm_90a")[0].tile
        return tile[0] * tile[1]

    assert area(256) < area(1024) < area(8192)
