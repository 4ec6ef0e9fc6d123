"""A mixture of experts and its gradient, lowered and interpreted."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER, parse_target
from tests.support.cards import cards
from tests.support.moe_calls import LAYERS, moe_calls, spec_of

TARGETS = pytest.mark.parametrize("target", ["sm_86", "sm_90a"])


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=20)
@given(data=st.data(), card=cards)
def test_any_shapes_and_views(kind, backward, data, card):
    data.draw(moe_calls(kind, backward)).interpret(card)


@TARGETS
@pytest.mark.parametrize("kind", ["pair", "concatenated", "gpt-oss", "fp8", "mxfp4", "mixed"])
def test_a_call_is_four_launches_and_copies_neither_x_nor_the_weights(kind, target):
    if (kind, target) == ("gpt-oss", "sm_86"):
        pytest.skip("only the hopper family multiplies an interleaved pair in place")
    spec = spec_of(kind, 64, 2048, 768, 128, 8)
    program = spec._lower(*spec._typical_call(), parse_target(target), None)
    assert len(program.steps) == 4
    assert 0 < program.workspace_bytes - 2 * 64 * 8 * (2048 + 768) < 2**14


def test_the_gradients_copies_take_turns_in_one_buffer():
    spec = spec_of("concatenated", 4096, 2048, 768, 128, 8, backward=True)
    needed = 2 * 4096 * 8 * (2048 + 3 * 768)
    assert needed < spec._lower(*spec._typical_call(), HOPPER, None).workspace_bytes < 1.02 * needed


@TARGETS
@pytest.mark.parametrize("kind", LAYERS)
def test_every_candidate_lowers(kind, target):
    for backward in (False, True):
        spec = spec_of(kind, range(1, 4097), 1024, 512, 16, 2, backward=backward)
        configs = nk.candidates(spec, target)
        assert len(set(configs)) == len(configs) > (0 if backward else 4)
