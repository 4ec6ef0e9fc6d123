"""Runs a Program in NumPy, holding it to the hardware's rules, so that lowering needs no GPU."""

from dataclasses import replace
from math import prod

import ml_dtypes
import numpy as np

from nvrtc_kernels.core.dtypes import E8M0, FP32
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate
from nvrtc_kernels.core.expressions.tree import Element, walk
from nvrtc_kernels.core.kernel import dim3
from nvrtc_kernels.core.program import MemsetStep, Scalar, TensorMap
from tests.support.views import cast


def scale_offsets(axis, elements):
    """As nk::ScaleAxis::offset."""
    per_128, per_32, per_4, per_1, shift, count = axis
    i = np.minimum(np.arange(elements) >> shift, count - 1)
    return i // 128 * per_128 + i // 32 % 4 * per_32 + i // 4 % 8 * per_4 + i % 4 * per_1


def outer_sum(offsets):
    return sum(np.ix_(*offsets))


class Interpreter:
    def __init__(self, program, operands, scalars):
        self.program, self.scalars = program, scalars
        workspace = np.full(program.workspace_bytes, 0xFF, np.uint8)
        self.buffers = {name: (p.storage, p.byte_offset) for name, p in operands.items()}
        self.buffers |= {name: (workspace, offset) for name, offset in program.scratch.items()}

    def run(self):
        kernels = {
            "copy/copy.cu.jinja": self.copy,
            "gemm/sm90.cu.jinja": self.hopper_gemm,
            "gemm/sm80.cu.jinja": self.portable_gemm,
            "gemm/split_k_reduce.cu.jinja": self.split_k_reduce,
            "gemm/collective.cu.jinja": self.collective,
            "quantize/quantize.cu.jinja": self.quantize,
            "quantize/dequantize.cu.jinja": self.dequantize,
        }
        for step in self.program.steps:
            if isinstance(step, MemsetStep):
                storage, offset = self.buffers[step.buffer]
                storage.view(np.uint8)[offset : offset + step.size] = 0
                continue
            self.check_launch(step)
            arguments = {name: self.resolve(value) for name, value in step.arguments.items()}
            with np.errstate(all="ignore"):
                kernels[step.variant.template](step.variant.traits, **arguments)

    def check_launch(self, step):
        assert set(step.arguments) == {field.name for field in step.variant.params.fields}
        assert 1 in (prod(step.cluster), step.variant.cluster_size)
        assert prod(step.cluster) * step.variant.cluster_size == prod(
            step.arguments.get("cluster", step.variant.cluster)
        )
        sizes = max(step.cluster, step.variant.cluster)
        for blocks, cluster in zip(dim3(step.blocks), sizes, strict=True):
            assert blocks > 0
            assert blocks % cluster == 0
        for field in step.variant.params.fields:
            if isinstance(argument := step.arguments[field.name], tuple):
                field.type.packer.pack(*argument)

    def resolve(self, argument):
        if isinstance(argument, list):
            return [self.resolve(each) for each in argument]
        if isinstance(argument, Scalar):
            return self.scalars.get(argument.name, argument.default)
        if not isinstance(argument, TensorMap):
            return argument
        tensor = argument.tensor.broadcast_to(argument.tensor.shape)
        assert tensor.rank in (3, 4)
        assert tensor.size > 0
        assert self.buffers[tensor.buffer][1] % 16 == 0
        assert tensor.shape[-1] == 1 or tensor.strides[-1] == 1
        assert all(stride >= 0 and stride % 16 == 0 for stride in tensor.byte_strides[:-1])
        assert max(argument.box) <= 256
        return self.view(tensor, tensor.shape, tensor.strides)

    def view(self, tensor, shape, strides):
        storage, offset = self.buffers[tensor.buffer]
        byte_strides = [stride * tensor.dtype.size for stride in strides]
        return np.ndarray(shape, tensor.dtype.numpy, storage, offset, byte_strides)

    def locate(self, tensor, dtype, byte_offsets):
        """The whole of a buffer, and indices into it."""
        storage, offset = self.buffers[tensor.buffer]
        assert np.all((offset + byte_offsets) % dtype.size == 0)
        assert np.all(offset + byte_offsets >= 0)
        return storage.view(dtype.numpy), (offset + byte_offsets) // dtype.size

    def gather(self, tensor, dtype, byte_offsets):
        buffer, indices = self.locate(tensor, dtype, byte_offsets)
        return buffer[indices].astype(np.float64)

    def copy(self, traits, source, destination, shape, steps, counts, **p):
        assert all(extent == 1 for extent in shape[p["rank"] :])
        assert counts == tuple(-(-n // step) for n, step in zip(shape, steps, strict=True))
        assert p["pieces"] == prod(counts)
        values = self.view(source, shape, p["source_strides"])
        self.view(destination, shape, p["destination_strides"])[...] = values

    def hopper_gemm(self, traits, **p):
        for name, count in zip("ab", traits.operands.tensor_counts, strict=True):
            p[name] = [x for x in p[name] if x is not None][:count]
        if traits.operands.interleaved:
            p["b"] = [p["b"][0][..., i::2] for i in range(2)]
        launched = traits
        if traits.has_runtime_width:
            assert p["tile_columns"] in (*traits.narrower_widths, traits.tile[1])
            tile = traits.tile[0], p["tile_columns"], traits.tile[2]
            launched = replace(traits, tile=tile, cluster=p["cluster"])
            assert p["stages"] * launched.operand_tile_bytes <= traits.pipeline_bytes
            room = traits.pipeline_bytes + traits.epilogue_bytes
            assert p["one_wave_stages"] * launched.operand_tile_bytes <= room
        assert 2 <= p["stages"] <= p["one_wave_stages"] <= traits.stages
        if p["is_swap_ab"]:
            assert traits.can_swap_ab
            assert p["d_map"].shape[2:] == (p["columns"], p["rows"])
            assert p["c_map"] is None or p["c_map"].shape == p["d_map"].shape
            assert p["rows"] % 8 == 0 or p["d"].buffer in self.program.scratch
        elif p.get("d_map") is not None:
            assert p["columns"] * p["d_map"].itemsize % 16 == 0
        assert traits.stores_directly or (p["c_map"] is None) != p["has_c"]
        self.gemm(launched, p)

    def portable_gemm(self, traits, **p):
        for name, span in (("a", p["rows"]), ("b", p["columns"])):
            is_k_major = getattr(traits.operands, f"{name}_is_k_major")
            shape = (*p["d"].shape[:2], *(span, p["depth"])[:: 1 if is_k_major else -1])
            strides = np.reshape(p[f"{name}_strides"], (-1, 3))
            assert not (strides % 16).any()
            assert all(self.buffers[x.buffer][1] % 16 == 0 for x in p[name])
            pairs = zip(p[name], strides.tolist(), strict=True)
            p[name] = [
                self.view(x, shape, [*(n // x.dtype.size for n in own), 1]) for x, own in pairs
            ]
        self.gemm(traits, p)

    def gemm(self, traits, p):
        operands, sums = traits.operands, []
        for i in range(max(operands.tensor_counts)):
            a, b = (self.factor(traits, name, min(i, len(p[name]) - 1), p) for name in "ab")
            sums.append(a @ b.mT)
        assert sums[0].shape[2:] == (p["rows"], p["columns"])
        assert (p["cluster_tiles_m"], p["cluster_tiles_n"]) == traits.tile_grid(*sums[0].shape[2:])
        assert p["k_steps"] == -(-a.shape[3] // traits.tile[2])
        assert p["inner_batches"] == a.shape[1]
        results = self.finish(operands.epilogue, sums, p)
        d = self.view(p["d"], results.shape, p["d_strides"])
        if operands.grouped:
            assert operands.a_is_k_major  # a box must start on 16 bytes
            ends = self.view(p["offsets"], (p["groups"],), (p["offsets_stride"],))
            d[0, 0], starts = 0, np.maximum.accumulate([0, *ends])
            for group, (start, end) in enumerate(zip(starts, ends, strict=False)):
                d[0, group, start : max(end, 0)] = results[0, group, start : max(end, 0)]
            return
        tiles = prod(d.shape[:2]) * p["cluster_tiles_m"] * p["cluster_tiles_n"]
        assert p["whole_tiles"] + p["split_tiles"] == tiles
        splits = -(-p["k_steps"] // p["split_steps"])
        assert p["units"] == p["whole_tiles"] + splits * p["split_tiles"]
        if p["split_tiles"]:
            self.unfinished = d, results, splits * p["split_tiles"]
        else:
            d[...] = results

    def split_k_reduce(self, traits, partials, partial_size, tile_shape, **p):
        d, results, count = self.unfinished
        assert partials.size == count * tile_shape[2] * tile_shape[3] * partial_size
        d[...] = results

    def finish(self, epilogue, sums, p):
        shape = sums[0].shape
        c = self.view(p["c"], shape, p["c_strides"]).astype(np.float64) if p["has_c"] else 0
        names = ("acc0", "acc1") if epilogue.paired else ("acc",)
        known = {x: p["alpha"] * y + p["beta"] * c for x, y in zip(names, sums, strict=True)}
        outer, inner, *place = np.indices(shape, sparse=True)
        known |= zip("nm" if epilogue.transposed else "mn", place, strict=True)
        known["g"] = outer * shape[1] + inner
        known |= {f"p.{param}": p[param] for param, used in epilogue.inputs if used.axes is None}
        for node in walk(epilogue.tree):
            if isinstance(node, Element):
                extents, strides = p[f"{node.param}_shape"], p[f"{node.param}_strides"]
                assert p[node.param].dtype is node.dtype
                assert not node.is_bare or strides[-1] == 1 or extents[-1] == 1
                known[node.param] = self.view(p[node.param], extents, strides)
        known = {name: Bounded(np.asarray(x)) for name, x in known.items()}
        values = evaluate(epilogue.tree, known, epilogue.real).value
        return np.broadcast_to(cast(values, epilogue.out_dtype.numpy), shape)

    def factor(self, traits, name, tensor, p):
        """Fetches scales no more often than the kernel does."""
        operands, data = traits.operands, p[name][tensor]
        assert data.dtype == getattr(operands, f"dtype_{name}").numpy
        data = (data if getattr(operands, f"{name}_is_k_major") else data.mT).astype(np.float64)
        if (scales := p.get(f"{name}_scales", [None] * 2)[tensor]) is None:
            return data
        layout, (outer, inner, span, depth) = p[f"{name}_scale_strides"][tensor], data.shape
        lines, k = np.arange(span), np.arange(depth)
        lines -= lines % (operands.column_group if name == "b" else 1)
        steps = k // 128 if operands.scaling.name == "EACH_STEP" else 0 * k
        along = [np.arange(outer) * layout[0], np.arange(inner) * layout[1]]
        along += [scale_offsets(layout[3:9], span)[lines], layout[2] * steps]
        words = outer_sum(along)
        assert np.all((self.buffers[scales.buffer][1] + words) % 4 == 0)
        if operands.converts:
            assert layout[9] == -(-depth // 32)
            return data * self.gather(scales, E8M0, words + k % 128 // 32)
        return data * self.gather(scales, FP32, words)

    def collective(self, traits, a, b, c, d, alpha, beta, **p):
        a = a if traits.operands.a_is_k_major else a.mT
        b = b.mT if traits.operands.b_is_k_major else b
        assert (*d.shape, a.shape[2]) == tuple(p[name] for name in ("batch", "m", "n", "k"))
        for scale in filter(None, (p["a_scale"], p["b_scale"])):
            alpha *= self.gather(scale, FP32, 0)
        sums = alpha * (a.astype(np.float64) @ b.astype(np.float64))
        d[...] = sums + beta * c.astype(np.float64) if beta else sums

    def tiles(self, p):
        """The two sides' views, and the offset of each scale of every whole tile."""
        counts = p["tile_counts"][: p["rank"]][::-1]
        assert p["tiles"] == prod(counts)
        shape = (*counts[:-2], p["rows"], p["columns"])
        views = []
        for side in ("from", "to"):
            tensor, strides = p[side], p[f"{side}_strides"][: p["rank"]][::-1]
            views.append(self.view(tensor, shape, strides if p["rows"] else [0] * len(shape)))
            if p[f"{side}_is_aligned"] and p["rows"]:
                unit = 8 if tensor.dtype.size == 1 else 16
                starts = zip(views[-1].strides[:-1], shape[:-1], strict=True)
                assert strides[-1] == 1
                assert self.buffers[tensor.buffer][1] % unit == 0
                assert all(stride % unit == 0 or n == 1 for stride, n in starts)
        batch = zip(counts[:-2], p["scale_strides"][2 : p["rank"]][::-1], strict=True)
        along = [np.arange(n) * stride for n, stride in batch]
        along.append(scale_offsets(p["scale_rows"], 128 * counts[-2]))
        along.append(scale_offsets(p["scale_columns"], 128 * counts[-1]))
        return *views, outer_sum(along)

    def dequantize(self, traits, **p):
        data, result, offsets = self.tiles(p)
        values = data.astype(np.float64)
        if p["scale_bytes"]:
            dtype = {1: E8M0, 4: FP32}[p["scale_bytes"]]
            values *= self.gather(p["scales"], dtype, offsets[..., : p["rows"], : p["columns"]])
        result[...] = values.astype(np.float32)

    def quantize(self, traits, **p):
        source, data, offsets = self.tiles(p)
        if p["only_measure"]:
            return
        live = np.s_[..., : p["rows"], : p["columns"]]
        values = np.zeros(offsets.shape, np.float32)
        values[live] = source
        buffer, indices = self.locate(p["scales"], traits.scale, offsets)
        amaxes = np.zeros(len(buffer), np.float32)
        np.maximum.at(amaxes, indices, np.abs(values))
        largest = np.float32(ml_dtypes.finfo(data.dtype).max)
        if traits.scale is E8M0:
            fraction, exponent = np.frexp(amaxes[indices].astype(np.float64) / largest)
            scales = np.where(fraction, 2.0 ** (exponent - (fraction == 0.5)), 0).clip(2.0**-127)
        else:
            scales = np.where(amaxes[indices], amaxes[indices] / largest, 1)
        buffer[indices] = scales
        data[...] = (values / scales.astype(np.float32))[live].clip(-largest, largest)
