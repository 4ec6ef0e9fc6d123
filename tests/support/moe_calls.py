"""Random calls of a mixture of experts and of its gradient, laid out in memory in any way."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.runtime.arrays import host
from nvrtc_kernels.testbed.compare import compare
from tests.support.placed_calls import PlacedCall
from tests.support.views import dense_placed, placements

GPT_OSS = {
    "epilogue": "(gate := min(acc0 + b0[g, n], 1.5)) * sigmoid(1.702 * gate)"
    " * (clip(acc1 + b1[g, n], -1.5, 1.5) + 1)",
    "inputs": {"b0": "bf16[:,:]", "b1": "bf16[:,:]"},
    "out_bias": "bf16",
}
ROWS = {"layout_b": "row"}
FP8 = {"dtype_b": "e4m3", "scale_b": "128x128"}

# Each with the gradients that it has beside those of x and the routing weights.
LAYERS = {
    "pair": ({}, "w_in,w_out"),
    "concatenated": ({"fused": "concatenated", "dtype": "fp16"}, "w_in,w_out"),
    "gpt-oss": (
        {"fused": "interleaved", "w_in": ROWS, "w_out": ROWS, **GPT_OSS},
        "w_in,w_out,b0,b1,out_bias",
    ),
    "one matrix": (
        {
            "epilogue": "gelu(s * acc - b) * t[g]",
            "inputs": {"s": "float", "b": "fp32[n]", "t": "fp16[:]"},
            "out_bias": "fp32",
        },
        "w_in,b,t",
    ),
    "fp8": ({"w_in": FP8, "w_out": FP8, "fused": "concatenated"}, ""),
    "fp8 by column": (
        {"w_in": FP8 | {"scale_b": "column"}, "w_out": FP8 | ROWS, "fused": "interleaved"},
        "",
    ),
    "mxfp4": ({"w_in": {"weights": "mxfp4"}, "w_out": {"weights": "mxfp4"}, **GPT_OSS}, "b1"),
    "gptq": ({"w_in": {"weights": "gptq", "ordered": True}, "dtype": "fp16"}, "w_out"),
    "mixed": ({"w_in": {"weights": "awq", "group_size": 32}, "w_out": {"weights": "nvfp4"}}, ""),
}


def spec_of(kind, *sizes, backward=False, **fields):
    own, wrt = LAYERS[kind]
    if backward:
        return nk.MoeBackwardSpec(*sizes, **{"wrt": f"x,weights,{wrt}".strip(","), **own, **fields})
    return nk.MoeSpec(*sizes, **own, **fields)


class MoeCall(PlacedCall):
    """Each expected result is a Reference, with its tolerance."""

    def assert_matches(self, name, got, expected):
        assert compare(name, got, expected).faults() == []


@st.composite
def moe_calls(draw, kind, backward=False, keep_layouts=False):
    """With `keep_layouts`, the weights lie as the kind says, so that few kernels are needed."""
    rng, own = np.random.default_rng(draw(st.integers(0, 2**32))), LAYERS[kind][0]
    is_narrow = any(set(own.get(name, ())) - {"layout_b"} for name in ("w_in", "w_out"))

    def size(most, multiple=1):
        return int(multiple * (rng.random() > 0.06) * rng.integers(1, most // multiple + 1))

    widths = [size(256, 128 if is_narrow else rng.choice([1, 8])) for _ in range(2)]
    if "ordered" in own.get("w_in", ()):
        widths[0] = 256
    sizes = size(150), *widths, size(9), size(4)
    saves = {} if backward else {"return_preactivations": keep_layouts or draw(st.booleans())}
    spec = spec_of(kind, *sizes, backward=backward, **saves)
    if backward and not keep_layouts and draw(st.booleans()):
        names = st.lists(st.sampled_from(spec.wrt.split(",")), min_size=1, unique=True)
        spec = replace(spec, wrt=draw(names))
    (sample,) = spec._samples(rng)
    call = spec._call(**sample.arguments)

    arrays = {}
    for name, x in call.arrays.items():
        if name.startswith("w_") and (is_narrow or keep_layouts):
            arrays[name] = dense_placed(x)
        else:
            arrays[name] = draw(placements(x.shape, x.dtype, writable=True))
            arrays[name].view[...] = x
    tensors = {name: host.describe(name, x) for name, x in call.arrays.items()}
    for x in spec._results(tensors, call.options):
        arrays[x.buffer] = draw(placements(x.shape, x.dtype, writable=True))
    constants = {"epilogue", "fused", "wrt", "return_preactivations"}
    keys = [(name, getattr(spec, name)) for name in constants & vars(spec).keys()]
    call = Call(arrays, call.scalars, Options([*call.options, *sorted(keys)]))
    return MoeCall(type(spec), call, spec._reference(sample))
