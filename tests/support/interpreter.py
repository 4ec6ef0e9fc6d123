"""Runs a Program in NumPy, holding it to the hardware's rules, so that lowering needs no GPU."""

from dataclasses import replace
from itertools import pairwise
from math import prod

import ml_dtypes
import numpy as np

from nvrtc_kernels.core.dtypes import E8M0, FP32
from nvrtc_kernels.core.expressions.evaluate import Bounded, evaluate
from nvrtc_kernels.core.expressions.tree import Element, walk
from nvrtc_kernels.core.kernel import dim3
from nvrtc_kernels.core.program import MemsetStep, Scalar, TensorMap
from tests.support.moe_interpreter import MoeKernels
from tests.support.views import cast
from tests.support.weights_interpreter import WeightKernels

JOINS = {"sum": np.add, "max": np.maximum}


def scale_offsets(axis, elements):
    """As nk::ScaleAxis::offset."""
    per_128, per_32, per_4, per_1, shift, count = axis
    i = np.minimum(np.arange(elements) >> shift, count - 1)
    return i // 128 * per_128 + i // 32 % 4 * per_32 + i // 4 % 8 * per_4 + i % 4 * per_1


def outer_sum(offsets):
    return sum(np.ix_(*offsets))


class Interpreter(WeightKernels, MoeKernels):
    def __init__(self, program, operands, scalars):
        self.program, self.scalars = program, scalars
        workspace = np.full(program.workspace_bytes, 0xFF, np.uint8)
        self.buffers = {name: (p.storage, p.byte_offset) for name, p in operands.items()}
        self.buffers |= {name: (workspace, offset) for name, offset in program.scratch.items()}
        for name, (base, offset) in program.views.items():
            self.buffers[name] = self.buffers[base][0], self.buffers[base][1] + offset

    def run(self):
        kernels = {
            "copy/copy.cu.jinja": self.copy,
            "gemm/sm90.cu.jinja": self.hopper_gemm,
            "gemm/sm80.cu.jinja": self.portable_gemm,
            "gemm/split_k_reduce.cu.jinja": self.split_k_reduce,
            "gemm/join_partials.cu.jinja": self.join_partials,
            "gemm/collective.cu.jinja": self.collective,
            "quantize/quantize.cu.jinja": self.quantize,
            "quantize/rows.cu.jinja": self.quantize_rows,
            "quantize/dequantize.cu.jinja": self.dequantize,
            **self.weight_kernels(),
            **self.moe_kernels(),
        }
        for step in self.program.steps:
            if isinstance(step, MemsetStep):
                storage, offset = self.buffers[step.buffer]
                storage.view(np.uint8)[offset : offset + step.size] = 0
                continue
            self.check_launch(step)
            arguments = {
                name: self.resolve(value, "k_grouped" in step.variant.name and name in ("a", "b"))
                for name, value in step.arguments.items()
            }
            with np.errstate(all="ignore"):
                kernels[step.variant.template](step.variant.traits, **arguments)

    def check_launch(self, step):
        assert set(step.arguments) == {field.name for field in step.variant.params.fields}
        assert 1 in (prod(step.cluster), step.variant.cluster_size)
        cluster = step.arguments.get("cluster", step.variant.cluster)
        if step.arguments.get("plan", True) is None:
            cluster = step.blocks[:1]
        if step.arguments.get("split_tiles") and not step.arguments["partials"]:
            assert prod(cluster) == 1
            cluster = (step.arguments["units"] / step.arguments["split_tiles"],)
            assert step.blocks == (step.arguments["split_tiles"], *cluster, 1)
        assert prod(step.cluster) * step.variant.cluster_size == prod(cluster)
        sizes = max(step.cluster, step.variant.cluster)
        for blocks, cluster in zip(dim3(step.blocks), sizes, strict=True):
            assert blocks > 0
            assert blocks % cluster == 0
        for field in step.variant.params.fields:
            if isinstance(argument := step.arguments[field.name], tuple):
                field.type.packer.pack(*argument)

    def resolve(self, argument, skips_rows=False):
        if isinstance(argument, list):
            return [self.resolve(each, skips_rows) for each in argument]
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
        if skips_rows:
            _, starts, rows, columns = tensor.shape  # each start skips one more row
            assert (starts, tensor.strides[1]) == (rows, tensor.strides[2])
            tensor = tensor.with_axes((1, 1, rows, columns), tensor.strides)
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
        whole = storage.view(np.uint8)[: storage.nbytes // dtype.size * dtype.size]
        return whole.view(dtype.numpy), (offset + byte_offsets) // dtype.size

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
        if traits.operands.gathers:
            p["a"] = [self.gathered(p["gathered"], p["gathered_stride"], p)]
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
            assert p["d_maps"][0].shape[2:] == (p["columns"], p["rows"])
            assert p["c_map"] is None or p["c_map"].shape == p["d_maps"][0].shape
            assert p["rows"] % 8 == 0 or p["d"][0].buffer in self.program.scratch
        elif "d_maps" in p:
            assert [x is not None for x in p["d_maps"]] == [p["has_d_map"]] + [True] * len(
                p["d"][1:]
            )
            for d, view in zip(p["d"], p["d_maps"], strict=True):
                is_padded = d.buffer in self.program.scratch
                assert view is None or is_padded or p["columns"] * view.itemsize % 16 == 0
        assert traits.stores_directly or (p["c_map"] is None) != p["has_c"]
        self.gemm(launched, p)

    def portable_gemm(self, traits, **p):
        for name, span in (("a", p["rows"]), ("b", p["columns"])):
            if name == "a" and traits.operands.gathers:
                p["a"] = [self.gathered(p["a"][0], p["a_strides"][2], p)]
                continue
            is_k_major = getattr(traits.operands, f"{name}_is_k_major")
            shape = (*self.batch_of(p), *(span, p["depth"])[:: 1 if is_k_major else -1])
            p[name] = self.by_address(p[name], p[f"{name}_strides"], shape)
        self.gemm(traits, p)

    def by_address(self, tensors, strides, shape):
        strides = np.reshape(strides, (-1, 3))
        assert not (strides % 16).any()
        assert all(self.buffers[x.buffer][1] % 16 == 0 for x in tensors)
        pairs = zip(tensors, strides.tolist(), strict=True)
        return [self.view(x, shape, [*(n // x.dtype.size for n in own), 1]) for x, own in pairs]

    def batch_of(self, p):
        if "groups" in p:
            return 1, p["inner_batches"]
        tiles = p["inner_batches"] * p["cluster_tiles_m"] * p["cluster_tiles_n"]
        return (p["whole_tiles"] + p["split_tiles"]) // tiles, p["inner_batches"]

    def spans(self, p, groups, limit):
        ends = self.view(p["offsets"], (groups,), (p["offsets_stride"],))
        return list(pairwise(np.maximum.accumulate([0, *ends]).clip(0, limit)))

    def gemm(self, traits, p):
        operands, sums = traits.operands, []
        for i in range(max(operands.tensor_counts)):
            a, b = (self.factor(traits, name, min(i, len(p[name]) - 1), p) for name in "ab")
            if operands.groups_along_k:
                assert operands.a_is_k_major is operands.b_is_k_major is False
                cuts = [slice(*x) for x in self.spans(p, p["groups"], p["depth"])]
                sums.append(np.array([[a[0, 0, :, x] @ b[0, 0, :, x].T for x in cuts]]))
            else:
                sums.append(a @ b.mT)
        shape = sums[0].shape
        assert shape == (*self.batch_of(p), p["rows"], p["columns"])
        assert (p["cluster_tiles_m"], p["cluster_tiles_n"]) == traits.tile_grid(*shape[2:])
        assert p["k_steps"] == -(-a.shape[3] // traits.tile[2])
        values = self.finish(operands.epilogue, sums, p)
        if "groups" in p:
            assert operands.a_is_k_major or not operands.grouped  # a box must start on 16 bytes
            return self.store(operands, values, traits.reduced_block, p)
        splits = -(-p["k_steps"] // p["split_steps"])
        assert p["units"] == p["whole_tiles"] + splits * p["split_tiles"]
        if not p["partials"]:
            return self.store(operands, values, traits.reduced_block, p)
        assert not (p["whole_tiles"] and operands.epilogue.reductions)
        self.unfinished = operands, values, splits * p["split_tiles"]
        return None

    def split_k_reduce(self, traits, partials, partial_size, tile_shape, **p):
        operands, values, count = self.unfinished
        assert partials.size == count * tile_shape[2] * tile_shape[3] * partial_size
        self.store(operands, values, (16, 64 // partials.dtype.size), p)

    def store(self, operands, values, block, p):
        """Each matrix has a span of rows. In a grouped GEMM, the rest are zero."""
        epilogue, shape = operands.epilogue, values["out"].shape
        spans = [(0, p["rows"])] * prod(shape[:2])
        if operands.grouped:
            spans = self.spans(p, p["groups"], p["rows"])
        for i, result in enumerate(epilogue.matrices):
            d = self.view(p["d"][i], shape, p["d_strides"][i])
            d[...] = 0
            for g, span in enumerate(spans):
                at = (*divmod(g, shape[1]), slice(*span))
                d[at] = cast(values[result.name][at], result.dtype.numpy)
        for i, result in enumerate(epilogue.reductions):
            join, is_down = JOINS[result.reduction.operation], epilogue.runs_down(result)
            tensor, (per_matrix, per_block) = p["reductions"][i], p["reduction_strides"][i]
            partials = self.view(tensor, (tensor.span[1] // tensor.dtype.size,), (1,))
            padding = [(spans[-1][1] if spans else 0, p["rows"])] * (
                operands.grouped and not is_down
            )
            for g, (start, end) in enumerate(spans + padding):
                terms = (
                    values[result.name][divmod(g, shape[1])]
                    if g < len(spans)
                    else np.zeros(shape[2:])
                )
                for first in range(start, end, block[0]) if is_down else ():
                    at = g * per_matrix + first // block[0] * per_block
                    partials[at : at + shape[3]] = join.reduce(terms[first:end][: block[0]])
                for first in () if is_down else range(0, shape[3], block[1]):
                    at = g * per_matrix + first // block[1] * per_block
                    own = terms[start:end, first : first + block[1]]
                    partials[at + start : at + end] = join.reduce(own, 1)

    def join_partials(self, traits, partials, strides, matrices, lines, block_rows, **p):
        result = self.view(p["result"], (matrices, lines), p["result_strides"])
        for g in range(matrices):
            blocks = range(p["blocks"])
            if p["offsets"]:
                start, end = self.spans(p, matrices, p["rows"])[g]
                blocks = [row // block_rows for row in range(start, end, block_rows)]
            total = np.full(lines, 0 if traits.operation == "sum" else -np.inf)
            for block in blocks:
                at = g * strides[0] + block * strides[1] + np.arange(lines)
                terms = self.gather(partials, traits.real, at * traits.real.size)
                total = JOINS[traits.operation](total, terms)
            result[g] = cast(total, result.dtype)

    def finish(self, epilogue, sums, p):
        """Each result's values, before they are reduced or rounded."""
        shape = sums[0].shape
        c = self.view(p["c"], shape, p["c_strides"]).astype(np.float64) if p["has_c"] else 0
        names = ("acc0", "acc1") if epilogue.paired else ("acc",)
        known = {x: p["alpha"] * y + p["beta"] * c for x, y in zip(names, sums, strict=True)}
        outer, inner, *place = np.indices(shape, sparse=True)
        known |= zip("nm" if epilogue.transposed else "mn", place, strict=True)
        known["g"] = outer * shape[1] + inner
        known |= {f"p.{param}": p[param] for param, used in epilogue.inputs if used.axes is None}
        for node in (node for result in epilogue.results for node in walk(result.tree)):
            if isinstance(node, Element):
                extents, strides = p[f"{node.param}_shape"], p[f"{node.param}_strides"]
                assert p[node.param].dtype is node.dtype
                assert not node.is_bare or strides[-1] == 1 or extents[-1] == 1
                known[node.param] = self.view(p[node.param], extents, strides)
        for node, staged in zip(epilogue.whole_inputs, p.get("input_maps", ()), strict=False):
            read = known[node.param]
            read = read.reshape(*shape[:2] * (read.ndim - 2), *shape[2:])
            assert ((staged == read) | (read != read)).all()
        known = {name: Bounded(np.asarray(x)) for name, x in known.items()}
        return {
            each.name: np.broadcast_to(evaluate(each.tree, known, epilogue.real).value, shape)
            for each in epilogue.results
        }

    def factor(self, traits, name, tensor, p):
        """Fetches scales no more often than the kernel does."""
        operands, data = traits.operands, p[name][tensor]
        if operands.packed and name == "b":
            return data
        assert data.dtype == getattr(operands, f"dtype_{name}").numpy
        data = (data if getattr(operands, f"{name}_is_k_major") else data.mT).astype(np.float64)
        if (scales := p.get(f"{name}_scales", [None] * 2)[tensor]) is None:
            return data
        layout, (outer, inner, span, depth) = p[f"{name}_scale_strides"][tensor], data.shape
        lines, k = np.arange(span), np.arange(depth)
        lines -= lines % (operands.column_group if name == "b" and not operands.converts else 1)
        steps = k // 128 if operands.scaling.name == "EACH_STEP" else 0 * k
        along = [np.arange(outer) * layout[0], np.arange(inner) * layout[1]]
        along += [scale_offsets(layout[3:9], span)[lines], layout[2] * steps]
        words = outer_sum(along)
        assert np.all((self.buffers[scales.buffer][1] + words) % 4 == 0)
        if operands.is_mx:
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
        if not p["only_measure"]:
            self.write_quantized(traits, p, *self.tiles(p))

    def quantize_rows(self, traits, matrices, rows, columns, **p):
        shape, team = (matrices, rows, columns), 2 ** p["team_log2"]
        source, data = (self.view(p[x], shape, (*p[f"{x}_strides"], 1)) for x in ("from", "to"))
        assert team >= (traits.block_columns // 8 or 32)
        assert not traits.block_columns or p["teams_across"] * team * 32 >= columns
        assert p["tiles"] * 256 >= matrices * rows * p["teams_across"] * team
        along = [np.arange(matrices) * p["scale_stride"], scale_offsets(p["scale_rows"], rows)]
        offsets = outer_sum([*along, scale_offsets(p["scale_columns"], columns)])
        self.write_quantized(traits, p, source, data, offsets)

    def write_quantized(self, traits, p, source, data, offsets):
        live = np.s_[..., : source.shape[-2], : source.shape[-1]]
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
