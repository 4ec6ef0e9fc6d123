"""Checks and lowers a call once, on symbolic sizes, and replays that for other shapes."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from nvrtc_kernels.core.errors import CacheMissError, SpecError, UnsupportedError
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.symbols import Miss, Slots, Trace
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor, Tensors
from nvrtc_kernels.plans import tuning
from nvrtc_kernels.plans.build import build_variants
from nvrtc_kernels.plans.prepared import Prepared, Results
from nvrtc_kernels.plans.recorder import is_recording, record
from nvrtc_kernels.plans.validation import OverlapGuard, checked_results, possible_overlaps
from nvrtc_kernels.runtime.arrays.library import Allocator, Form, Library, tensors_of
from nvrtc_kernels.runtime.arrays.plain import PLAIN
from nvrtc_kernels.runtime.device import Device
from nvrtc_kernels.runtime.executable import Executable
from nvrtc_kernels.runtime.packing import Packing

MOST_SPECIALIZATIONS = 1024  # of one signature


class Signature(NamedTuple):
    """What calls have in common if they differ only in their shapes, strides and addresses."""

    spec: Spec | type[Spec]  # a plan's, or the kind that a function's calls imply
    options: Options
    scalars: tuple[str, ...]
    config: Any
    library: Library
    device: Device


class Specializations:
    """Those of one signature, as a tree. Where a guard fails, it leads to the next one to try.

    A size is symbolic once two calls have differed in it, so a trace follows only what varies.
    """

    def __init__(self, signature: Signature, forms: Sequence[Form]) -> None:
        self._signature, self._example = signature, _sizes(forms)
        self._tree, self._lock = _Tree(frozenset(), self._example), threading.Lock()

    def replay(self, forms: Sequence[Form]) -> Prepared | None:
        """None unless an earlier trace holds for these sizes. This builds and loads nothing."""
        sizes, tree = _sizes(forms), self._tree
        found = tree.search(sizes) if tree.fixed(sizes) == tree.fixed_sizes else None
        return found[0].prepare(found[1], forms) if found and type(found[1]) is list else None

    def trace(self, forms: Sequence[Form]) -> Prepared:
        sizes, tree = _sizes(forms), self._tree
        varying = tree.varying | {i for i, n in enumerate(sizes) if n != self._example[i]}
        if varying != tree.varying:
            tree = self._tree = _Tree(varying, self._example)
        trace = Trace(sizes, varying)
        try:
            specialization = _Specialization(self._signature, trace, forms)
        finally:
            trace.close()
        with self._lock:
            tree.add(specialization, sizes)
        with self._signature.device:
            return specialization.prepare(trace.slots, forms)


class _Tree:
    def __init__(self, varying: frozenset[int], example: list[int]) -> None:
        self.varying = varying
        self._root: _Specialization | None = None
        self._edges: list[tuple[_Specialization, Miss]] = []
        fixed = [i for i in range(len(example)) if i not in varying]
        self.fixed: Callable[[list[int]], Any] = itemgetter(*fixed) if fixed else len
        self.fixed_sizes = self.fixed(example)

    def search(self, sizes: list[int]) -> "tuple[_Specialization, Slots | Miss] | None":
        """The one that holds, or else the last one tried."""
        node, found = self._root, None
        while node:
            outcome = node.trace.replay(sizes)
            found = node, outcome
            node = node.alternatives.get(outcome) if isinstance(outcome, tuple) else None
        return found

    def add(self, new: "_Specialization", sizes: list[int]) -> None:
        """At the limit it replaces the newest, which is sure to be a leaf."""
        if len(self._edges) >= MOST_SPECIALIZATIONS:
            parent, miss = self._edges.pop()
            del parent.alternatives[miss]
        if not (found := self.search(sizes)):
            self._root = new
        elif isinstance(found[1], tuple):
            found[0].alternatives[found[1]] = new
            self._edges.append((found[0], found[1]))


class _Specialization:
    def __init__(self, signature: Signature, trace: Trace, forms: Sequence[Form]) -> None:
        self._signature, self.trace = signature, trace
        self.alternatives: dict[Miss, _Specialization] = {}
        tensors, misses = tensors_of(_with_sizes(forms, trace.sizes)), []
        # A later spec serves only when compiling is off, and the better ones were not built.
        for spec in specs_of(signature.spec, tensors, signature.options):
            try:
                self._lower(spec, tensors)
                return
            except CacheMissError as miss:
                misses.append(miss)
        raise misses[0]

    def _lower(self, spec: Spec, tensors: Tensors) -> None:
        signature, read = self._signature, self.trace.reader
        spec._check_config(signature.config)
        results = checked_results(spec, tensors, signature.options)
        names, layout = [x.buffer for x in results], signature.library.result_layout
        new = {x.buffer: layout(x) for x in results if x.buffer not in tensors}
        with signature.device:
            program = _load_best(spec, signature, {**tensors, **new})
            inputs = [*tensors, *new, *signature.scalars]
            self._packing = Packing(program, signature.device, inputs)
        self._numbers, self._workspace = read(self._packing.numbers), read(program.workspace)
        self._new = [(x.buffer, x.dtype, read(x.shape), read(x.strides)) for x in new.values()]
        self._layouts = read([n for x in new.values() for n in (*x.shape, *x.strides)])
        self._last_allocators: tuple[Any, list[tuple[str, Allocator]]] = None, []
        self._overlaps = list(map(read, possible_overlaps(tensors, names)))
        self._in_place = spec._in_place
        wrapper = spec._result_wrapper(signature.options)
        given = [name for name in names if name in tensors]
        self._results = Results(names, given, wrapper, spec._returns_tuple)

    def prepare(self, slots: Slots, forms: Sequence[Form]) -> Prepared:
        library, device = self._signature.library, self._signature.device
        numbers, workspace = self._numbers(slots), self._workspace(slots)
        executable = Executable(self._packing, numbers, workspace, device, library)
        if (layouts := self._layouts(slots)) != (last := self._last_allocators)[0]:
            new = (
                Tensor(name, dtype, shape(slots), strides(slots))
                for name, dtype, shape, strides in self._new
            )
            last = self._last_allocators = (
                layouts,
                [(x.buffer, library.allocator(x, device)) for x in new],
            )
        guard = None
        if self._overlaps:
            pairs = [read(slots) for read in self._overlaps]
            guard = OverlapGuard(pairs, partial(tensors_of, forms), self._in_place)
        return Prepared(executable, self._results, last[1], guard)


def executable_for(
    spec_type: type[Spec], call: Call, tensors: Sequence[Tensor], device: Device
) -> Executable:
    """For a compiler that knows the shapes ahead, and supplies the results and the workspace.

    It takes the addresses of `tensors`, which are all aligned, and then the call's scalars.
    """
    forms: list[Form] = [
        (x.buffer, x.shape, x.strides, x.dtype, device.ordinal, ALIGNMENT if x.starts_with else 0)
        for x in tensors
    ]
    signature = Signature(spec_type, call.options, tuple(call.scalars), None, PLAIN, device)
    return Specializations(signature, forms).trace(forms).executable


def specs_of(given: Spec | type[Spec], tensors: Tensors, options: Options) -> Iterable[Spec]:
    """Those that a call lies within, best first."""
    return [given] if isinstance(given, Spec) else given._implied(tensors, options)


def _load_best(spec: Spec, signature: Signature, tensors: Tensors) -> Program:
    options, config, device = signature.options, signature.config, signature.device
    device.require_ampere()
    program = None
    if config is None and (tuned := tuning.look_up(spec, tensors, options, device.name)):
        # It gives way if it is not built and compiling is off, or cannot take these operands.
        with suppress(CacheMissError, SpecError, UnsupportedError):
            program = _load(spec, tuned, tensors, signature)
    program = program or _load(spec, config, tensors, signature)
    if is_recording():
        record(
            spec if spec is signature.spec else spec._layer(tensors, options), config, device.target
        )
    return program


def _load(spec: Spec, config: Any, tensors: Tensors, signature: Signature) -> Program:
    device = signature.device
    program = spec._lower(tensors, signature.options, device.target, config)
    if missing := [variant for variant in program.variants if variant not in device.functions]:
        kernels = build_variants(missing, spec, device.target, config)
        for kernel, variant in zip(kernels, missing, strict=True):
            device.load(kernel, variant)
    return program


def _sizes(forms: Sequence[Form]) -> list[int]:
    sizes: list[int] = []
    for form in forms:
        sizes += form[1]
        sizes += form[2]
    return sizes


def _with_sizes(forms: Sequence[Form], sizes: Sequence[int]) -> list[Form]:
    rest = iter(sizes)
    return [
        (name, [next(rest) for _ in shape], [next(rest) for _ in shape], dtype, ordinal, offset)
        for name, shape, _, dtype, ordinal, offset in forms
    ]
