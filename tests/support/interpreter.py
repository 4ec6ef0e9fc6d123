"""Runs a Program in NumPy, holding it to the hardware's rules, so that lowering needs no GPU."""

from math import prod

import numpy as np

from nvrtc_kernels.core.kernel import dim3
from nvrtc_kernels.core.program import MemsetStep, Scalar, TensorMap


class Interpreter:
    def __init__(self, program, operands, scalars):
        self.program, self.scalars = program, scalars
        workspace = np.full(program.workspace_bytes, 0xFF, np.uint8)
        self.buffers = {name: (p.storage, p.byte_offset) for name, p in operands.items()}
        self.buffers |= {name: (workspace, offset) for name, offset in program.scratch.items()}

    def run(self):
        kernels = {
            "copy.cu.jinja": self.copy,
            "gemm_hopper.cu.jinja": self.gemm,
            "gemm_collective.cu.jinja": self.collective,
        }
        for step in self.program.steps:
            if isinstance(step, MemsetStep):
                storage, offset = self.buffers[step.buffer]
                storage.view(np.uint8)[offset : offset + step.size] = 0
                continue
            assert set(step.arguments) == {field.name for field in step.variant.params.fields}
            for blocks, cluster in zip(dim3(step.blocks), step.variant.cluster, strict=True):
                assert blocks > 0
                assert blocks % cluster == 0
            arguments = {name: self.resolve(value) for name, value in step.arguments.items()}
            kernels[step.variant.template](step.variant.traits, **arguments)

    def resolve(self, argument):
        if isinstance(argument, Scalar):
            return self.scalars[argument.name]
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

    def copy(self, traits, source, destination, shape, rank, runs, **strides):
        assert all(extent == 1 for extent in shape[rank:])
        assert runs == -(-shape[0] // traits.run_length) * prod(shape[1:])
        values = self.view(source, shape, strides["source_strides"])
        self.view(destination, shape, strides["destination_strides"])[...] = values

    def gemm(self, traits, a, b, c, d, alpha, beta, has_c, **grid):
        a = a if traits.operands.a_is_k_major else a.mT
        b = b.mT if traits.operands.b_is_k_major else b
        assert grid["patch_rows"] == -(-d.shape[2] // (traits.tile[0] * traits.cluster[0]))
        assert grid["patch_columns"] == -(-d.shape[3] // (traits.tile[1] * traits.cluster[1]))
        assert grid["patches"] == prod(d.shape[:2]) * grid["patch_rows"] * grid["patch_columns"]
        assert grid["k_steps"] == -(-a.shape[3] // traits.tile[2])
        assert d.shape[3] * d.itemsize % 16 == 0 or "result" in self.program.scratch
        sums = alpha * (a.astype(np.float64) @ b.astype(np.float64))
        d[...] = sums + beta * c.astype(np.float64) if has_c else sums

    def collective(self, traits, a, b, c, d, alpha, beta, **problem):
        a = a if traits.operands.a_is_k_major else a.mT
        b = b.mT if traits.operands.b_is_k_major else b
        assert (*d.shape, a.shape[2]) == tuple(problem[name] for name in ("batch", "m", "n", "k"))
        sums = alpha * (a.astype(np.float64) @ b.astype(np.float64))
        d[...] = sums + beta * c.astype(np.float64) if beta else sums
