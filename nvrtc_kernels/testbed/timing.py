"""Times a bound launch."""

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
    return max(1, min(round(_GRAPH_SECONDS / seconds_per_call), _MOST_CALLS))


def time_launch(launch: Launch, device: Device) -> float:
    """The median seconds of one run."""
    with device, new_stream() as stream:
        run = partial(launch, stream)
        calls = calls_per_graph(time_in_turn(stream, [run, run])[1])
        with captured(stream, [run] * calls) as replay:
            return median(time_in_turn(stream, [replay] * (1 + REPLAYS))[1:]) / calls
