"""The interpreter's kernels for low-bit weights. They find each field as the real ones do."""

from math import prod

import numpy as np

from nvrtc_kernels.core.dtypes import E8M0, INT32, UINT8
from nvrtc_kernels.core.weight_formats import Encoding
from nvrtc_kernels.ops.weights import reference
from nvrtc_kernels.ops.weights.lowering import PARTS
from nvrtc_kernels.ops.weights.packed import Packing
from nvrtc_kernels.ops.weights.scheme import Scheme


def packing_of(layout, n, k, ordered=False):
    names = {Encoding.UINT4: "int4", Encoding.INT8: "int8"}
    name = names.get(layout.encoding, "mxfp4" if layout.scale is E8M0 else "nvfp4")
    return Packing(Scheme(name, layout.group, layout.scale.name, layout.has_zeros, ordered), n, k)


class WeightKernels:
    def weight_kernels(self):
        return {
            "gemm/converting.cu.jinja": self.converting_gemm,
            "weights/repack.cu.jinja": self.repack,
            "weights/quantize.cu.jinja": self.quantize_weights,
            "weights/dequantize.cu.jinja": self.dequantize_weights,
            "weights/permute.cu.jinja": self.permute,
        }

    def packed_bytes(self, tensor, lead, strides, packing):
        assert self.buffers[tensor.buffer][1] % 16 == 0
        assert not any(stride % 16 for stride in strides)
        return self.view(tensor, packing.dense("", lead).shape, (*strides, 0, 1))

    def packed_values(self, tensor, lead, strides, packing):
        """In their packed order."""
        fields = reference.unpack_on_host(
            self.packed_bytes(tensor, lead, strides, packing), packing
        )
        return reference.values_of_fields(fields, packing.scheme.weights)

    def converting_gemm(self, traits, **p):
        layout, batch = traits.operands.packed, self.batch_of(p)
        if traits.operands.gathers:
            a, stride = (
                (p["gathered"], p["gathered_stride"])
                if "gathered" in p
                else (p["a"][0], p["a_strides"][2])
            )
            p["a"] = [self.gathered(a, stride, p)]
        elif traits.family == "portable":
            p["a"] = self.by_address(p["a"], p["a_strides"], (*batch, p["rows"], p["depth"]))
        else:
            p["a"] = [p["a"]]
        if layout:
            packing = packing_of(layout, p["columns"], p["depth"])
            pairs = zip(p["b"], np.reshape(p["b_strides"], (-1, 3)).tolist(), strict=True)
            p["b"] = [self.packed_values(x, batch, own[:2], packing) for x, own in pairs]
        elif traits.family == "portable":
            p["b"] = self.by_address(p["b"], p["b_strides"], (*batch, p["columns"], p["depth"]))
        self.gemm(traits, p)

    def dequantize_weights(self, traits, packed, packed_stride, to, matrices, rows, depth, **p):
        packing = packing_of(traits.layout, rows, depth)
        values = self.packed_values(packed, (matrices,), (packed_stride,), packing)
        result = self.view(to, values.shape, p["to_strides"])
        if p["to_is_aligned"]:
            assert self.buffers[to.buffer][1] % 16 == 0
            assert depth == 1 or result.strides[-1] == result.itemsize
        result[...] = values.astype(np.float32)

    def permute(self, bits, packed, packed_stride, sources_at, matrices, rows, depth, **p):
        source, result = (
            self.view(p[name], (matrices, rows, depth), p[f"{name}_strides"])
            for name in ("from", "to")
        )
        assert 8 * source.itemsize == bits
        own = np.broadcast_to(np.arange(matrices)[:, None], (matrices, rows))
        if p["offsets"]:
            ends = [end for _, end in self.spans(p, p["groups"], rows)]
            own = np.searchsorted(ends, np.arange(rows), "right").clip(max=len(ends) - 1)[None]
        offsets = own[..., None] * packed_stride + sources_at + 4 * np.arange(depth)
        result[...] = np.take_along_axis(
            source, self.gather(packed, INT32, offsets).astype(int), -1
        )

    def quantize_weights(self, traits, matrices, rows, depth, groups, **p):
        w = self.view(p["from"], (matrices, rows, depth), p["from_strides"])
        scheme = packing_of(traits.layout, rows, depth).scheme
        fields = reference.quantize_on_host(w, scheme, depth // groups)
        names = ("codes", "scales", "zeros", "order", "global_scales")
        for name, values in zip(names, fields, strict=True):
            if values is not None:
                self.view(p[name], (values.size,), (1,))[...] = values.ravel()

    def repack(self, traits, packed, packed_stride, matrices, rows, depth, groups, **p):
        if p["only_sort"]:
            return
        layout = traits.layout
        packing = packing_of(layout, rows, depth, p["is_ordered"])
        raw = self.packed_bytes(packed, (matrices,), (packed_stride,), packing)
        shapes = [(rows, depth), (rows, groups), (rows, groups), (1, depth), (1, 1)]
        stored = {
            name: Stored(self, tensor, storage, (matrices, *shape))
            for name, tensor, storage, shape in zip(
                PARTS, p["parts"], p["storage"], shapes, strict=True
            )
            if tensor
        }
        scale_bits = f"u{layout.scale.size}"
        if traits.direction == "unpack":
            fields = reference.unpack_on_host(raw, packing)
            group = depth // max(groups, 1)
            in_order = np.broadcast_to(np.arange(depth) // max(group, 1), (matrices, depth))
            values = {
                "data": fields.codes,
                "scale": fields.scale.view(scale_bits)[..., :groups],
                "zero": fields.zero is not None and fields.zero[..., :groups],
                "order": (in_order if fields.order is None else fields.order)[:, None],
            }
            if fields.global_scale is not None:
                values["global_scale"] = fields.global_scale.view("u4")[:, None, None]
            for name, each in stored.items():
                each.write(values[name])
            return
        read = {name: each.read() for name, each in stored.items()}
        nothing = np.zeros((matrices, rows, groups))
        overall = np.full(matrices, p["number"], np.float32)
        fields = reference.Fields(
            read.get("data", np.zeros((matrices, rows, depth))).astype(np.uint8),
            read.get("scale", nothing).astype(scale_bits).view(layout.scale.numpy),
            read.get("zero", nothing).astype(np.uint8) if layout.has_zeros else None,
            read["order"][:, 0] if p["is_ordered"] else None,
            read["global_scale"].view(np.float32).ravel() if "global_scale" in read else overall,
        )
        raw[...] = reference.pack_on_host(fields, packing)._bytes


class Stored:
    """As nk::weights::Stored."""

    def __init__(self, interpreter, tensor, storage, shape):
        *strides, self.size, row_shift, column_shift, places, self.bias = storage
        matrix, row, column = np.indices(shape, sparse=True)
        at = matrix * strides[0] + (row >> row_shift) * strides[1]
        at = at + (column >> column_shift) * strides[2]
        self.count = 1 << row_shift + column_shift
        field = (row if row_shift else column) % self.count
        self.shifts = np.broadcast_to(4 * (places >> 4 * field & 15), shape).astype(np.uint64)
        raw, self.at = interpreter.locate(tensor, UINT8, at)
        self.words, self.at = (
            raw[: len(raw) // self.size * self.size].view(f"u{self.size}"),
            self.at // self.size,
        )
        assert prod(shape) == self.at.size

    def read(self):
        bits = self.words[self.at].astype(np.uint32) + np.uint32(self.bias)
        return bits if self.count == 1 else bits >> self.shifts & 15

    def write(self, fields):
        totals = np.zeros(len(self.words), np.uint64)
        np.bitwise_or.at(totals, self.at, fields.astype(np.uint64) << self.shifts)
        self.words[self.at] = totals[self.at] - np.uint64(self.bias)
