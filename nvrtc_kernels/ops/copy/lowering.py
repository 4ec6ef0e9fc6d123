"""Adds copies to a program, for the views that TMA cannot address."""

from dataclasses import dataclass
from functools import cache
from math import inf, prod

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.tensor import Tensor, merge_axes

MAX_RANK = 8
_BITS = {1: "unsigned char", 2: "nk::uint16_t", 4: "nk::uint32_t", 8: "nk::uint64_t"}


@dataclass(frozen=True)
class CopyTraits:
    source: str
    destination: str
    warps: int = 8
    run_length: int = 512
    side: int = 64  # of a square that is transposed


@cache
def copy_variant(source: DType, destination: DType) -> Variant:
    """A plain copy moves bits, so dtypes of one size share it. The other kind converts."""
    if source is destination:
        name = f"nk_copy_{source.bits}bit"
        traits = CopyTraits(_BITS[source.size], _BITS[source.size])
    else:
        name = f"nk_copy_{source}_to_{destination}"
        traits = CopyTraits(source.cpp, destination.cpp)
    params = declare_params(
        source=pointer_to(f"const {traits.source}"),
        destination=pointer_to(traits.destination),
        **dict.fromkeys(("shape", "steps", "counts"), LONG.array(MAX_RANK)),
        **dict.fromkeys(("source_strides", "destination_strides"), LONG.array(MAX_RANK)),
        pieces=LONG,
        **dict.fromkeys(("rank", "transposes"), INT),
    )
    threads, blocks = 32 * traits.warps, 4 if source.bits < 64 else 2
    return Variant(name, "copy/copy.cu.jinja", traits, params, threads, blocks_per_sm=blocks)


def add_copy(program: Program, source: Tensor, destination: Tensor) -> None:
    """`source` broadcasts to the shape of `destination`, which is not empty."""
    whole = source.broadcast_to(destination.shape)
    views = [view.permuted(destination.order) for view in (whole, destination)]
    shape, strides = merge_axes(views[0].shape, [view.strides for view in views])
    if len(shape) > MAX_RANK:
        raise UnsupportedError(
            f"Copying {source.buffer} to {destination.buffer} takes {len(shape)} separate axes, "
            f"and {MAX_RANK} is the limit. Make the operands contiguous."
        )
    # Each axis's extent and two strides, innermost first.
    axes = [*zip(shape, *strides, strict=True)][::-1] + [(1, 0, 0)] * (MAX_RANK - len(shape))
    nearest = min(range(MAX_RANK), key=lambda i: abs(axes[i][1]) or inf)
    transposes = nearest > 0 and axes[0][1] != 0
    warps, run, side = CopyTraits.warps, CopyTraits.run_length, CopyTraits.side
    rows = (run, warps) if axes[1][0] >= warps else (warps * run, 1)
    if axes[0][0] <= run // 2:
        rows = run // 2, 2 * warps
    piece = (side, side) if transposes else rows
    axes.insert(1, axes.pop(nearest if transposes else 1))
    extents, source_strides, destination_strides = zip(*axes, strict=True)
    steps = piece + (1,) * (MAX_RANK - 2)
    counts = tuple(map(ceil_div, extents, steps))
    arguments: dict[str, Argument] = {
        "source": source,
        "destination": destination,
        "shape": extents,
        "steps": steps,
        "counts": counts,
        "source_strides": source_strides,
        "destination_strides": destination_strides,
        "pieces": prod(counts),
        "rank": max(len(shape), 2),
        "transposes": transposes,
    }
    program.add_kernel(copy_variant(source.dtype, destination.dtype), prod(counts), arguments)


def add_repack(program: Program, tensor: Tensor, expand: bool = False) -> Tensor:
    """A copy in scratch memory that TMA can read. Broadcast outer axes stay so, unless `expand`."""
    shape = tensor.shape if expand else (*tensor.without_repeats().shape[:-1], tensor.shape[-1])
    packed = program.add_scratch(f"repacked {tensor.buffer}", tensor.dtype, shape)
    add_copy(program, tensor.with_axes(shape, tensor.strides), packed)
    return packed.broadcast_to(tensor.shape)


def add_stacked(program: Program, tensor: Tensor) -> Tensor:
    """Its matrices along one batch axis: a view if there is one, or else a copy."""
    *lead, rows, columns = tensor.shape
    extents, (strides,) = merge_axes(tuple(lead), [tensor.strides])
    if len(extents) > 1:
        dense = program.add_scratch(f"stacked {tensor.buffer}", tensor.dtype, tensor.shape)
        add_copy(program, tensor, dense)
        return add_stacked(program, dense)
    return tensor.with_axes((prod(lead), rows, columns), (sum(strides), *tensor.strides[-2:]))
