"""The backward pass's reference, checker, refusals and lowering."""

from dataclasses import replace

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import BF16
from nvrtc_kernels.core.targets import HOPPER, parse_target
from nvrtc_kernels.deploy.manifest import read_manifest
from nvrtc_kernels.ops.attention.reference import attention_reference
from nvrtc_kernels.runtime.arrays import host
from tests.support.backward_calls import SPECS, Spec, faults, ids

TINY = {"batch": 2, "heads": 2, "seq_q": 23, "seq_kv": 31}
VARLEN = Spec(16, packed=True, causal=True, dropout=True, sinks="fp32", wrt="q,k,v,sinks")


def first_sample(spec, **flags):
    return next(spec._samples(np.random.default_rng(1), **flags))


@pytest.mark.parametrize("spec", [*SPECS, VARLEN], ids=ids)
def test_the_reference_is_the_slope_of_the_forward_reference(spec):
    spec, rng = replace(spec, **TINY), np.random.default_rng(0)
    sample = first_sample(spec, padded=spec.causal)
    arguments = sample.arguments | {
        "dstats": rng.standard_normal(sample.arguments["stats"].shape, np.float32)
    }
    references = spec._reference(replace(sample, arguments=arguments))

    def loss(name, change):
        given = (
            spec._constants
            | arguments
            | {"return_stats": True, "inputs": dict(arguments["inputs"])}
        )
        holder = given["inputs"] if name in given["inputs"] else given
        holder[name] = holder[name].astype(np.float64) + change
        found = attention_reference(np.dtype("f8"), **given)
        stats, do = found["stats"], arguments["do"].astype(np.float64)
        of_stats = np.nan_to_num(stats.values, neginf=0) * arguments["dstats"].ravel()[stats.rows]
        return np.nansum(found["out"].values.ravel() * do.ravel()) + of_stats.sum()

    for name, reference in zip(spec.wrt.split(","), references.values(), strict=True):
        way = 2**-12 * rng.standard_normal((arguments | arguments["inputs"])[name].shape)
        terms = reference.values.ravel() * way.ravel()
        slope = (loss(name, way) - loss(name, -way)) / 2
        assert abs(terms.sum() - slope) <= 0.02 * np.linalg.norm(terms), name


def as_a_kernel_would(arguments, diagonal=0, dropped=slice(0)):
    do, q, k, v, o, stats = (
        arguments[x].astype(np.float32) for x in ("do", "q", "k", "v", "o", "stats")
    )
    weights = np.exp(q @ k.mT / 8 - stats[..., None]) * np.tri(512, k=diagonal)
    weights[..., 448:, dropped] = 0
    ds = weights * (do @ v.mT - (do * o).sum(-1, keepdims=True))
    weights, ds = (each.astype(BF16.numpy).astype(np.float32) for each in (weights, ds))
    return [each.astype(BF16.numpy) for each in (ds @ k / 8, ds.mT @ q / 8, weights.mT @ do)]


@pytest.fixture(scope="module")
def judged():
    spec = Spec(64, causal=True, batch=1, heads=1, seq_q=512, seq_kv=512)
    arguments = first_sample(spec).arguments | {"dstats": None}

    def wrong(gradients):
        pairs = zip("qkv", gradients, strict=True)
        return [bool(faults(replace(spec, wrt=name), arguments, [x])) for name, x in pairs]

    return arguments, wrong


def test_the_checker_passes_an_honest_result_and_fails_the_rest(judged):
    arguments, wrong = judged
    honest = as_a_kernel_would(arguments)
    assert wrong(honest) == [False] * 3
    for mistake in ({"diagonal": 1}, {"diagonal": -1}, {"dropped": slice(128, 192)}):
        assert wrong(as_a_kernel_would(arguments, **mistake)) == [True] * 3
    assert wrong([0 * each for each in honest]) == [True] * 3
    for each in honest:
        each[0, 0, 300, 7] += np.abs(each[0, 0, 300]).max() / 8
    assert wrong(honest) == [True] * 3


def zeros(*shape, dtype=BF16.numpy):
    return np.zeros(shape, dtype)


X, STATS = zeros(2, 4, 16, 32), zeros(2, 4, 16, dtype="f4")
FP8 = dict.fromkeys("qkv", X.astype("float8_e4m3fn"))
PAGES = {"page_table": zeros(2, 1, dtype="i4"), "seq_len_kv": zeros(2, dtype="i4")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (PAGES, "Paged keys have no backward pass"),
        (FP8, "FP8 attention has no backward pass"),
        ({"do": X[:, :2]}, r"do is bf16 of shape \(2, 2, 16, 32\)"),
        ({"do": X.astype("f2")}, "Give o and do one dtype"),
        ({"stats": STATS.astype("f8")}, "stats is fp64"),
        ({"dstats": STATS[0]}, r"dstats is fp32 of shape \(4, 16\)"),
        ({"wrt": ("q", "bias")}, "wrt names 'bias', which is not a float tensor"),
        ({"wrt": ("q", "q")}, "each just once"),
        ({"wrt": ()}, "at least one name"),
        ({"wrt": 3}, "wrt is 3"),
        ({"score": "s + n", "inputs": {"n": zeros(16, dtype="i4")}, "wrt": ["n"]}, "names 'n'"),
        ({"out": (X, X)}, "out holds 2, but the call returns 3"),
        ({"out": (X, None, None)}, "grad_q overlaps"),
        ({"dropout": 1.0, "seed": 0}, "less than 1"),
        ({"dropout": 0.1}, "without a seed"),
        ({"dropout": 0.1, "seed": 0.5}, "seed is 0.5"),
        ({"dropout": 0.1, "seed": 2**64}, "up to 64 bits"),
        ({"dropout": 0.1, "seed": zeros(1, dtype="i8")}, "Give two int64"),
    ],
)
def test_refusals(change, message):
    arguments = dict.fromkeys(("do", "q", "k", "v", "o"), X) | {"stats": STATS} | change
    with pytest.raises(nk.Error, match=message):
        nk.attention_backward(**arguments)


@pytest.mark.parametrize("change", [PAGES, FP8])
def test_dropout_is_refused_where_nothing_trains(change):
    with pytest.raises(nk.UnsupportedError, match="Dropout has no kernel for pages or FP8"):
        nk.attention(**dict.fromkeys("qkv", X) | change, dropout=0.1, seed=0)


@pytest.mark.parametrize("target", ["sm_90a", "sm_86"])
@pytest.mark.parametrize("spec", [*SPECS, VARLEN], ids=ids)
def test_a_call_needs_only_its_specs_kernels_and_they_fit(spec, target):
    target, call = parse_target(target), spec._call(**first_sample(replace(spec, **TINY)).arguments)
    tensors = {name: host.describe(name, x) for name, x in call.arrays.items()}
    tensors |= {x.buffer: x for x in spec._results(tensors, call.options)}
    for config in nk.candidates(spec, target.name):
        known = spec._variants(target, config)
        assert set(spec._lower(tensors, call.options, target, config).variants) <= set(known)
        assert all(each.shared_bytes <= target.shared_bytes for each in known)


def program_of(**fields):
    spec = Spec(128, causal=True, batch=1, heads=8, **fields)
    return spec._lower(*spec._typical_call(), HOPPER, None)


def test_scratch_memory_is_linear_in_the_length():
    short, long = (program_of(seq_q=n, seq_kv=n).workspace_bytes for n in (2**14, 2**17))
    assert long <= 8 * short < 1.1 * 8 * 2**17 * 128 * 4


@pytest.mark.parametrize(("wrt", "passes"), [("q,k,v", ["qkv"]), ("v", ["v"]), ("q,v", ["v", "q"])])
def test_what_is_not_named_is_not_computed(wrt, passes):
    assert [x.traits.gives for x in program_of(wrt=wrt).variants if x.family == "hopper"] == passes


def test_a_manifest_holds_every_spec(tmp_path):
    config = nk.AttentionBackwardConfig(tile=(64, 128), fused=False)
    entries = [*((spec, config) for spec in SPECS), (nk.MergeAttentionBackwardSpec(), None)]
    (tmp_path / "kernels.toml").write_text("\n".join(x._manifest_entry(y) for x, y in entries))
    assert read_manifest(tmp_path / "kernels.toml").entries == entries


@pytest.mark.parametrize("sizes", [(264, 64), (64, 512), (100, 64), (64, 4)])
def test_heads_that_only_the_forward_pass_has_are_refused(sizes):
    with pytest.raises(nk.UnsupportedError, match="have no backward pass"):
        nk.AttentionBackwardSpec(sizes[0], head_dim_v=sizes[1])
