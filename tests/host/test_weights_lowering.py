import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.core.weight_formats import WEIGHT_FORMATS
from tests.support import weight_calls
from tests.support.cards import cards
from tests.support.weight_calls import BYTE_KINDS, SCHEMES, ids

LAYER = {"n": 4096, "k": 4096}


@pytest.mark.parametrize("operator", ["pack", "unpack", "dequantize"])
@pytest.mark.parametrize("kind", SCHEMES, ids=ids)
@settings(max_examples=20)
@given(data=st.data())
def test_conversions_on_any_views(kind, operator, data):
    data.draw(getattr(weight_calls, f"{operator}_calls")(kind)).interpret(HOPPER)


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
@settings(max_examples=15)
@given(data=st.data())
def test_quantising_on_any_views(name, data):
    data.draw(weight_calls.quantize_calls(name)).interpret(HOPPER)


@pytest.mark.parametrize("kind", SCHEMES + BYTE_KINDS, ids=ids)
@settings(max_examples=30)
@given(data=st.data(), card=cards, dtype=st.sampled_from(["fp16", "bf16"]))
def test_gemm_on_any_views(kind, data, card, dtype):
    config = data.draw(st.sampled_from([None, None, nk.GemmConfig(dequantize="ahead")]))
    data.draw(weight_calls.gemm_calls(kind, dtype, largest=280)).interpret(card, config)


@pytest.mark.parametrize("target", ["sm_86", "sm_90a"])
@pytest.mark.parametrize("kind", SCHEMES[2:4] + BYTE_KINDS[-3:], ids=ids)
def test_few_rows_and_experts_need_no_wide_copy_of_the_weights(kind, target):
    few, experts = (
        nk.GemmSpec(16, **LAYER, **kind),
        nk.GroupedGemmSpec(8192, **LAYER, groups=8, **kind),
    )
    assert nk.notes(few, nk.GemmConfig(split_k=1), target).workspace_bytes == 0
    assert nk.notes(experts, None, target).workspace_bytes == 0


@pytest.mark.parametrize("target", ["sm_86", "sm_90a"])
@pytest.mark.parametrize("epilogue", [None, "acc0 * acc1"])
@pytest.mark.parametrize("kind", [SCHEMES[0], SCHEMES[-1], BYTE_KINDS[4]], ids=ids)
def test_every_candidate_can_be_asked_for(kind, epilogue, target):
    spec = nk.GemmSpec(64, **LAYER, epilogue=epilogue, **kind)
    configs = nk.candidates(spec, target)
    assert {config.dequantize for config in configs} == {"ahead", "on_load"}
    assert all(nk.notes(spec, config, target).family == config.family for config in configs)
