import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.plans.validation import checked_results
from tests.support.cards import cards, usual_card
from tests.support.scaled_calls import (
    GEMM_KINDS,
    QUANTIZE_KINDS,
    dequantize_calls,
    quantize_calls,
    scaled_gemm_calls,
)


def assert_lowers(spec, call, options, card=HOPPER, config=None):
    checked_results(spec, call.tensors, options)
    program = spec._lower(call.tensors, options, card, config)
    call.interpret(program)
    assert set(program.variants) <= set(spec._variants(usual_card(card), config))
    assert set(program.variants) <= set(spec._widest()._variants(usual_card(card), config))


@pytest.mark.parametrize("kind", GEMM_KINDS, ids=str)
@settings(max_examples=30)
@given(data=st.data(), card=cards)
def test_gemm_on_any_views(kind, data, card):
    call = data.draw(scaled_gemm_calls(kind, largest=290))
    options = Options([("scaled", call.formats), ("precision", kind.get("precision", "accurate"))])
    spec = data.draw(st.sampled_from(list(nk.GemmSpec._implied(call.tensors, options))))
    configs = [None, nk.GemmConfig(dequantize="ahead")] if spec._converts_to else [None]
    one_scale_each = all(call.tensors[f"{name}.scale"].rank == 0 for name, _ in call.formats)
    if card.is_hopper and one_scale_each and {spec.scale_a, spec.scale_b} <= {None, "tensor"}:
        configs.append(nk.GemmConfig(schedule="pingpong"))
    assert_lowers(spec, call, options, card, data.draw(st.sampled_from(configs)))


@pytest.mark.parametrize("kind", QUANTIZE_KINDS, ids=str)
@settings(max_examples=30)
@given(data=st.data())
def test_quantize_on_any_views(kind, data):
    spec = nk.QuantizeSpec(**kind)
    call = data.draw(quantize_calls(spec, largest=290))
    assert_lowers(spec, call, Options([("scaled", call.formats)]))


@settings(max_examples=200)
@given(data=st.data(), out_dtype=st.sampled_from(["fp16", "bf16", "fp32"]))
def test_dequantize_on_any_views(data, out_dtype):
    spec = nk.DequantizeSpec(dtype="e5m2", out_dtype=out_dtype)
    call = data.draw(dequantize_calls(spec, largest=290))
    assert_lowers(spec, call, Options([("scaled", call.formats)]))


def test_few_rows_read_mx_weights_in_place_and_many_dequantize_them():
    def scratch(m):
        spec = nk.GemmSpec(m, 4096, 4096, dtype_b="e4m3", scale_b="32x1")
        return nk.notes(spec, nk.GemmConfig(split_k=1), "sm_90a").workspace_bytes

    assert (scratch(16), scratch(4096)) == (0, 2 * 4096 * 4096)


@pytest.mark.parametrize("kind", GEMM_KINDS, ids=str)
@pytest.mark.parametrize("m", [16, 4096])
def test_every_candidate_can_be_asked_for(kind, m):
    spec = nk.GemmSpec(m, 4096, 4096, **kind)
    configs = nk.candidates(spec, "sm_90a")
    mains = [spec._variants(HOPPER, config)[0] for config in configs]
    assert mains[0] == spec._variants(HOPPER, None)[0]
    assert len(set(mains)) == sum(config.split_k is None for config in configs) >= 10
    assert {nk.notes(spec, config, "sm_90a").sums for config in configs} == {spec.precision}
