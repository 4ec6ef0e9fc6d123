"""Backward problems to check: the forward call's, with its results and their gradients."""

from collections.abc import Iterator
from dataclasses import replace
from math import log, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.spec import Sample
from nvrtc_kernels.ops.attention.backward.fields import BackwardFields
from nvrtc_kernels.ops.attention.host_scores import HostScores, softmax
from nvrtc_kernels.ops.attention.problem import result_shapes
from nvrtc_kernels.ops.attention.samples import attention_samples

_MOST_SCORES = 2**26


def backward_samples(
    spec: BackwardFields, rng: np.random.Generator, **flags: Any
) -> Iterator[Sample]:
    for sample in attention_samples(spec, rng, **flags):
        arguments = {x: y for x, y in sample.arguments.items() if not x.startswith("return_")}
        o, stats = forward_results(spec._constants | arguments, rng)
        do, dstats = (rng.standard_normal(x.shape, np.float32) for x in (o, stats))
        do[np.isnan(arguments["q"][..., 0])] = np.nan
        dtype = parse_dtype(spec.out_dtype).numpy
        arguments |= {"o": o.astype(dtype), "do": do.astype(dtype), "stats": stats}
        yield replace(sample, arguments=arguments | {"dstats": dstats if rng.integers(2) else None})


def forward_results(
    arguments: dict[str, Any], rng: np.random.Generator
) -> tuple[NDArray[Any], NDArray[Any]]:
    """o and stats. The gradients are defined for any, so a large problem's are only typical."""
    q, k, v = (arguments[name] for name in "qkv")
    host, is_varlen = HostScores(q, k, arguments), q.ndim == 3
    shape, _ = result_shapes(q.shape, v.shape, is_varlen)
    o, stats = np.zeros(shape, np.float32), np.full(shape[:-1], -np.inf, np.float32)
    if prod(shape[:-1]) * host.shape[3] > _MOST_SCORES:
        o[...] = rng.standard_normal(shape, np.float32) / host.shape[3] ** 0.5
        stats[...] = log(host.shape[3]) + rng.random(stats.shape, np.float32)
        return o, stats.T if is_varlen else stats
    entries, heads, queries, _ = host.layout.locate(np.arange(stats.size))
    for b, h in np.ndindex(host.shape[:2]):
        own = np.flatnonzero((entries == b) & (heads == h))
        at = host.place(b, h, queries[own])
        visible, (keys, values) = host.visible(at), (host.layout.keys(x, b, h) for x in (k, v))
        with np.errstate(all="ignore"):
            scores = host.scores(at, host.layout.queries(q, b, h) @ keys.T)
        sink = host.of_head("sinks", at) if "sinks" in host.given else -np.inf
        scores = np.hstack(
            [np.where(visible, scores, -np.inf), np.where(at.i < at.len_q, sink, -np.inf)]
        )
        with np.errstate(all="ignore"):
            weights, stats.flat[own] = softmax(scores)
        values[~visible.any(axis=0)] = 0
        o.reshape(-1, shape[-1])[own] = weights[:, :-1] * host.dropout(at) @ values
    return o, stats.T if is_varlen else stats
