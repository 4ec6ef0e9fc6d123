"""Errors at each stage, and executables that outlive their process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nvrtc_kernels as nk
import nvrtc_kernels.interop.jax as nkj
from nvrtc_kernels.interop.jax import ffi, launching
from tests.support.plain_jax import normal
from tests.support.processes import ROOT, finish, run_script, start

X, Q = (jax.ShapeDtypeStruct(x, jnp.float16) for x in ((8, 16), (1, 2, 8, 64)))
REAL_STREAM, REAL_DEVICES = ffi.Frame.stream, launching.devices_of


def total(x):
    return x.astype(jnp.float32).sum()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, q: nkj.gemm(x, x), nk.SpecError, r"a has shape \(8, 16\)"),
        (lambda x, q: jax.vmap(nkj.gemm)(x[None], x[None]), nk.SpecError, r"shape \(8, 16\)"),
        (lambda x, q: nkj.gemm(x, x.T, epilog="acc"), nk.SpecError, "Did you mean 'epilogue'"),
        (lambda x, q: nkj.gemm(x, x.T, epilogue="acc +"), nk.SpecError, "not a Python expression"),
        (lambda x, q: nkj.gemm(x, x.T, alpha=x[0, 0]), nk.SpecError, "alpha is an array"),
        (lambda x, q: nkj.gemm(x, object()), nk.SpecError, "b holds a object"),
        (lambda x, q: nkj.gemm(x, 2.0), nk.SpecError, "b is a float"),
        (lambda x, q: nkj.gemm(x, x.T.astype("int16")), nk.SpecError, "dtype of b is 'int16'"),
        (lambda x, q: nkj.gemm(x, x.T, out_dtype="fp64"), nk.UnsupportedError, "jax_enable_x64"),
        (lambda x, q: nkj.attention(q, q, q, dropout=0.1), nk.SpecError, "without a seed"),
        (lambda x, q: nkj.attention(q, q, q, dropout=0.1, seed=x), nk.SpecError, "one key"),
        (lambda x, q: nkj.attention(q, q, q, seed=np.uint32([1])), nk.SpecError, "one key"),
        (lambda x, q: nkj.attention(q, q, q, out=q), nk.SpecError, "no option 'out'"),
        (lambda x, q: nkj.dot_product_attention(q, q, q.astype("float32")), nk.Error, "value is"),
        (
            lambda x, q: jax.grad(lambda q: nkj.attention(q, q, q, return_amax=True)[1])(q),
            nk.UnsupportedError,
            "amax has no gradient",
        ),
        (
            lambda x, q: jax.grad(
                lambda q: total(jax.grad(lambda q: total(nkj.attention(q, q, q)))(q))
            )(q),
            nk.UnsupportedError,
            "attention has no second derivative",
        ),
    ],
)
def test_bad_input_is_refused_when_it_is_traced(function, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(function, X, Q)


def test_kernels_are_built_when_a_call_is_lowered(monkeypatch):
    built, build = [], launching.executable_for
    monkeypatch.setattr(launching, "executable_for", lambda *x: built.append(x) or build(*x))
    x = normal(11, 16)
    traced = jax.jit(lambda x: nkj.gemm(x, x.T, alpha=3)).trace(x)
    assert not built
    lowered, count = traced.lower(), len(built)
    lowered.compile()(x).block_until_ready()
    assert len(built) == count > 0


def test_the_cpu_is_refused(monkeypatch):
    monkeypatch.setattr(launching, "devices_of", REAL_DEVICES)
    traced = jax.jit(lambda x: nkj.gemm(x, x.T)).trace(X)
    with pytest.raises(nk.DeviceError, match="compiling for cpu"):
        traced.lower(lowering_platforms=("cpu",))


def test_an_unknown_ffi_is_refused(monkeypatch):
    monkeypatch.setattr(ffi, "KNOWN_VERSIONS", [(0, 0)])
    with pytest.raises(nk.UnsupportedError, match=r"version 0\.\d+ of XLA's FFI"):
        ffi.register(launching.launch, "CUDA")


def test_an_error_at_run_time_reaches_the_caller(monkeypatch):
    x = normal(8, 16)
    compiled = jax.jit(lambda x: nkj.gemm(x, x.T)).lower(x).compile()

    def fail(*_):
        raise nk.DeviceError("The driver is gone \N{SNOWMAN}\ud800")

    with monkeypatch.context() as patch:
        patch.setattr(launching, "load", fail)
        with pytest.raises(jax.errors.JaxRuntimeError, match="DeviceError: The driver is gone"):
            compiled(x).block_until_ready()
    assert np.isfinite(compiled(x)).all()


def test_an_error_of_xlas_own_goes_back_to_it(on_gpu, monkeypatch):
    if on_gpu:
        pytest.skip("only the CPU has no stream")
    monkeypatch.setattr(ffi.Frame, "stream", REAL_STREAM)
    with pytest.raises(jax.errors.JaxRuntimeError, match="GPU"):
        nkj.gemm(normal(8, 16), normal(16, 8)).block_until_ready()


def test_too_little_scratch_memory_is_refused(monkeypatch):
    a, b = normal(9, 17), normal(17, 9)  # misaligned, and so copied
    compiled = jax.jit(nkj.gemm).lower(a, b).compile()
    load = launching.load

    def needing_more(*arguments):
        loaded = load(*arguments)
        monkeypatch.setattr(loaded.executable, "workspace_bytes", 2**30)
        return loaded

    monkeypatch.setattr(launching, "load", needing_more)
    with pytest.raises(jax.errors.JaxRuntimeError, match="less scratch memory"):
        compiled(a, b).block_until_ready()


def test_executables_run_in_a_new_process(tmp_path):
    """From the persistent cache, and from a file, for which nothing is lowered at all."""
    script = f"""
        import pathlib, pickle, jax, jax.numpy as jnp
        from jax.experimental.serialize_executable import deserialize_and_load, serialize
        import nvrtc_kernels.interop.jax as nkj
        from tests.support import jax_mocks
        if jax.default_backend() != "gpu":
            jax_mocks.install()
        x, path, events = jnp.ones((9, 17), "bfloat16"), pathlib.Path("{tmp_path}/saved"), []
        if path.exists():
            saved = pickle.loads(path.read_bytes())
            print(deserialize_and_load(*saved, execution_devices=jax.devices()[:1])(x)[0, 0])
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        entry = lambda a, b: nkj.gemm(a, b, epilogue="acc + s", inputs=dict(s=a[0]))
        compiled = jax.jit(lambda x: jax.vmap(entry)(x, x)[None]).lower(x).compile()
        print(sum(name.endswith("cache_hits") for name in events), compiled(x)[0, 0])
        if not path.exists():
            path.write_bytes(pickle.dumps(serialize(compiled)))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    printed = [run_script(script, PYTHONHASHSEED=x, **settings).split() for x in "12"]
    assert printed == [["0", "18"], ["18", "1", "18"]]


def test_the_example_learns(on_gpu):
    pytest.importorskip("flax")
    if not on_gpu:
        pytest.skip("it needs a GPU")
    result = finish(start(ROOT / "examples" / "flax_transformer.py"))
    assert result.returncode == 0, result.stderr
