"""Bad input gets a typed error that names the cause, before any GPU is looked for."""

import numpy as np
import pytest

import nvrtc_kernels as nk
from tests.host.test_gemm_refusals import zeros

Q, KV = zeros(2, 6, 8, 16), zeros(2, 3, 8, 16)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"q": Q[0]}, nk.SpecError, r"q has shape \(6, 8, 16\)"),
        ({"k": zeros(2, 4, 8, 16)}, nk.SpecError, "6 heads and k has 4"),
        ({"v": zeros(2, 0, 8, 16)}, nk.SpecError, "6 heads and v has 0"),
        ({"k": KV[:1]}, nk.SpecError, "their batch"),
        ({"k": KV[..., :8]}, nk.SpecError, "their head size"),
        ({"v": KV[:, :, :7]}, nk.SpecError, "their sequence length"),
        ({"v": KV.astype("float32")}, nk.SpecError, "v is fp32"),
        ({"v": zeros(2, 3, 8, 520)}, nk.UnsupportedError, "head_dim_v is 520, which fits no GPU"),
        ({"q": Q[:, :, :1], "causal": True}, nk.SpecError, "top_left.*bottom_right"),
        ({"q": Q[:, :, :1], "window": (4, None)}, nk.SpecError, "top_left.*bottom_right"),
        ({"align": "bottom-right"}, nk.SpecError, "Did you mean 'bottom_right'"),
        ({"causal": "no"}, nk.SpecError, "causal is 'no'"),
        ({"window": (-1, 0)}, nk.SpecError, r"window\[0\] is -1.*None leaves a side open"),
        ({"softcap": 0}, nk.SpecError, "None for no cap"),
        ({"softcap": float("nan")}, nk.SpecError, "softcap is nan"),
        ({"sinks": zeros(3)}, nk.SpecError, r"sinks has shape \(3,\).*\(2, 6\)"),
        ({"alibi_slopes": zeros(6, dtype="int32")}, nk.UnsupportedError, "alibi_slopes is int32"),
        ({"q": Q[:, :, :1], "alibi_slopes": zeros(6)}, nk.SpecError, "top_left.*bottom_right"),
        ({"q": Q[:, :, :1], "mask": "j <= i + delta"}, nk.SpecError, "top_left.*bottom_right"),
        ({"mask": zeros(8, 8)}, nk.SpecError, "Give bools"),
        ({"mask": zeros(8, 7, dtype="bool")}, nk.SpecError, "mask has shape"),
        ({"mask": "j / 2"}, nk.SpecError, "mask, at character 1: This is a float"),
        ({"mask": "j < s"}, nk.SpecError, "mask, at character 5: 's' is not known"),
        ({"score": "s + t", "inputs": {"t": zeros(7)}}, nk.SpecError, "score, at character 5"),
        ({"score": "s", "inputs": {"h": 1}}, nk.SpecError, "Rename it"),
        ({"score": np.tanh}, nk.SpecError, "as a string"),
        ({"inputs": {"t": 1}}, nk.SpecError, "no score or mask"),
        ({"window": 128}, nk.SpecError, r"Give \(left, right\)"),
        ({"seq_len_q": zeros(2, dtype="float32")}, nk.SpecError, "seq_len_q is fp32"),
        ({"seq_len_kv": zeros(3, dtype="int32")}, nk.SpecError, r"seq_len_kv has shape \(3,\)"),
        ({"start_kv": [1, 2]}, nk.SpecError, "start_kv is a list"),
        ({"bias": zeros(3, 8, 8)}, nk.SpecError, "does not broadcast"),
        ({"bias": zeros(8, 8, dtype=bool)}, nk.UnsupportedError, "bias is bool"),
        ({"scale": np.ones(1)}, nk.SpecError, "scale is a ndarray"),
        ({"out": Q}, nk.SpecError, "out overlaps q"),
        ({"out": Q.copy(), "return_stats": True}, nk.SpecError, r"Give \(o, stats\)"),
        ({"out": (None, zeros(2, 6, 8)), "return_stats": True}, nk.SpecError, "Make it fp32"),
        ({"config": nk.GemmConfig()}, nk.SpecError, "AttentionConfig"),
    ],
)
def test_attention_refuses(arguments, error, words):
    with pytest.raises(error, match=words):
        nk.attention(**{"q": Q, "k": KV, "v": KV, **arguments})


@pytest.mark.parametrize(
    ("fields", "arguments", "words"),
    [
        ({"head_dim": 32}, {}, "head_dim = 16"),
        ({"seq_kv": range(9, 99)}, {}, "seq_kv = 8"),
        ({}, {"window": (1, 1)}, "window is True"),
        ({}, {"bias": zeros(8)}, "bias is fp16"),
        ({"bias": "fp32"}, {}, "bias is None"),
        ({}, {"k": zeros(2, 4, 8, 16)}, "6 heads and k has 4"),
    ],
)
def test_a_plan_refuses_a_call_outside_its_spec(fields, arguments, words):
    plan = nk.Plan(nk.AttentionSpec(**{"head_dim": 16, "dtype": "fp16", **fields}))
    with pytest.raises(nk.SpecError, match=words):
        plan(**{"q": Q, "k": KV, "v": KV, **arguments})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tile": (128, 100)}, "no hopper kernel"),
        ({"tile": (192, 128)}, "registers"),
        ({"tile": (128, 64), "stages": 9}, "Use at most"),
        ({"tile": (128, 80)}, "multiple of 64 keys"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(fields, words):
    with pytest.raises(nk.SpecError, match=words):
        nk.build(nk.AttentionSpec(256, bias="bf16"), "sm_90a", nk.AttentionConfig(**fields))
