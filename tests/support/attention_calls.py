"""Random attention calls, with NaN wherever the result must not depend on the data."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.expressions.samples import input_shapes, random_inputs
from nvrtc_kernels.ops.attention.expressions import COORDINATES
from nvrtc_kernels.ops.attention.problem import MX_FORMATS
from nvrtc_kernels.ops.attention.reference import attention_reference
from nvrtc_kernels.ops.quantize.reference import data_of
from nvrtc_kernels.ops.quantize.samples import with_scales
from nvrtc_kernels.testbed.compare import compare
from tests.support.scaled_calls import place, rebuilt
from tests.support.views import Placed, placements

EDGES = [0, 1, 2, 15, 63, 64, 65, 80, 127, 128, 129, 192, 193, 256, 385]

DOCUMENTS = {"mask": "doc[b, i] == doc[b, j]", "inputs": {"doc": "int32[:,:]"}}
RELATIVE = {"score": "s + table[h, abs(i + delta - j)]", "inputs": {"table": "bf16[:,:]"}}
MODIFIED_SPECS = [
    nk.AttentionSpec(128, causal=True, **DOCUMENTS),
    nk.AttentionSpec(64, dtype="fp16", softcap=True, sinks="fp32"),
    nk.AttentionSpec(128, mask_tensor=True, bias="bf16"),
    nk.AttentionSpec(256, window=True, mask="(i // 70 + j // 150 + h) % 3", softcap=True),
    nk.AttentionSpec(96, out_dtype="fp32", causal=True, alibi_slopes="fp32", sinks="bf16"),
    nk.AttentionSpec(64, dtype="fp16", mask="j < len_kv - len_q // 2", **RELATIVE),
    nk.AttentionSpec(
        192,
        head_dim_v=128,
        score="s * gain + (keep and shift)",
        mask="keep | (j > 200)",
        inputs={"gain": "fp16[h,i]", "keep": "bool[b,j]", "shift": "float"},
    ),
    nk.AttentionSpec(128, window=True, dropout=True, sinks="fp32"),
    nk.AttentionSpec(128, dtype="e4m3", causal=True, sinks="fp32", **DOCUMENTS),
    nk.AttentionSpec(64, dtype="e4m3", softcap=True, alibi_slopes="fp16", mask_tensor=True),
    nk.AttentionSpec(128, dtype="e4m3", mx=True, out_dtype="e4m3", sinks="fp16", **RELATIVE),
]
ANY_HEAD_SPECS = [
    nk.AttentionSpec(512, causal=True),
    nk.AttentionSpec(1, dtype="fp16"),
    nk.AttentionSpec(576, head_dim_v=512, window=True, sinks="fp32", out_dtype="fp32"),
    nk.AttentionSpec(100, causal=True, out_dtype="fp32"),
    nk.AttentionSpec(257, head_dim_v=3, bias="bf16", softcap=True),
    nk.AttentionSpec(37, head_dim_v=300, dtype="fp16", dropout=True),
    nk.AttentionSpec(384, dtype_kv="e4m3", causal=True, **DOCUMENTS),
    nk.AttentionSpec(75, dtype="e4m3", out_dtype="e4m3"),
    nk.AttentionSpec(320, dtype="e4m3", head_dim_v=511, window=True, out_dtype="e4m3"),
]


@dataclass
class AttentionCall:
    spec: nk.AttentionSpec
    operands: dict[str, Placed]  # the results too
    lengths: dict[str, np.ndarray]
    options: dict[str, Any]
    scales: dict[str, nk.Scaled] = field(default_factory=dict)  # each with its operand's Placed
    inputs: dict[str, Any] = field(default_factory=dict)

    def arguments(self, convert):
        arrays = {name: rebuilt(x, convert) for name, x in (self.operands | self.scales).items()}
        inputs = {name: convert(x) if type(x) is Placed else x for name, x in self.inputs.items()}
        return arrays | ({"inputs": inputs} if inputs else {})

    def assert_done(self):
        inputs = self.arguments(lambda placed: placed.view)
        out = inputs.pop("out")
        results = {"out": data_of(out), "stats": inputs.pop("stats"), "amax": inputs.pop("amax")}
        extras = {
            "return_stats": True,
            "return_amax": True,
            "formulas": self.spec._formulas,
            "result_scale": getattr(out, "scale", None),
        }
        references = attention_reference(
            results["out"].dtype, **inputs, **self.lengths, **self.options, **extras
        )
        for name, result in results.items():
            comparison = compare(name, result, references[name])
            assert comparison.passed, "\n".join(comparison.faults())
            assert self.operands[name].untouched_outside_view()


@st.composite
def attention_calls(draw, spec, longest, decoding=False, repeatable=None):
    """`repeatable` has the axes along which q and k may be broadcast, by default all."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def pick(*choices):
        """Not by Hypothesis, whose first few examples would all be tiny."""
        return choices[rng.integers(len(choices))]

    def sequence_length():
        return pick(*rng.integers(1, longest, 2).tolist(), min(pick(*EDGES), longest))

    def normal(shape, dtype, spread=1, **layout):
        placed = draw(placements(shape, dtype, **layout))
        placed.view[...] = spread * rng.standard_normal(shape)
        return placed

    batch, heads = pick(1, 2, 3), pick(1, 2, 4, 6)
    heads_k, heads_v = (pick(*[n for n in range(1, 7) if heads % n == 0]) for _ in "kv")
    seq_q = sequence_length()
    seq_kv = pick(seq_q, sequence_length())
    if decoding:
        seq_q, seq_kv = pick(1, 1, 2, 5, 17, 64), int(rng.integers(longest, 4 * longest))
    as_bshd = {"often_swapped": (1, 2)}
    rows, dtype_kv = (batch, heads, seq_q), spec.dtype_kv or spec.dtype
    operands = {
        "q": normal(
            (*rows, spec.head_dim), spec.dtype, pick(1, 1, 6), **as_bshd, repeatable=repeatable
        ),
        "k": normal(
            (batch, heads_k, seq_kv, spec.head_dim), dtype_kv, **as_bshd, repeatable=repeatable
        ),
        # The tolerance is taken over a row, so it means nothing if all the columns are one.
        "v": normal(
            (batch, heads_v, seq_kv, spec.head_dim_v), dtype_kv, **as_bshd, repeatable=(0, 1)
        ),
        "out": draw(placements((*rows, spec.head_dim_v), spec.out_dtype, True, **as_bshd)),
        "stats": draw(placements(rows, "fp32", writable=True)),
        "amax": draw(placements(pick((), (1, 1, 1, 1)), "fp32", writable=True)),
    }
    if spec.bias:
        shape = tuple(pick(n, n, n, 1) for n in (*rows, seq_kv))[pick(0, 0, 1, 2, 3) :]
        operands["bias"] = bias = normal(shape, spec.bias, spread=2)
        bias.view[rng.random(shape) < pick(0, 0.1, 0.9)] = -np.inf

    lengths = {}
    for name, most in (("seq_len_q", seq_q), ("seq_len_kv", seq_kv), ("start_kv", seq_kv // 2)):
        if pick(True, False):
            shape = pick((batch,), (batch, 1, 1, 1), (1,), ())
            lengths[name] = np.array(rng.integers(-2, most * 5 // 4 + 2, shape), pick("i4", "i8"))
    widths = [pick(None, 0, 2**40, *rng.integers(0, longest // 2, 3).tolist()) for _ in "lr"]
    options = {
        "causal": spec.causal,
        "window": (widths[0] or 0, widths[1]) if spec.window else None,
        "align": pick("top_left", "bottom_right"),
        "scale": pick(None, None, 0.123, -0.07, 0.0),
    }
    if spec.window and not spec.causal and pick(True, False):
        options["window"] = options["window"][::-1]
    call = AttentionCall(spec, operands, lengths, options)
    _add_modifiers(draw, call, rng, (*rows, seq_kv))
    for name in "qkv":
        if operands[name].storage.itemsize == 1 and (spec.mx or pick(True, True, False)):
            scheme = MX_FORMATS[name][0] if spec.mx else pick("tensor", "head", "matrix")
            scaled = with_scales(rng, operands[name].view, scheme, 10 if name == "v" else 2)
            call.scales[name] = replace(place(draw, scaled), data=operands[name])
    if operands["out"].storage.itemsize == 1 and pick(True, True, False):
        scale = (2 ** rng.uniform(-8, -4, pick((), (heads, 1, 1)))).astype(np.float32)
        call.scales["out"] = nk.Scaled(operands["out"], place(draw, scale))
    _poison(call, batch, seq_q, seq_kv)
    return call


def _add_modifiers(draw, call, rng, scores):
    spec, operands = call.spec, call.operands
    if spec.dropout:
        call.options |= {"dropout": float(rng.choice([0.1, 0.7])), "seed": int(rng.integers(2**63))}
    if spec.softcap:
        call.options["softcap"] = float(rng.choice([1, 8, 50]))
    for name, low, high in (("alibi_slopes", 0, 0.2), ("sinks", -3, 9)):
        if dtype := getattr(spec, name):
            values = rng.uniform(low, high, scores[rng.integers(2) : 2])
            operands[name] = place(draw, values.astype(parse_dtype(dtype).numpy))
    if spec.mask_tensor:
        shape = [int(rng.choice([n, n, 1])) for n in scores]
        i, j = np.indices(shape[2:])
        shares = rng.choice([0, 0.5, 1], (*shape[:2], 4, 14))[..., i // 150, j // 150]
        operands["mask"] = place(draw, rng.random(shape) < shares)
    shapes = input_shapes(spec._input_types, spec._formulas.given, scores, COORDINATES)
    for name, values in random_inputs(rng, spec._input_types, shapes).items():
        if name == "doc":
            values = np.sort(values)
        call.inputs[name] = place(draw, values) if isinstance(values, np.ndarray) else values


def _poison(call, batch, seq_q, seq_kv):
    def per_entry(name, absent, most):
        return np.broadcast_to(np.ravel(call.lengths.get(name, absent)).clip(0, most), batch)

    len_q, len_kv = per_entry("seq_len_q", seq_q, seq_q), per_entry("seq_len_kv", seq_kv, seq_kv)
    first = per_entry("start_kv", 0, seq_kv)
    if (left := (call.options["window"] or [None])[0]) is not None:
        delta = (len_kv - len_q) * (call.options["align"] == "bottom_right")
        first = np.maximum(first, delta.astype(np.int64) - left)
    for name, starts, ends in (("q", 0 * first, len_q), ("k", first, len_kv), ("v", first, len_kv)):
        placed = call.operands[name]
        if 0 not in placed.strides:  # or the NaN would reach live rows too
            for entry, start, end in zip(placed.view, starts, ends, strict=True):
                entry[:, :start] = entry[:, end:] = np.nan
