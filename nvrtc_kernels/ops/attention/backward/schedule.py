"""How a pass's work is cut into units, and in what order blocks take them."""

from functools import partial
from math import ceil, gcd

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.program import Argument
from nvrtc_kernels.core.symbols import computed
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention.backward.kernel import BackwardKernel
from nvrtc_kernels.ops.attention.backward.problem import BackwardProblem

_PARTIAL_STEPS = 5  # that writing a unit's dK and dV in fp32, and summing those, takes as long as
_STEPS_APART = 3  # between the starts of a head's units, so that dQ's sums are passed on in time
_LEAST_SECTION_WAVES = 2  # with fewer, the longest unit outlasts the rest of its section


def group_heads(problem: BackwardProblem, kernel: BackwardKernel, target: Target) -> int:
    """How many heads one unit takes. They must share keys and values.

    With fewer than all of those there are more units to fill the GPU, but parts to sum.
    """
    alike = gcd(problem.heads // problem.heads_k, problem.heads // problem.heads_v)
    if not kernel.is_over_keys or alike == 1:
        return 1
    units = problem.heads * problem.tiles(problem.seq_kv, kernel.outer_rows)
    sizes = int(alike), _is_causal(kernel), target.sm_count
    return computed(partial(_best_group, *sizes), units, _longest_walk(problem, kernel))


def _best_group(alike: int, is_causal: bool, sms: int, units: int, steps: int) -> int:
    def time(group: int) -> float:
        """In steps of the busiest SM."""
        waves = units / group / sms
        walks = max(waves / 2, 1) if is_causal else ceil(waves)
        return walks * group * steps + waves * _PARTIAL_STEPS * (group < alike)

    return min((size for size in range(alike, 0, -1) if alike % size == 0), key=time)


def _longest_walk(problem: BackwardProblem, kernel: BackwardKernel) -> int:
    """In a pass over keys, for one head. Varlen sequences are taken to be equally long."""
    return problem.seq_q // (kernel.inner_rows * (problem.batch if problem.packed else 1)) + 1


def _is_causal(kernel: BackwardKernel) -> bool:
    return "causal" in kernel.operands.functors.features


def schedule(
    problem: BackwardProblem, kernel: BackwardKernel, group: int, target: Target
) -> dict[str, Argument]:
    outer = problem.seq_kv if kernel.is_over_keys else problem.seq_q
    groups, entries = problem.heads // group, 1 if problem.packed else problem.batch
    tiles = problem.tiles(outer, kernel.outer_rows) // entries
    # Blocks claim `sm_count` units in the time that one takes.
    section, spacing = 1, _STEPS_APART * target.sm_count
    if kernel.fuses_dq:
        section = ceil_div(
            spacing * (1 + _is_causal(kernel)), group * _longest_walk(problem, kernel)
        )
    if _is_causal(kernel):
        section = max(section, ceil_div(_LEAST_SECTION_WAVES * target.sm_count, max(tiles, 1)))
    return {
        "units": entries * groups * tiles,
        "outer_tiles": tiles,
        "groups": groups,
        "group_heads": group,
        "section_heads": min(section, entries * groups),
        "scheduled_heads": entries * groups,
        "spacing": spacing,
    }
