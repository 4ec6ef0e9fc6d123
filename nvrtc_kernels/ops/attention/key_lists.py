"""The pass that finds which tiles a mask of the user's empties, and which it fills."""

from functools import cache
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import INT32
from nvrtc_kernels.core.expressions.tree import walk
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program, step_from
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.attention.functors import Functors, functors
from nvrtc_kernels.ops.attention.lengths import SEQUENCE_PARAMS
from nvrtc_kernels.ops.attention.modifiers import NAMES, Modifiers
from nvrtc_kernels.ops.attention.planning import PLAN_PARAMS, Tiling

LIST_PARAMS = {"lists": pointer_to("int"), "list_stride": LONG, "listed_groups": UINT}

_THREADS = 512
_MOST_BLOCKS = 2**16


class Lister(NamedTuple):
    """The template reads these attributes."""

    tile: tuple[int, ...]
    causal: bool
    window: bool
    modifiers: Modifiers
    is_planned: bool

    @property
    def functors(self) -> Functors:
        return functors(self.causal, self.window, None, False, self.modifiers)


@cache
def lister_variant(lister: Lister) -> Variant:
    params = declare_params(
        **lister.modifiers.params,
        **LIST_PARAMS,
        **SEQUENCE_PARAMS,
        right=INT,
        listed_heads=UINT,
        **(PLAN_PARAMS if lister.is_planned else dict.fromkeys(("batch", "query_tiles"), UINT)),
    )
    name = "nk_list_keys_{}x{}".format(*lister.tile) + "_planned" * lister.is_planned
    return Variant(name, "key_lists.cu.jinja", lister, params, _THREADS)


def add_key_lists(
    program: Program,
    lister: Lister,
    tensors: Tensors,
    tiling: Tiling,
    arguments: dict[str, Argument],
) -> dict[str, Argument]:
    """`arguments` are the attention kernel's so far, and this returns the rest. A list is a count,
    and then an entry for each tile. Heads share their lists if the mask cannot tell them apart."""
    assert lister.modifiers.mask
    problem = tiling.problem
    by_head = NAMES["h"] in walk(lister.modifiers.mask)
    if "mask" in tensors:
        by_head = bool(tensors["mask"].broadcast_to(problem.score_shape).strides[1])
    groups, heads = (problem.heads // tiling.group, tiling.group) if by_head else (1, 1)
    count, stride = tiling.most_tiles * groups, 1 + ceil_div(problem.seq_kv, lister.tile[1])
    lists = program.add_scratch("key lists", INT32, (count * stride,))
    added: dict[str, Argument] = {"lists": lists, "list_stride": stride, "listed_groups": groups}
    known = arguments | added | {"listed_heads": heads}
    program.steps.append(step_from(lister_variant(lister), min(count, _MOST_BLOCKS), known))
    return added
