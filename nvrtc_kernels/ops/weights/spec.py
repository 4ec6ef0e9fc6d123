"""What packing, unpacking, quantising and dequantising low-bit weights compute."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import FLOATS, INT32, INT64, UINT8, finfo, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import Extent, clamp
from nvrtc_kernels.core.fields import require_same
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.sampling import sample_extents, uneven_normal
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors
from nvrtc_kernels.core.weight_formats import WEIGHT_FORMATS
from nvrtc_kernels.ops.copy.lowering import copy_variant
from nvrtc_kernels.ops.families import SoleKernelSpec
from nvrtc_kernels.ops.weights import calls, lowering, reference, samples
from nvrtc_kernels.ops.weights.checkpoint import dense_part, usual_origin
from nvrtc_kernels.ops.weights.packed import Packing, Wrapper, result_names, unpack_call
from nvrtc_kernels.ops.weights.scheme import Scheme, SchemeFields

_REACH = {"batch": 2, "n": 295, "k": 1099}
_TYPICAL = {"batch": 1, "n": 4096, "k": 4096}
_OCTAVES = 8


@dataclass(frozen=True, kw_only=True)
class _WeightsSpec(SchemeFields, SoleKernelSpec):
    weights: Any = declare.choice(list(WEIGHT_FORMATS), "The format.", "int4")
    batch: Extent = declare.extent("The product of the leading axes.")
    n: Extent = declare.extent("Rows of each matrix.")
    k: Extent = declare.extent("Columns of each matrix.")

    _extents, _layer_extents = tuple(_REACH), ()

    @property
    def _own(self) -> Scheme:
        assert self._scheme
        return self._scheme

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        yield cls._shared(**options.get("weights").packing.scheme._asdict())

    def _extents_of(self, tensors: Tensors, options: Options) -> dict[str, int]:
        packing = options.get("packing") or options.get("weights").packing
        lead = (tensors.get("packed") or tensors["out"]).shape[:-2]
        return {"batch": prod(lead), "n": packing.n, "k": packing.k}

    def _require(self, packing: Packing, lead: Shape) -> None:
        self._require_scheme(packing.scheme)
        self._require_within({"batch": prod(lead), "n": packing.n, "k": packing.k})

    def _sample_shapes(self, rng: np.random.Generator) -> Iterator[tuple[str, Self, Shape]]:
        for extents in sample_extents({x: getattr(self, x) for x in _REACH}, _REACH, rng):
            n, k = samples.packable(self._own, (extents["n"], extents["k"]), (self.n, self.k))
            spec = self._with_extents(extents | {"n": n, "k": k})
            yield f"{extents['batch']} x {n}x{k}", spec, (extents["batch"], n, k)

    @property
    def _typical(self) -> Wrapper:
        batch, n, k = (clamp(value, getattr(self, name)) for name, value in _TYPICAL.items())
        packing = Packing(self._own, n, k)
        return Wrapper(packing, usual_origin(packing, (batch,), samples.group_of(self._own, k)))


@dataclass(frozen=True, kw_only=True)
class _PackingSpec(_WeightsSpec):
    """Its result is `PackedWeights`."""

    def _result_wrapper(self, options: Options) -> Wrapper:
        wrapper: Wrapper = options.get("weights")
        return wrapper

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        packing, origin = self._result_wrapper(options)
        self._require(packing, lead := origin.parts[1].shape[:-2])
        result = packing.dense("out", lead)
        if (out := tensors.get("out")) and (not out.aligned or out.span != result.span):
            raise SpecError("out holds other weights. Give some of the same format and shape.")
        return [result]


@dataclass(frozen=True, kw_only=True)
class PackWeightsSpec(_PackingSpec):
    """Turns a checkpoint's tensors into `PackedWeights` of (..., n, k).

    `weights` names the format. `group_size`, `scale_dtype`, `zero_points` and `ordered` say what
    its tensors are like, and default to the usual ones.
    """

    _operator = "pack_weights"

    def _variants(self, target: Target, config: Any) -> list[Variant]:
        dtypes = UINT8, INT32, INT64, self._own.layout.scale
        copies = dict.fromkeys(copy_variant(dtype, dtype) for dtype in dtypes)
        return [lowering.repack_variant(self._own.layout, "pack"), *copies]

    def _call(
        self,
        data: Any,
        scale: Any,
        zero: Any = None,
        *,
        order: Any = None,
        global_scale: Any = None,
        out: Any = None,
    ) -> Call:
        given = dict(zip(lowering.PARTS, (data, scale, zero, order, global_scale), strict=True))
        return calls.pack_call(self.weights, given, out)

    def _typical_call(self) -> tuple[Tensors, Options]:
        tensors = {part.name: dense_part(part.name, part) for part in self._typical.origin.parts}
        options = Options([("weights", self._typical)])
        return tensors | {"out": self._results(tensors, options)[0]}, options

    def _lower(self, tensors: Tensors, options: Options, target: Target, config: Any) -> Program:
        program, (packing, origin) = Program(), self._result_wrapper(options)
        parts = {name: x for name, x in tensors.items() if name != "out"}
        if tensors["out"].size:
            lowering.add_pack(program, parts, tensors["out"], packing, origin.group)
        return program

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        for label, spec, shape in self._sample_shapes(rng):
            if not self.ordered or shape[-1] > samples.group_of(self._own, shape[-1]):
                fields = samples.random_fields(rng, self._own, shape, _OCTAVES)
                yield Sample(label, spec, reference.to_checkpoint(self.weights, fields), exact=True)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        fields = reference.from_checkpoint(self.weights, sample.arguments)
        packed = reference.pack_on_host(fields, Packing(self._own, *fields.codes.shape[-2:]))
        return {"out": Reference.exactly(packed._bytes)}


@dataclass(frozen=True, kw_only=True)
class QuantizeWeightsSpec(_PackingSpec):
    """Rounds weights of `dtype` and shape (..., n, k) to `PackedWeights`.

    The other fields are as in `PackWeightsSpec`. `quantize_weights` gives integer formats scales
    of its operand's dtype.
    """

    dtype: Any = declare.dtype(FLOATS, "Of the weights.", "bf16")

    _operator = "quantize_weights"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ordered:
            raise SpecError("ordered is True, but weights are quantised in order. Leave it out.")

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        scheme = options.get("weights").packing.scheme
        yield cls._shared(**scheme._asdict(), dtype=tensors["w"].dtype)

    def _variants(self, target: Target, config: Any) -> list[Variant]:
        layout, dtype = self._own.layout, parse_dtype(self.dtype)
        own = [lowering.quantize_variant(layout, dtype), lowering.repack_variant(layout, "pack")]
        return [*own, copy_variant(dtype, dtype)]

    def _call(self, w: Any, *, group: int | None = None, out: Any = None) -> Call:
        return calls.quantize_call(w, self.weights, group, out, like=self._own)

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        require_same(self.dtype, tensors["w"].dtype.name, "dtype")
        return super()._results(tensors, options)

    def _typical_call(self) -> tuple[Tensors, Options]:
        (packing, origin), options = self._typical, Options([("weights", self._typical)])
        shape = (*origin.parts[1].shape[:-2], packing.n, packing.k)
        tensors = {"w": Tensor.dense("w", parse_dtype(self.dtype), shape)}
        return tensors | {"out": self._results(tensors, options)[0]}, options

    def _lower(self, tensors: Tensors, options: Options, target: Target, config: Any) -> Program:
        program, (packing, origin) = Program(), self._result_wrapper(options)
        if tensors["out"].size:
            lowering.add_quantize(program, tensors["w"], tensors["out"], packing, origin.group)
        return program

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        for label, spec, shape in self._sample_shapes(rng):
            w, group = (
                uneven_normal(rng, shape, parse_dtype(self.dtype)),
                samples.group_of(self._own, shape[-1]),
            )
            yield Sample(label, spec, {"w": w, "group": group}, exact=True)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        w, group = sample.arguments["w"], sample.arguments["group"]
        fields = reference.quantize_on_host(w, self._own, group)
        packed = reference.pack_on_host(fields, Packing(self._own, *w.shape[-2:]))
        return {"out": Reference.exactly(packed._bytes)}


@dataclass(frozen=True, kw_only=True)
class UnpackWeightsSpec(_WeightsSpec):
    """Turns `PackedWeights` back into a checkpoint's tensors.

    The fields are as in `PackWeightsSpec`. A plan returns the tensors as a tuple.
    """

    _operator, _returns_tuple = "unpack_weights", True

    def _variants(self, target: Target, config: Any) -> list[Variant]:
        return [lowering.repack_variant(self._own.layout, "unpack"), copy_variant(UINT8, UINT8)]

    def _call(self, weights: Any, *, out: Any = None) -> Call:
        return unpack_call(weights, out)

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        packing, origin = options.get("weights")
        packing.require_fit(tensors["packed"])
        lead, packed_as = tensors["packed"].shape[:-2], origin.parts[1].shape[:-2]
        if lead != packed_as:  # JAX can slice or stack them, as a pytree
            raise SpecError(
                f"The weights have the leading axes {lead}, but were packed with {packed_as}. "
                "Unpack the whole of what was packed."
            )
        self._require(packing, lead)
        return list(map(dense_part, result_names(origin), origin.parts))

    def _typical_call(self) -> tuple[Tensors, Options]:
        (packing, origin), options = self._typical, Options([("weights", self._typical)])
        tensors = {"packed": packing.dense("packed", origin.parts[1].shape[:-2])}
        return tensors | {x.buffer: x for x in self._results(tensors, options)}, options

    def _lower(self, tensors: Tensors, options: Options, target: Target, config: Any) -> Program:
        program, (packing, origin) = Program(), options.get("weights")
        names = zip(origin.parts, result_names(origin), strict=True)
        parts = {part.name: tensors[name] for part, name in names}
        if tensors["packed"].size:
            lowering.add_unpack(program, tensors["packed"], parts, packing, origin.group)
        return program

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        for label, spec, shape in self._sample_shapes(rng):
            weights = samples.random_weights(rng, self._own, shape, _OCTAVES)
            yield Sample(label, spec, {"weights": weights}, exact=True)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        weights = sample.arguments["weights"]
        fields = reference.unpack_on_host(weights._bytes, weights._packing)
        parts = reference.to_checkpoint(self.weights, fields).values()
        return dict(zip(result_names(weights._origin), map(Reference.exactly, parts), strict=True))


@dataclass(frozen=True, kw_only=True)
class DequantizeWeightsSpec(_WeightsSpec):
    """Turns `PackedWeights` into `out_dtype` values.

    The other fields are as in `PackWeightsSpec`.
    """

    out_dtype: Any = declare.dtype(FLOATS, "Of the result.", "bf16")

    _operator = "dequantize_weights"

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        dtype = options.get("dtype") or (tensors["out"].dtype if "out" in tensors else "bf16")
        yield cls._shared(**options.get("packing").scheme._asdict(), out_dtype=dtype)

    def _variants(self, target: Target, config: Any) -> list[Variant]:
        return lowering.dequantize_variants(self._own, parse_dtype(self.out_dtype))

    def _call(self, weights: Any, *, out: Any = None) -> Call:
        return calls.dequantize_call(weights, None, out)

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        packing, lead = options.get("packing"), tensors["packed"].shape[:-2]
        packing.require_fit(tensors["packed"])
        self._require(packing, lead)
        result = Tensor.dense("out", parse_dtype(self.out_dtype), (*lead, packing.n, packing.k))
        return [result.transposed() if options.get("transposed") else result]

    def _typical_call(self) -> tuple[Tensors, Options]:
        packing, origin = self._typical
        tensors = {"packed": packing.dense("packed", origin.parts[1].shape[:-2])}
        options = Options([("packing", packing)])
        return tensors | {"out": self._results(tensors, options)[0]}, options

    def _lower(self, tensors: Tensors, options: Options, target: Target, config: Any) -> Program:
        program, out = Program(), tensors["out"]
        if out.size:
            out = out.transposed() if options.get("transposed") else out
            lowering.add_dequantize(program, tensors["packed"], options.get("packing"), out)
        return program

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        for label, spec, shape in self._sample_shapes(rng):
            weights = samples.random_weights(rng, self._own, shape, _OCTAVES)
            yield Sample(label, spec, {"weights": weights}, exact=True)
            yield Sample(f"{label}, transposed", spec, {"weights": weights.mT}, exact=True)

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        values = reference.values_of_packed(sample.arguments["weights"])
        dtype = parse_dtype(self.out_dtype).numpy
        largest = float(finfo(dtype).max)
        return {
            "out": Reference.exactly(
                values.clip(-largest, largest).astype(np.float32).astype(dtype)
            )
        }
