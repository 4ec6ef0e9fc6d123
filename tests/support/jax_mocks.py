"""Stands in for the GPU under JAX's CPU build. XLA still calls our handler, on its own buffers.

A GEMM is lowered and interpreted. Attention gets the values of its host reference.
"""

import ctypes
import json
from functools import cache
from types import SimpleNamespace

import numpy as np

from nvrtc_kernels.core.spec import Sample
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.interop.jax import ffi, launching
from nvrtc_kernels.interop.jax.request import Request
from nvrtc_kernels.plans.validation import checked_results
from tests.support.interpreter import Interpreter

real_load = launching.load


class HostExecutable:
    def __init__(self, spec_type, call, tensors, device):
        self.tensors, self.scalars = {x.buffer: x for x in tensors}, list(call.scalars)
        self.spec = next(spec_type._implied(self.tensors, call.options))
        self.results = checked_results(self.spec, self.tensors, call.options)
        self.program = self.spec._lower(self.tensors, call.options, HOPPER, None)
        self.workspace_bytes = self.program.workspace_bytes

    def run(self, values, stream, workspace):
        addresses = dict(zip(self.tensors, values, strict=False))
        ctypes.memset(workspace, 0xFF, self.workspace_bytes)
        if self.spec._operator.startswith("attention"):
            return self.attend(addresses)
        placed = {
            name: SimpleNamespace(storage=memory(addresses[name], x.span[1]), byte_offset=0)
            for name, x in self.tensors.items()
        }
        scalars = dict(zip(self.scalars, values[len(addresses) :], strict=True))
        return Interpreter(self.program, placed, scalars).run()

    def attend(self, addresses):
        arrays = {
            x: y.numpy_view(addresses[x]).view(y.dtype.numpy) for x, y in self.tensors.items()
        }
        places = self.request.places(self.count)
        given = self.request.restore({i: arrays[name] for name, i in places.items()})
        given |= dict(zip(("offsets_q", "offsets_kv"), given.pop("offsets") or (), strict=False))
        if isinstance(given.get("mask"), str):
            del given["mask"]
        for name, reference in self.spec._reference(Sample("", self.spec, given)).items():
            assert reference.values.size == arrays[name].size
            values = np.empty_like(reference.values)
            values[reference.rows] = reference.values
            arrays[name][...] = values.reshape(arrays[name].shape)


def memory(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def load(text, device):
    loaded, (fields, operands, _) = real_load(text, device), json.loads(text)
    loaded.executable.request, loaded.executable.count = Request(*fields), len(operands)
    return loaded


@cache
def register():
    ffi.register(launching.launch, platform="cpu")


def install(replace=setattr):
    register()
    replace(ffi.Frame, "stream", lambda frame: 0)
    replace(launching, "devices_of", lambda module: [None])
    replace(launching, "current_device", lambda: None)
    replace(launching, "executable_for", HostExecutable)
    replace(launching, "load", load)
