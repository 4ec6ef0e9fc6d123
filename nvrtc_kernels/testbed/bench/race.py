"""The method: both sides are captured, checked, and then replayed in turn on one stream.

A card's speed drifts with its power state, so only times taken side by side can be compared.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.runtime.timing import time_in_turn
from nvrtc_kernels.testbed.bench.results import Row, paired_row
from nvrtc_kernels.testbed.timing import REPLAYS, calls_per_graph

_ROTATED_BYTES = 200e6  # four times L2
_WARM_UP_ROUNDS = 4
_ROW_ERROR = 4  # in epsilons of the row's largest value: both sides round

Call = Callable[[], Any]  # returns its result, or attention's gradients
Peer = Callable[..., Call]  # binds its operands, so that preparing them is not timed


class Entrants(NamedTuple):
    """The two sides, on one set of inputs."""

    ours: Call
    peer: Call
    inputs: Sequence[Any]
    # What our result must agree with, and how closely, if not with the peer's to a few roundings.
    expected: Call | None = None
    row_error: float | None = None


def race(case: str, flops: float, make_entrants: Callable[[], Entrants]) -> Row:
    torch.manual_seed(0)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        sets = [make_entrants()]
        input_bytes = sum(tensor.nbytes for tensor in sets[0].inputs)
        sets += [make_entrants() for _ in range(ceil_div(int(_ROTATED_BYTES), input_bytes) - 1)]
        once = time_in_turn(stream.cuda_stream, [sets[0].ours, sets[0].peer] * 2)[-1]
        order = sets * ceil_div(calls_per_graph(once), len(sets))
        ours, our_result = _capture([each.ours for each in order], stream)
        peer, peer_result = _capture([each.peer for each in order], stream)

        # An empty graph would be very fast.
        for each in our_result if isinstance(our_result, tuple) else [our_result]:
            each.fill_(float("nan") if each.is_floating_point() else -1)
        ours.replay()
        peer.replay()
        last = order[-1]
        expected = last.expected() if last.expected else peer_result
        correct = _agree(our_result, expected, last) and _agree(last.ours(), expected, last)

        pairs = timed_pairs(stream.cuda_stream, ours.replay, peer.replay, REPLAYS, _WARM_UP_ROUNDS)
    return paired_row(case, [(a / len(order), b / len(order)) for a, b in pairs], flops, correct)


def timed_pairs(
    stream: int, ours: Call, peer: Call, rounds: int, warm_up_rounds: int
) -> list[tuple[float, float]]:
    """Our time and the peer's, in each round of A B B A."""
    times = time_in_turn(stream, [ours, peer, peer, ours] * (warm_up_rounds + rounds))
    counted = (times[i : i + 4] for i in range(4 * warm_up_rounds, len(times), 4))
    return [((a + d) / 2, (b + c) / 2) for a, b, c, d in counted]


def capturing(graph: Any, stream: Any = None) -> Any:
    """Once a JAX group has run, one of its threads would ruin a global capture."""
    return torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")


def _capture(calls: Sequence[Call], stream: Any) -> tuple[Any, Any]:
    """The graph, and its last call's result."""
    graph = torch.cuda.CUDAGraph()
    with capturing(graph, stream):
        for call in calls:
            result = call()
    return graph, result


def _agree(ours: Any, peer: Any, entrants: Entrants) -> bool:
    if isinstance(ours, tuple):
        # Gradients are judged by head, since all of one query's may be rounding noise.
        pairs = zip(ours, peer, strict=True)
        return all(_agree(x.flatten(2), y.flatten(2), entrants) for x, y in pairs)
    share = entrants.row_error
    share = _ROW_ERROR * torch.finfo(ours.dtype).eps if share is None else share
    allowed = share * peer.abs().amax(-1).double()
    return bool(((ours.double() - peer).abs().amax(-1) <= allowed).all())


def normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, dtype=dtype, device="cuda")
