"""A replay must give just what the same code gives when it is run again."""

import random
from dataclasses import replace
from math import gcd

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import BF16
from nvrtc_kernels.core.memo import Memo
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.program import MemsetStep, TensorMap
from nvrtc_kernels.core.symbols import Trace, computed
from nvrtc_kernels.core.targets import HOPPER, TARGETS
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.plans.validation import checked_results
from tests.support.attention_calls import MODIFIED_SPECS
from tests.support.backward_calls import SPECS as BACKWARD_SPECS
from tests.support.fused_calls import KINDS
from tests.support.moe_calls import spec_of
from tests.support.served_calls import SERVED_SPECS

USES = {
    "arithmetic": lambda a, b: [a + 1, 7 - a, a * b, -(-a // 8), a % 8, 64 // (b or 1), a & -a],
    "branches": lambda a, b: [min(a, b), abs(a - b), a if b else 3, *sorted([a, b, 5])],
    "a table": lambda a, b: [{0: 1, 1: 2}.get(a, b)],
    "text": lambda a, b: [len(f"{a}"), len(repr(b)), len(str(a))],
    "an index": lambda a, b: [range(100)[a], len((0,) * b), len(b * [0]), gcd(a, 12)],
    "floats": lambda a, b: [int(a * 0.5), int((b + 1) ** 0.5), b if a < 2.5 else a],
    "a method": lambda a, b: [a.bit_length(), b if isinstance(a, int) else 0],
    "a choice": lambda a, b: [computed(lambda x, y: x // 4 > y, a, b) + a],
}
sizes = st.tuples(st.integers(0, 20), st.integers(0, 20))


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@given(first=sizes, others=st.lists(sizes, min_size=64))
def test_a_replay_that_passes_its_guards_is_right(use, first, others):
    trace = Trace(first, varying={0, 1})
    read = trace.reader(use(*trace.sizes))
    trace.close()
    assert list(read(trace.replay(first))) == use(*first)
    for other in others:
        if isinstance(slots := trace.replay(other), list):
            assert list(read(slots)) == use(*other)


def test_a_failed_guard_says_what_it_met():
    trace = Trace([4, 4], varying={0, 1})
    hash(trace.sizes[0]), trace.sizes[1] < 9
    assert trace.replay([4, 8])[:2] == [4, 8]
    assert (trace.replay([5, 8])[1], trace.replay([4, 9])[1]) == (5, False)


def test_a_memo_evicts_one_entry_at_a_time():
    memo = Memo(limit=3)
    for key in range(5):
        memo.add(key, key)
    assert list(memo) == [2, 3, 4]


def flatten(value):
    if isinstance(value, Tensor):
        return [value.buffer]
    if isinstance(value, TensorMap):
        tensor = value.tensor
        return [tensor.buffer, *tensor.shape, *tensor.strides, *value.box, value.is_streamed]
    return (
        [x for each in value for x in flatten(each)] if isinstance(value, list | tuple) else [value]
    )


def lowered(spec, tensors, options, card):
    """All that a launch depends on."""
    program = spec._lower(tensors, options, card, None)
    steps = [
        (x.buffer, x.size)
        if isinstance(x, MemsetStep)
        else (x.variant, x.blocks, x.cluster, list(x.arguments.values()))
        for x in program.steps
    ]
    return flatten([program.workspace, steps])


def sizes_of(tensors):
    return [n for x in tensors.values() for n in (*x.shape, *x.strides)]


def traced(spec, tensors, options, card, varying):
    trace = Trace(sizes_of(tensors), varying)
    rest = iter(trace.sizes)
    symbolic = {
        name: x.with_axes([next(rest) for _ in x.shape], [next(rest) for _ in x.shape])
        for name, x in tensors.items()
    }
    read = trace.reader(lowered(spec, symbolic, options, card))
    trace.close()
    return trace, read


def replays_among(spec, extents, card):
    """Lowers a call of each size, and counts those that an earlier one's trace served."""
    calls = [replace(spec, **each)._typical_call() for each in extents]
    calls = [x for x in calls if len(sizes_of(x[0])) == len(sizes_of(calls[0][0]))]
    columns = zip(*(sizes_of(tensors) for tensors, _ in calls), strict=True)
    varying, traces = {i for i, each in enumerate(columns) if len(set(each)) > 1}, []
    for tensors, options in calls:
        replays = ((trace.replay(sizes_of(tensors)), read) for trace, read in traces)
        if found := [read(slots) for slots, read in replays if isinstance(slots, list)]:
            assert list(found[0]) == lowered(spec, tensors, options, card)
        else:
            traces.append(traced(spec._widest(), tensors, options, card, varying))
    return len(calls) - len(traces)


SPECS = [kind.spec for kind in KINDS] + MODIFIED_SPECS + SERVED_SPECS
SPECS += [nk.QuantizeSpec(), nk.QuantizeSpec(block="1x32"), nk.MergeAttentionSpec()]
SPECS += [*BACKWARD_SPECS[::2], nk.AttentionBackwardSpec(64, packed=True, causal=True)]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec._summary())
def test_a_replayed_call_has_the_steps_of_one_lowered_afresh(spec):
    rng, spec, replays = random.Random(0), spec._widest(), 0
    unit = getattr(spec, "page_size", None) or 1
    for card in (HOPPER, HOPPER, TARGETS["sm_80"]):
        names = [name for name in spec._extents if not name.startswith("heads")]
        start = {name: unit * round(2 ** rng.uniform(0, 11) / unit + 1) for name in names}
        start |= {name: 2 for name in ("batch", "groups") if name in start}
        moves = [{rng.choice(names): rng.choice([1, 16, 32, 128])} for _ in range(8)]
        extents = [{x: n + unit * move.get(x, 0) for x, n in start.items()} for move in moves]
        replays += replays_among(spec, [start, *extents], card)
    assert replays >= 3


def test_a_replay_refuses_what_the_checks_would():
    def tensors(m, k, other_k, n):
        shapes = {"a": (m, k), "b": (other_k, n), "out": (m, n)}
        return {name: Tensor.dense(name, BF16, shape) for name, shape in shapes.items()}

    trace = Trace([8, 16, 16, 24], varying=range(4))
    checked_results(nk.GemmSpec(m=range(1, 100), layout_b="row"), tensors(*trace.sizes), Options())
    outcomes = [trace.replay(x) for x in ([9, 32, 32, 40], [8, 16, 32, 24], [100, 16, 16, 24])]
    assert [type(each) for each in outcomes] == [list, tuple, tuple]


def test_few_traces_serve_all_the_steps_of_decoding():
    spec, lengths = nk.AttentionSpec(128, batch=1, heads=8, seq_q=1), range(1000, 1200)
    assert (
        replays_among(spec._widest(), [spec._table() | {"seq_kv": n} for n in lengths], HOPPER)
        > 195
    )


def test_few_traces_serve_the_rows_of_a_layer():
    extents = [{"m": m, "n": 4096, "k": 4096, "batch": 1} for m in range(3000, 3200)]
    assert replays_among(nk.GemmSpec(batch=None), extents, HOPPER) > 170


@pytest.mark.parametrize("backward", [False, True])
def test_few_traces_serve_the_tokens_of_a_mixture_of_experts(backward):
    spec = spec_of("concatenated", None, 2048, 768, 128, 8, backward=backward)
    assert replays_among(spec, [{"tokens": n} for n in range(3000, 3100)], HOPPER) > 90
