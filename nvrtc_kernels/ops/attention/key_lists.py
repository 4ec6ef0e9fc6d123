"""The pass that finds which tiles a mask of the user's empties, and which it fills."""

from functools import cache
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import INT32
from nvrtc_kernels.core.expressions.tree import walk
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, KernelStep, Program
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.attention.functors import Functors, functors
from nvrtc_kernels.ops.attention.lengths import SEQUENCE_PARAMS
from nvrtc_kernels.ops.attention.modifiers import NAMES, Modifiers
from nvrtc_kernels.ops.attention.operands import Problem

LIST_PARAMS = {"lists": pointer_to("int"), "list_stride": LONG, "listed_heads": UINT}

_THREADS = 512
_MOST_BLOCKS = 2**16


class Lister(NamedTuple):
    """The template reads these attributes."""

    tile: tuple[int, ...]
    causal: bool
    window: bool
    modifiers: Modifiers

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
        **dict.fromkeys(("query_tiles", "list_count"), UINT),
    )
    name = "nk_list_keys_{}x{}".format(*lister.tile)
    return Variant(name, "key_lists.cu.jinja", lister, params, _THREADS)


def add_key_lists(
    program: Program,
    lister: Lister,
    tensors: Tensors,
    problem: Problem,
    arguments: dict[str, Argument],
) -> dict[str, Argument]:
    """`arguments` are the attention kernel's so far, and this returns the rest. A list is a count,
    and then an entry for each tile. Heads share their lists if the mask cannot tell them apart."""
    assert lister.modifiers.mask
    by_head = NAMES["h"] in walk(lister.modifiers.mask)
    if "mask" in tensors:
        by_head = bool(tensors["mask"].broadcast_to(problem.score_shape).strides[1])
    heads = problem.heads if by_head else 1
    count = problem.batch * heads * ceil_div(problem.seq_q, lister.tile[0])
    stride = 1 + ceil_div(problem.seq_kv, lister.tile[1])
    lists = program.add_scratch("key lists", INT32, (count * stride,))
    added: dict[str, Argument] = {"lists": lists, "list_stride": stride, "listed_heads": heads}
    variant, known = lister_variant(lister), arguments | added | {"list_count": count}
    own = {field.name: known[field.name] for field in variant.params.fields}
    program.steps.append(KernelStep(variant, min(count, _MOST_BLOCKS), own))
    return added
