"""What the gradient of a merge computes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.spec import Reference, Sample
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.merge import lowering
from nvrtc_kernels.ops.merge.reference import merge_backward_reference
from nvrtc_kernels.ops.merge.spec import MergeAttentionSpec

_PARTS = ("o1", "stats1", "o2", "stats2")


@dataclass(frozen=True, kw_only=True)
class MergeAttentionBackwardSpec(MergeAttentionSpec):
    """The gradients of two results of attention, from those of their merge."""

    _operator, _form, _in_place = "merge_attention_backward", lowering.BACKWARD, frozenset()

    def _call(  # type: ignore[override]
        self,
        do: Any,
        o1: Any,
        stats1: Any,
        o2: Any,
        stats2: Any,
        *,
        dstats: Any = None,
        out: Any = None,
    ) -> Call:
        return backward_call(do, (o1, stats1, o2, stats2), dstats, out)

    def _results(self, tensors: Tensors, options: Options) -> list[Tensor]:
        (o, _), do = super()._results(tensors, options), tensors["do"]
        if (do.shape, do.dtype) != (o.shape, o.dtype):
            raise SpecError(
                f"do is {do.dtype} of shape {do.shape}. Give {o.dtype} of shape {o.shape}."
            )
        parts = (tensors[name] for name in _PARTS)
        return [
            Tensor.dense(f"grad_{x.buffer}", x.dtype, x.shape, x.meaningful_order) for x in parts
        ]

    def _samples(self, rng: np.random.Generator) -> Iterator[Sample]:
        for sample in super()._samples(rng):
            o, stats = sample.arguments["o1"], sample.arguments["stats1"]
            do, dstats = (rng.standard_normal(x.shape).astype(x.dtype) for x in (o, stats))
            yield replace(sample, arguments=sample.arguments | {"do": do, "dstats": dstats})

    def _reference(self, sample: Sample) -> dict[str, Reference]:
        return merge_backward_reference(**sample.arguments)


def backward_call(do: Any, parts: tuple[Any, ...], dstats: Any, out: Any) -> Call:
    if out is not None and (not isinstance(out, tuple | list) or len(out) != len(_PARTS)):
        raise SpecError(f"out does not hold four. Give an array, or None, for each of {_PARTS}.")
    results = {f"grad_{x}": y for x, y in zip(_PARTS, out or (), strict=False) if y is not None}
    arrays = dict(zip(_PARTS, parts, strict=True)) | {"do": do}
    arrays |= {} if dstats is None else {"dstats": dstats}
    return MergeAttentionBackwardSpec._keywords.call(arrays, {}, results)
