"""A GEMM of one exact shape builds only the kernels that some card would pick."""

from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER, TARGETS, every_card, every_memory_rate, with_memory
from nvrtc_kernels.ops.gemm.heuristic import Heuristic
from nvrtc_kernels.ops.gemm.selection import heuristic_for
from tests.support.cards import cards, usual_card

KINDS = [
    {},
    {"layout_a": "col", "layout_b": "row"},
    {"epilogue": "gelu(acc)"},
    {"dtype": "e4m3"},
    {"weights": "int4"},
    {"batch_invariant": True},
]


def spread(least, most):
    """Each power of two is about as likely as the next."""
    return st.floats(least, most).map(lambda power: round(2**power))


rows, sides = spread(0, 13), spread(0, 8).map(lambda n: 128 * n)
any_cards = st.builds(
    lambda card, rate, l2, part: replace(with_memory(card, rate, l2), is_partition=part),
    cards,
    spread(15, 25),
    spread(20, 28),
    st.booleans(),
)


def assert_covered(spec, tensors, options, card):
    program = spec._lower(tensors, options, card, None)
    assert set(program.variants) <= set(spec._variants(usual_card(card), None))


@settings(max_examples=120)
@given(rows, sides, sides, st.sampled_from([1, 3, 16]), st.sampled_from(KINDS), any_cards)
def test_every_card_finds_its_kernels_whether_or_not_the_batch_folds(m, n, k, batch, kind, card):
    spec = nk.GemmSpec(m, n, k, batch=batch, **kind)
    tensors, options = spec._typical_call()
    assert_covered(spec, tensors, options, card)
    shared, _ = replace(spec, batch=1)._typical_call()
    assert_covered(spec, tensors | {"b": shared["b"]}, options, card)


@settings(max_examples=40)
@given(rows, sides, sides, st.sampled_from([nk.MoeSpec, nk.MoeBackwardSpec]), any_cards)
def test_so_do_the_gemms_of_experts(tokens, hidden, width, kind, card):
    spec = kind(tokens, hidden, width, 8, 2)
    assert_covered(spec, *spec._typical_call(), card)


def test_pricing_all_cards_at_once_agrees_with_asking_each():
    spec, target = nk.GemmSpec(700, 3072, 8192), TARGETS["sm_86"]
    shape = spec._typical_shape
    heuristic = heuristic_for(spec, nk.GemmConfig(), shape, target)
    each = product(every_card(target), every_memory_rate(target), (2**20, 2**30))
    picks = {Heuristic(heuristic.kernels, with_memory(*x), None).fastest(shape) for x in each}
    assert set(heuristic.on_any_card(shape)) == picks


@pytest.mark.parametrize(("side", "count"), [(64, 2), (4096, 5)])
def test_the_other_kernels_are_left_out(side, count):
    assert len(nk.GemmSpec(side, side, side)._variants(HOPPER, None)) <= count


@pytest.mark.parametrize(("rate", "counted"), [(3.352e6, 3.35e6), (4.81e6, 4.74e6), (1e9, 6.7e6)])
def test_a_card_counts_as_having_the_nearest_bandwidth(rate, counted):
    assert with_memory(HOPPER, rate, 2**25).memory_rate == pytest.approx(counted, rel=1e-3)
