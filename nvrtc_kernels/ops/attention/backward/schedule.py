"""How a pass's work is cut into units, and in what order blocks take them."""

from math import gcd

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.program import Argument
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.attention.backward.kernel import BackwardKernel
from nvrtc_kernels.ops.attention.backward.problem import BackwardProblem

_LEAST_WAVES = 2  # with fewer, the heads that share keys are split over several units
_STEPS_APART = 3  # between the starts of a head's units, so that dQ's sums are passed on in time
_LEAST_SECTION_WAVES = 2  # with fewer, the longest unit outlasts the rest of its section


def group_heads(problem: BackwardProblem, kernel: BackwardKernel, target: Target) -> int:
    """How many heads one unit takes. They must share keys and values."""
    if not kernel.is_over_keys:
        return 1
    alike = gcd(problem.heads // problem.heads_k, problem.heads // problem.heads_v)
    units = problem.heads * problem.tiles(problem.seq_kv, kernel.outer_rows)
    sizes = (size for size in range(alike, 1, -1) if alike % size == 0)
    return next((x for x in sizes if units >= x * _LEAST_WAVES * target.sm_count), 1)


def schedule(
    problem: BackwardProblem, kernel: BackwardKernel, group: int, target: Target
) -> dict[str, Argument]:
    outer, inner = (problem.seq_q, problem.seq_kv)[:: -1 if kernel.is_over_keys else 1]
    groups, entries = problem.heads // group, 1 if problem.packed else problem.batch
    tiles = problem.tiles(outer, kernel.outer_rows) // entries
    is_causal = "causal" in kernel.operands.functors.features
    section = 1
    if kernel.fuses_dq:
        sequences = max(problem.batch, 1) if problem.packed else 1
        steps = group * ceil_div(inner + 1, kernel.inner_rows * sequences * (1 + is_causal))
        section = ceil_div(_STEPS_APART * target.sm_count, steps)
    if is_causal:
        section = max(section, ceil_div(_LEAST_SECTION_WAVES * target.sm_count, max(tiles, 1)))
    section = min(section, entries * groups)
    return {
        "units": entries * groups * tiles,
        "outer_tiles": tiles,
        "groups": groups,
        "group_heads": group,
        "section_heads": section,
        "odd_heads": entries * groups % section,
    }
