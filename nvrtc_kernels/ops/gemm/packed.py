"""Packed weights as a GEMM's `b`: from the call, through its checks, to a kernel's operands."""

from dataclasses import replace
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import UINT8
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.weights.packed import PackedWeights, Packing
from nvrtc_kernels.ops.weights.scheme import Scheme


class PackedB(NamedTuple):
    """What a call's options say of its packed weights."""

    packings: tuple[tuple[str, Packing], ...]  # by name
    transposed: bool
    orders_differ: bool = False  # so that no one order of a's columns serves the pair

    @property
    def packing(self) -> Packing:
        return self.packings[0][1]

    @property
    def scheme(self) -> Scheme:
        return self.packing.scheme._replace(ordered=any(x.scheme.ordered for _, x in self.packings))

    @property
    def layout(self) -> str:
        return "col" if self.transposed else "row"


def split_packed(call: Call, names: tuple[str, ...], option: str = "packed") -> Call:
    """Replaces any packed weights by their bytes, and describes them under `option`."""
    arrays = call.arrays
    given = {name: arrays[name] for name in names if name in arrays}
    if PackedWeights not in map(type, given.values()):
        return call
    first, *others = given.values()
    orders_differ = False
    for other in others:
        if type(first) is not type(other) or _kind(first) != _kind(other):
            raise SpecError(
                f"{names[0]} is a pair, whose matrices differ in their format, group size, scales "
                "or shape. Pack the two alike."
            )
        orders_differ = first._origin.order != other._origin.order
    arrays.update({name: x._bytes for name, x in given.items()})
    packings = tuple([(name, x._packing) for name, x in given.items()])
    key = option, PackedB(packings, first._transposed, orders_differ)
    return Call(arrays, call.scalars, Options((*call.options, key)))


def with_shapes(tensors: Tensors, packed: PackedB | None) -> Tensors:
    """Gives the bytes the shape of their weights. Only the batch axes' strides are then real."""
    views = dict(tensors)
    for name, packing in packed.packings if packed else ():
        packing.require_fit(tensors[name])
        raw = replace(tensors[name], dtype=UINT8)
        view = raw.with_axes((*raw.shape[:-2], packing.n, packing.k), (*raw.strides[:-2], 0, 1))
        views[name] = view.transposed() if packed and packed.transposed else view
    return views


def as_bytes(view: Tensor, packing: Packing) -> Tensor:
    """The inverse."""
    row = packing.dense(view.buffer, ())
    return view.with_axes((*view.shape[:-2], *row.shape), (*view.strides[:-2], *row.strides))


def _kind(weights: PackedWeights) -> tuple[object, ...]:
    packing = weights._packing
    return packing.scheme._replace(ordered=False), packing.n, packing.k, weights._transposed
