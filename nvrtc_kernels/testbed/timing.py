"""Times bound launches."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from statistics import median

from nvrtc_kernels.plans.launch import Launch
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.streams import new_stream
from nvrtc_kernels.runtime.timing import captured, time_in_turn

REPLAYS = 12
_GRAPH_SECONDS = 4e-3
_MOST_CALLS = 1000


def calls_per_graph(seconds_per_call: float) -> int:
    """Enough that the cost of starting a graph is lost in its length."""
    return max(1, min(round(_GRAPH_SECONDS / max(seconds_per_call, 1e-9)), _MOST_CALLS))


def time_launches(launches: Sequence[Launch], device: Device) -> list[float]:
    """The median seconds of one run of each. They take turns, so all see the same power state."""
    with device, new_stream() as stream, ExitStack() as graphs:
        runs = [partial(launch, stream) for launch in launches]
        calls = [
            calls_per_graph(seconds) for seconds in time_in_turn(stream, runs * 2)[len(runs) :]
        ]
        replays = [
            graphs.enter_context(captured(stream, [run] * count))
            for run, count in zip(runs, calls, strict=True)
        ]
        times = time_in_turn(stream, replays * (1 + REPLAYS))[len(runs) :]
    return [median(times[i :: len(runs)]) / count for i, count in enumerate(calls)]
