"""Backward specs that between them have every option, and a judge of their results."""

import numpy as np

import nvrtc_kernels as nk
from nvrtc_kernels.core.spec import Sample
from nvrtc_kernels.testbed.compare import compare
from tests.support.attention_calls import DOCUMENTS, RELATIVE

Spec = nk.AttentionBackwardSpec
PORTABLE = nk.AttentionBackwardConfig(family="portable")

# Every smooth function, with s and an input among their operands.
EVERY_FUNCTION = (
    "tanh(s) * gain + sigmoid(s / (2 + abs(gain))) - silu(s) / 4 + gelu(s) / 4 + erf(s - key)"
    " + log(1 + exp(-s * s)) + rsqrt(3 + s**2) + gelu_tanh(key) * sqrt(2 + tanh(s)) ** gain"
)
SPECS = [
    Spec(128),
    Spec(128, dtype="fp16", causal=True),
    Spec(64, causal=True, window=True),
    Spec(256, window=True),
    Spec(192, head_dim_v=128, dtype="fp16", causal=True, dropout=True),
    Spec(8, dtype="fp16", out_dtype="fp32", wrt="k,q"),
    Spec(40, head_dim_v=168, softcap=True, sinks="fp32", wrt="sinks,q,k,v"),
    Spec(80, head_dim_v=256, wrt="v,k"),
    Spec(248, head_dim_v=24, causal=True, wrt="q,v"),
    Spec(64, dropout=True, sinks="bf16", wrt="q,k,v,sinks"),
    Spec(96, bias="bf16", mask_tensor=True, wrt="q,k,v,bias"),
    Spec(32, dtype="fp16", bias="fp32", window=True, dropout=True, wrt="bias"),
    Spec(128, causal=True, alibi_slopes="fp32", wrt="q,k,v,alibi_slopes", **DOCUMENTS),
    Spec(160, head_dim_v=64, mask="(i // 70 + j // 150 + h) % 3"),
    Spec(64, softcap=True, wrt="q,k,v,table", **RELATIVE),
    Spec(
        64, score=EVERY_FUNCTION, inputs={"gain": "fp32[h,i]", "key": "bf16[b,j]"}, wrt="q,gain,key"
    ),
]


def ids(spec):
    return str(spec._table())[:90]


def faults(spec, arguments, gradients):
    """What is wrong with the gradients that a call with these arguments gave."""
    references = spec._reference(Sample("", spec, arguments))
    pairs = zip(references.items(), map(np.asarray, gradients), strict=True)
    return [line for (name, wanted), x in pairs for line in compare(name, x, wanted).faults()]
