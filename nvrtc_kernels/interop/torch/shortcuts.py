"""Repeats a call on tensors like those of an earlier one, with as little Python as can be.

Within a model the processor's caches are cold, and a line of Python costs twice what it does in a
loop. So guards in C++, of the kind that torch.compile uses, take the place of most checks.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import starmap
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled, _is_tracing, is_grad_enabled
from torch.autograd import forward_ad

from nvrtc_kernels.core.options import Call
from nvrtc_kernels.core.tensor import ALIGNMENT
from nvrtc_kernels.plans.dispatch import Dispatcher
from nvrtc_kernels.plans.prepared import Prepared
from nvrtc_kernels.runtime import streams
from nvrtc_kernels.runtime.arrays.pytorch import USUAL_TYPES, PyTorch
from nvrtc_kernels.runtime.device import current_context, stream_context

_MOST_FOR_A_KEY = 4  # that differ in dtypes, strides or modes
_PYTORCH = PyTorch()

# It compares a tensor's type, dtype, device, shape, strides and flags, and any mode or autocast.
_Guard = torch._C._dynamo.guards.TensorGuards
_check = _Guard.check


class Shortcuts:
    """Those of one function. `options` stands for all of a call's arguments but its tensors."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._table = dispatcher, dispatcher.new_memo()

    def take(self, tensors: Sequence[Tensor], options: Hashable = None) -> Any:
        """The call's result, or None if it has no shortcut. Dynamo must not trace this."""
        if _is_torch_function_mode_enabled() or _is_tracing() or forward_ad._current_level >= 0:
            return None
        try:
            key, addresses = _read(tensors, options)
            known = self._table.get(key, ())
        except (RuntimeError, TypeError):  # a tensor with no plain memory, or a list as an option
            return None
        for shortcut in known:
            if all(map(_check, shortcut.guards, tensors)):
                return shortcut.run(addresses)
        return None

    def call(self, call: Call, tensors: Sequence[Tensor], options: Hashable = None) -> Tensor:
        """Makes a call in plain eager mode, and a shortcut for it if its form has come before."""
        arrays = call.arrays.values()
        has_no_others = len(arrays) == len(tensors) and all(map(is_, arrays, tensors))
        prepared = self._dispatcher.known(call) if has_no_others else None
        if prepared and len(prepared.allocators) == 1 and not prepared.results.is_tuple:
            ((_, allocate),) = prepared.allocators
            self._add(_Shortcut(prepared, tensors, call, allocate), tensors, options)
        return self._dispatcher.call(call, None, None)

    def add_with_results(
        self,
        call: Call,
        tensors: Sequence[Tensor],
        aliases: Sequence[Tensor],
        results: list[Tensor],
        options: Hashable,
    ) -> None:
        """After a call on `aliases` of the tensors, in any order, that was given its `results`.
        The shortcut returns a list of new ones, laid out like those."""
        if prepared := self._dispatcher.known(call):
            places = {id(x): i for i, x in enumerate((*aliases, *results))}
            order = [places[id(x)] for x in call.arrays.values()]
            self._add(_WithResults(prepared, tensors, call, results, order), tensors, options)

    def _add(self, new: "_Shortcut", tensors: Sequence[Tensor], options: Hashable) -> None:
        key, _ = _read(tensors, options)
        with suppress(TypeError):  # as above
            if key:
                self._table.add(key, (new, *self._table.get(key, ()))[:_MOST_FOR_A_KEY])


def _read(tensors: Sequence[Tensor], options: Hashable) -> tuple[Hashable, list[int]]:
    """The key is None unless every tensor is plain and aligned, and has all of its memory.

    This also raises for nested and sparse tensors, on which the guard would end the process.
    """
    key = [options, is_grad_enabled()]
    addresses: list[int] = []
    for x in tensors:
        if type(x) not in USUAL_TYPES:
            return None, []
        address = x.data_ptr()
        if not address or address % ALIGNMENT or x.untyped_storage().nbytes() < x.nbytes:
            return None, []
        key.append(x.shape)
        if address in addresses:  # a kernel may read one in place of the other
            key.append(addresses.index(address))
        addresses.append(address)
    return tuple(key), addresses


class _Shortcut:
    __slots__ = ("_allocate", "_context", "_executable", "_ordinal", "_scalars", "guards")

    def __init__(
        self, prepared: Prepared, tensors: Sequence[Tensor], call: Call, allocate: Any
    ) -> None:
        self.guards = [
            _Guard(x, dynamic_dims_sizes=None, dynamic_dims_strides=None) for x in tensors
        ]
        self._allocate = allocate
        self._executable, self._context = prepared.executable, prepared.context
        self._ordinal, self._scalars = tensors[0].get_device(), list(call.scalars.values())

    def run(self, values: list[Any]) -> Any:
        stream = _PYTORCH.current_stream(self._ordinal)
        if int(current_context()[1]) != self._context or (
            stream and int(stream_context(stream)[1] or 0) != self._context
        ):
            return None
        result = self._complete(values)
        values += self._scalars
        executable, workspace = self._executable, None
        if executable.workspace_bytes and not stream:  # which no graph can be capturing
            _owner, workspace = _PYTORCH.scratch(executable.workspace_bytes, self._ordinal)
        executable.run(values, stream, workspace)
        if streams.held:
            streams.release_finished()
        return result

    def _complete(self, addresses: list[int]) -> Any:
        result, address = self._allocate()
        addresses.append(address)
        return result


class _WithResults(_Shortcut):
    __slots__ = ("_layouts", "_order")

    def __init__(
        self,
        prepared: Prepared,
        tensors: Sequence[Tensor],
        call: Call,
        results: list[Tensor],
        order: list[int],
    ) -> None:
        super().__init__(prepared, tensors, call, torch._C._dynamo.guards._empty_strided_cuda)
        self._layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in results]
        self._order = itemgetter(*order)

    def _complete(self, addresses: list[int]) -> Any:
        results = list(starmap(self._allocate, self._layouts))
        addresses[:] = self._order(addresses + list(map(Tensor.data_ptr, results)))
        return results
