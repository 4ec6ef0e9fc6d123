"""Adds the steps that make and read packed weights to a program."""

from collections.abc import Mapping
from functools import cache
from math import prod
from typing import Any, NamedTuple

from nvrtc_kernels.core.dtypes import FP32, INT32, UINT8, DType
from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import FLOAT, INT, LONG, UINT, ParamType, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program, Scalar, Single, tma_can_read
from nvrtc_kernels.core.tensor import Shape, Tensor, merge_axes
from nvrtc_kernels.core.weight_formats import Storage, WeightFormat
from nvrtc_kernels.ops.arch.sm80 import WARP_THREADS
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack, add_stacked, copy_variant
from nvrtc_kernels.ops.weights.layout import BLOCK_DEPTH, BLOCK_ROWS, Layout
from nvrtc_kernels.ops.weights.packed import Packing
from nvrtc_kernels.ops.weights.scheme import Scheme

PARTS = ("data", "scale", "zero", "order", "global_scale")  # as nk::weights::Part

_THREADS, _PERMUTING_THREADS = 256, 512
_BLOCKS_ACROSS = 4  # that a thread block dequantises side by side
_STORAGE = ParamType("nk::weights::Storage", "qqqiiiII4x", 8)
_EXTENTS = dict.fromkeys(("matrices", "rows", "depth"), UINT)
_PLAIN = Storage((UINT8,))


class _Traits(NamedTuple):
    layout: Layout
    dtype: DType | None = None
    direction: str | None = None
    blocks_across: int = _BLOCKS_ACROSS


@cache
def repack_variant(layout: Layout, direction: str) -> Variant:
    """`direction` is "pack" or "unpack"."""
    params = declare_params(
        parts=pointer_to("char").array(len(PARTS)),
        storage=_STORAGE.array(len(PARTS)),
        packed=pointer_to("char"),
        packed_stride=LONG,
        **_EXTENTS,
        groups=UINT,
        number=FLOAT,
        **dict.fromkeys(("is_ordered", "only_sort"), INT),
    )
    name, traits = f"nk_{direction}_{layout.label}", _Traits(layout, direction=direction)
    return Variant(name, "weights/repack.cu.jinja", traits, params, _THREADS)


@cache
def quantize_variant(layout: Layout, dtype: DType) -> Variant:
    params = declare_params(
        **{"from": pointer_to(f"const {dtype.cpp}")},
        from_strides=LONG.array(3),
        **dict.fromkeys(("codes", "zeros"), pointer_to(UINT8.cpp)),
        scales=pointer_to(layout.scale.cpp),
        global_scales=pointer_to("float"),
        amaxes=pointer_to("unsigned"),
        **_EXTENTS,
        groups=UINT,
        only_measure=INT,
    )
    name = f"nk_quantize_{dtype}_to_{layout.label}"
    return Variant(name, "weights/quantize.cu.jinja", _Traits(layout, dtype), params, _THREADS)


@cache
def _dequantize_variant(layout: Layout, dtype: DType) -> Variant:
    params = declare_params(
        packed=pointer_to("const char"),
        packed_stride=LONG,
        to=pointer_to(dtype.cpp),
        to_strides=LONG.array(3),
        **_EXTENTS,
        to_is_aligned=INT,
    )
    name, template = f"nk_dequantize_{layout.label}_to_{dtype}", "weights/dequantize.cu.jinja"
    return Variant(name, template, _Traits(layout, dtype), params, _THREADS, blocks_per_sm=4)


@cache
def permute_variant(bits: int) -> Variant:
    params = declare_params(
        **{"from": pointer_to(f"const nk::uint{bits}_t")},
        to=pointer_to(f"nk::uint{bits}_t"),
        **dict.fromkeys(("from_strides", "to_strides"), LONG.array(3)),
        packed=pointer_to("const char"),
        offsets=pointer_to("const int"),
        **dict.fromkeys(("packed_stride", "sources_at", "offsets_stride"), LONG),
        **_EXTENTS,
        groups=UINT,
    )
    name = f"nk_permute_{bits}bit"
    return Variant(name, "weights/permute.cu.jinja", bits, params, _PERMUTING_THREADS)


def dequantize_variants(scheme: Scheme, dtype: DType) -> list[Variant]:
    own = [
        _dequantize_variant(scheme.layout, dtype),
        *[permute_variant(dtype.bits)] * scheme.ordered,
    ]
    return [*own, copy_variant(UINT8, UINT8), copy_variant(dtype, dtype)]


def add_pack(
    program: Program, parts: Mapping[str, Tensor], packed: Tensor, packing: Packing, group: int
) -> None:
    lead, own = packed.shape[:-2], packing.scheme.format
    stacks = {
        name: add_stacked(program, _as_matrices(program, name, x, lead))
        for name, x in parts.items()
        if x.size
    }
    _add_pack(program, _stored(own, stacks), packed, packing, group)


def add_unpack(
    program: Program, packed: Tensor, parts: Mapping[str, Tensor], packing: Packing, group: int
) -> None:
    stacks, lead = {}, packed.shape[:-2]
    for name, x in parts.items():
        if x.size:
            stacks[name] = add_stacked(program, _as_matrices(program, name, x, lead))
        if program.steps:  # a copy, which would take the results in their place
            raise UnsupportedError(f"{x.buffer} has strides {x.strides}. Make it contiguous.")
    stored, packed = _stored(packing.scheme.format, stacks), add_stacked(program, packed)
    _add_repack(program, "unpack", stored, packed, packing, group)


def add_quantize(
    program: Program, source: Tensor, packed: Tensor, packing: Packing, group: int
) -> None:
    scheme, n, k = packing.scheme, packing.n, packing.k
    count, layout = prod(packed.shape[:-2]), scheme.layout
    if source.size == 0:
        _add_pack(program, {}, packed, packing, group)
        return

    def scratch(name: str, dtype: DType, *shape: int) -> Tensor:
        name = program.add_scratch(name, dtype, (count * prod(shape),)).buffer
        return Tensor.dense(name, dtype, (count, *shape))

    parts = {
        "data": scratch("codes", UINT8, n, k),
        "scale": scratch("scales", layout.scale, n, k // group),
    }
    amaxes = None
    if layout.has_zeros:
        parts["zero"] = scratch("zeros", UINT8, n, k // group)
    if scheme.format.has_global_scale:
        parts["global_scale"] = scratch("global scales", FP32, 1, 1)
        program.add_memset(amaxes := scratch("amaxes", INT32))
    source = add_stacked(program, source)
    arguments: dict[str, Argument] = {"from": source, "from_strides": source.strides}
    arguments |= {"codes": parts["data"], "scales": parts["scale"], "zeros": parts.get("zero")}
    arguments |= {"global_scales": parts.get("global_scale"), "amaxes": amaxes}
    arguments |= _extents(count, packing) | {"groups": k // group}
    blocks = ceil_div(parts["scale"].size * WARP_THREADS, _THREADS)
    for only_measure in (True, False) if amaxes else (False,):
        variant = quantize_variant(layout, source.dtype)
        program.add_kernel(variant, blocks, arguments | {"only_measure": only_measure})
    _add_pack(program, {x: (parts[x], _PLAIN) for x in parts}, packed, packing, group)


def add_dequantize(program: Program, packed: Tensor, packing: Packing, result: Tensor) -> None:
    """`result` is (..., N, K), and not empty."""
    lead, packed = result.shape[:-2], add_stacked(program, packed)
    is_stack = len(merge_axes(lead, [result.strides])[0]) <= 1
    name = f"dense {result.buffer}"
    whole = result if is_stack else program.add_scratch(name, result.dtype, result.shape)
    to = final = add_stacked(program, whole)
    if packing.scheme.ordered:
        to = program.add_scratch(f"sorted {result.buffer}", result.dtype, final.shape)
    arguments: dict[str, Argument] = {"to": to, "to_strides": to.strides}
    arguments |= {"packed": packed, "packed_stride": packed.strides[0]}
    arguments |= _extents(prod(lead), packing) | {"to_is_aligned": tma_can_read(to)}
    across = ceil_div(packing.k, _BLOCKS_ACROSS * BLOCK_DEPTH)
    tiles = prod(lead) * ceil_div(packing.n, BLOCK_ROWS) * across
    program.add_kernel(_dequantize_variant(packing.scheme.layout, result.dtype), tiles, arguments)
    if to is not final:
        add_permute(program, to, final, packed, packing, inverse=True)
    if not is_stack:
        add_copy(program, whole, result)


def add_permute(
    program: Program,
    source: Tensor,
    result: Tensor,
    packed: Tensor,
    packing: Packing,
    offsets: Tensor | None = None,
    inverse: bool = False,
) -> None:
    """All three are stacks. A row takes the order of its own matrix, or else of its group's."""
    matrices, rows, depth = result.shape
    arguments: dict[str, Argument] = {
        "from": source,
        "from_strides": source.strides,
        "to": result,
        "to_strides": result.strides,
        "packed": packed,
        "packed_stride": packed.strides[0],
        "sources_at": packing.scheme.layout.order_at(packing.n, packing.k, inverse),
        "offsets": offsets,
        "offsets_stride": offsets.strides[0] if offsets else 0,
        "groups": packed.shape[0],
        "matrices": matrices,
        "rows": rows,
        "depth": depth,
    }
    program.add_kernel(permute_variant(source.dtype.bits), matrices * rows, arguments)


Stored = Mapping[str, tuple[Tensor, Storage]]


def _stored(own: WeightFormat, stacks: Mapping[str, Tensor]) -> Stored:
    return {name: (x, getattr(own, name, _PLAIN)) for name, x in stacks.items()}


def _as_matrices(program: Program, name: str, part: Tensor, lead: Shape) -> Tensor:
    """With the leading axes of the weights, and then two more."""
    if name == "global_scale":
        strides = part.strides[: len(lead)] if part.size > 1 else (0,) * len(lead)
        return part.with_axes((*lead, 1, 1), (*strides, 0, 0))
    if name == "order":
        whole = part.broadcast_to((*lead, part.shape[-1]))
        return whole.with_axes(
            (*lead, 1, whole.shape[-1]), (*whole.strides[:-1], 0, whole.strides[-1])
        )
    if part.rank == len(lead) + 2:
        return part
    if len(merge_axes(part.shape[-2:], [part.strides[-2:]])[0]) > 1:
        part = add_repack(program, part, expand=True)
    shape = (*part.shape[:-2], prod(part.shape[-2:]))
    return part.with_axes(shape, (*part.strides[:-2], part.strides[-1]))


def _add_pack(
    program: Program, stored: Stored, packed: Tensor, packing: Packing, group: int
) -> None:
    program.add_memset(packed)  # for its padding
    stack = add_stacked(program, packed)
    if packing.scheme.ordered:
        _add_repack(program, "pack", stored, stack, packing, group, only_sort=True)
    _add_repack(program, "pack", stored, stack, packing, group)


def _add_repack(
    program: Program,
    direction: str,
    stored: Stored,
    packed: Tensor,
    packing: Packing,
    group: int,
    only_sort: bool = False,
) -> None:
    count, scheme = packed.shape[0], packing.scheme
    storage: list[Single] = [_storage(*stored[x]) if x in stored else None for x in PARTS]
    arguments: dict[str, Argument] = {
        "parts": [stored[name][0] if name in stored else None for name in PARTS],
        "storage": storage,
        "packed": packed,
        "packed_stride": packed.strides[0],
        **_extents(count, packing),
        "groups": packing.k // group,
        "number": Scalar("global_scale_number", default=1),
        "is_ordered": scheme.ordered,
        "only_sort": only_sort,
    }
    work = count * (packing.k if only_sort else packed.shape[-1] // 4)
    program.add_kernel(
        repack_variant(scheme.layout, direction), ceil_div(work, _THREADS), arguments
    )


def _storage(stack: Tensor, storage: Storage) -> Shape:
    strides = (stack.transposed() if storage.transposed else stack).byte_strides
    shifts = (count.bit_length() - 1 for count in storage.fields_per_element)
    return *strides, stack.dtype.size, *shifts, storage.places, storage.bias


def _extents(matrices: int, packing: Packing) -> dict[str, Any]:
    return {"matrices": matrices, "rows": packing.n, "depth": packing.k}
