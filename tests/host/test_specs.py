import dataclasses
import pickle
import struct

import ml_dtypes
import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.fields import parse_fp32
from nvrtc_kernels.deploy.manifest import read_manifest

SPECS = [
    nk.GemmSpec(),
    nk.GemmSpec(range(1, 4097), 4096, 0, batch=None, dtype="fp16", out_dtype="fp32"),
    nk.GemmSpec(1, 2, 3, layout_a="col", layout_b="row", layout_d="col"),
    nk.GemmSpec(epilogue="acc * größe[m] + int", inputs={"größe": "fp32[:]", "int": int}),
    nk.GroupedGemmSpec(groups=8, epilogue="silu(acc0) * acc1", out_dtype="e4m3", scale_d="row"),
    nk.GemmSpec(epilogue="acc, acc, sum_n(acc)", out_dtype=("e4m3", None, None)),
    nk.GroupedGemmSpec(epilogue="max_n(acc),", out_dtype=("fp16",)),
    nk.AttentionSpec(128),
    nk.AttentionSpec(64, sinks="bf16", softcap=True, mask="keep", inputs={"keep": "bool[b,j]"}),
    nk.AttentionSpec(192, head_dim_v=128, causal=True, bias="fp32", seq_kv=range(1, 8193)),
    nk.MoeSpec(range(1, 65), w_in={"weights": "int4", "zero_points": True}, out_bias="fp32"),
    nk.MoeBackwardSpec(fused="interleaved", w_in={"layout_b": "row"}, wrt=("w_in", "x")),
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_a_spec_is_a_frozen_value_that_survives_its_manifest_entry(spec, tmp_path):
    (tmp_path / "a.toml").write_text(spec._manifest_entry())
    assert read_manifest(tmp_path / "a.toml").entries == [(spec, None)]
    assert {spec, pickle.loads(pickle.dumps(spec))} == {spec}
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.dtype = "fp16"


@pytest.mark.parametrize(
    "spelling",
    ["BF16", " bfloat16", "torch.bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)],
)
def test_spellings_of_a_dtype_make_one_spec(spelling):
    assert nk.GemmSpec(dtype=spelling) == nk.GemmSpec(dtype="bf16")


def test_spellings_of_an_extent_make_one_spec():
    assert nk.GemmSpec("1..8", np.int64(4), "any") == nk.GemmSpec(range(1, 9), range(4, 5), None)


@pytest.mark.parametrize("extent", [-1, 2**31, 1.5, True, range(0), range(1, 9, 2), "8..1", "1-8"])
def test_a_bad_extent_is_named(extent):
    with pytest.raises(nk.SpecError, match=r"^n is "):
        nk.GemmSpec(n=extent)


def test_an_unknown_manifest_key_gets_the_nearest_known_one():
    with pytest.raises(nk.SpecError, match="Did you mean 'dtype'"):
        nk.GemmSpec._from_table({"dtyp": "fp16"})


def test_errors_share_a_base():
    kinds = (nk.SpecError, nk.UnsupportedError, nk.CompileError, nk.CacheMissError, nk.DeviceError)
    assert all(issubclass(kind, nk.Error) for kind in kinds)
    assert issubclass(nk.SpecError, ValueError)


def test_a_negative_zero_is_another_launch_argument_than_zero():
    negative = parse_fp32(-0.0, "s")
    assert [0.0] != [negative] != [0.0]
    assert struct.pack("f", negative) == struct.pack("f", -0.0)
