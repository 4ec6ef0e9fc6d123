from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.plans.validation import checked_results
from nvrtc_kernels.runtime.arrays.library import placement, tensors_of
from tests.host.test_gemm_lowering import linear_layer
from tests.support.cards import cards, usual_card
from tests.support.fused_calls import KINDS, fused_calls, random_config
from tests.support.interpreter import Interpreter


@pytest.mark.parametrize("kind", KINDS, ids=str)
@settings(max_examples=25)
@given(data=st.data(), card=cards)
def test_any_views_lower_to_the_right_answer_on_the_specs_own_kernels(kind, data, card):
    call, rng = data.draw(fused_calls(kind, largest=150))
    specs = list(kind.spec._implied(call.tensors, call.options))
    specs += [replace(specs[0], layout_b="interleaved")] if specs[0]._can_interleave else []
    spec = data.draw(st.sampled_from(specs))
    checked_results(spec, call.tensors, call.options)
    config = random_config(rng, spec, card)
    program = spec._lower(call.tensors, call.options, card, config)
    Interpreter(program, call.parts, call.scalars).run()
    call.assert_done()
    assert set(program.variants) <= set(spec._variants(usual_card(card), config))
    assert set(program.variants) <= set(spec._widest()._variants(usual_card(card), config))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_dense_call_is_one_kernel_with_its_epilogue(kind):
    spec = replace(kind.spec, m=2048, n=8192, k=256)
    steps = spec._lower(*spec._typical_call(), HOPPER, None).steps
    names = [step.variant.name for step in steps if "dequantize" not in step.variant.name]
    assert [x[:7] for x in names] == ["nk_gemm"] + ["nk_join"] * len(spec._epilogue.reductions)


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (50_257, 768), (128, 65_536)])
def test_every_m_at_one_n_and_k_needs_at_most_12_kernels(n, k):
    spec = nk.GemmSpec(range(1, 16_385), n, k)
    variants = set(spec._variants(HOPPER, None))
    assert len(variants) <= 12
    for m in (*range(1, 300), *range(300, 16_385, 97), 16_384):
        program = spec._lower(linear_layer(m, n, k), spec._typical_call()[1], HOPPER, None)
        assert set(program.variants) <= variants


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_only_batch_invariance_keeps_a_long_sum_whole(batch_invariant):
    spec = nk.GemmSpec(256, 256, 65_536, batch_invariant=batch_invariant)
    assert (nk.notes(spec, target="sm_90a").workspace_bytes == 0) == batch_invariant


@pytest.mark.parametrize("spec", [nk.GemmSpec(batch_invariant=True), nk.GroupedGemmSpec()])
def test_a_split_that_cannot_be_had_is_refused(spec):
    with pytest.raises(nk.SpecError, match="split_k is 2"):
        nk.build(spec, "sm_90a", nk.GemmConfig(split_k=2))


@pytest.mark.parametrize("rows", [1, 4096])
@pytest.mark.parametrize(("distance", "copies"), [(2, 0), (18, 2), (-14, 2), (6, 2)])
def test_interleaved_weights_are_read_in_place_only_if_they_are_adjacent(rows, distance, copies):
    forms = [
        ("a", (rows, 512), (512, 1), "bf16", 0, 0),
        ("b", (512, 768), (1536, 2), "bf16", 0, 0),
        ("b[1]", (512, 768), (1536, 2), "bf16", 0, placement(4096 + distance, [0, 4096])),
    ]
    tensors, options = tensors_of(forms), Options([("epilogue", "silu(acc0) * acc1")])
    spec = next(nk.GemmSpec._implied(tensors, options))
    tensors["out"] = spec._results(tensors, options)[0]
    steps = spec._lower(tensors, options, HOPPER, None).steps
    assert sum("copy" in step.variant.name for step in steps) == copies


@pytest.mark.parametrize("fields", [{}, {"epilogue": "acc0 * acc1", "dtype": "e4m3"}])
def test_only_a_16_bit_pair_can_be_interleaved(fields):
    with pytest.raises(nk.SpecError, match="a pair of 16-bit weights"):
        nk.GemmSpec(layout_b="interleaved", **fields)


@pytest.mark.parametrize(
    ("m", "k", "epilogue", "is_pingpong"),
    [
        (8192, 1024, "gelu(acc)", True),
        (8192, 2048, "gelu(acc)", True),
        (512, 1024, "gelu(acc)", False),
        (8192, 1024, "relu(acc)", False),
    ],
)
def test_ping_pong_order_is_for_long_epilogues_over_several_waves(m, k, epilogue, is_pingpong):
    spec = nk.GemmSpec(m, 4096, k, epilogue=epilogue)
    assert bool(nk.candidates(spec, "sm_90a")[0].pingpong) == is_pingpong
