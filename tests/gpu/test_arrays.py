"""Operands from each library."""

import gc

import ml_dtypes
import numpy as np
import pytest

import nvrtc_kernels as nk

RNG = np.random.default_rng(0)
A, B = (RNG.integers(-3, 4, shape).astype("float16") for shape in ((40, 64), (64, 72)))
PRODUCT = A.astype("float32") @ B.astype("float32")


class Foreign:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_numpy():
    result = nk.gemm(A.astype(ml_dtypes.bfloat16), B.astype(ml_dtypes.bfloat16), out_dtype="fp32")
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, PRODUCT)


def test_numpy_views_and_a_result_in_place():
    buffer = np.ones((80, 72), "float16")
    out = buffer[::2, ::-1]
    assert nk.gemm(A[::-1], B, out, beta=2, out=out) is out
    np.testing.assert_array_equal(out, PRODUCT[::-1] + 2)
    assert (buffer[1::2] == 1).all()
    assert nk.gemm(A[:0], B).shape == (0, 72)
    np.testing.assert_array_equal(nk.gemm(A, B, np.array(2, "float16")), PRODUCT + 2)


def test_pytorch(torch):
    result = nk.gemm(torch.tensor(A).cuda(), torch.tensor(B).cuda(), out_dtype=torch.float32)
    assert (type(result), result.is_cuda, result.is_contiguous()) == (torch.Tensor, True, True)
    np.testing.assert_array_equal(result.cpu(), PRODUCT)


def test_a_pytorch_parameter_needs_no_grad(torch):
    a, weights = torch.tensor(A).cuda(), torch.nn.Parameter(torch.tensor(B).cuda())
    with torch.no_grad():
        np.testing.assert_array_equal(nk.gemm(a, weights).cpu(), PRODUCT)
    with pytest.raises(nk.UnsupportedError, match="b requires a gradient"):
        nk.gemm(a, weights)


def test_cupy(cupy):
    for _ in range(2):
        result = nk.gemm(cupy.asarray(A)[::-1], cupy.asarray(B, order="F"))
        assert type(result) is cupy.ndarray
        np.testing.assert_array_equal(result.get(), PRODUCT[::-1])


def test_jax(jax):
    a, b = (jax.numpy.asarray(x, "bfloat16") for x in (A, B))
    first, second = nk.gemm(a, b, out_dtype="fp32"), nk.gemm(-a, b, out_dtype="fp32")
    assert isinstance(first, jax.Array)
    np.testing.assert_array_equal(first, PRODUCT)
    np.testing.assert_array_equal(second, -PRODUCT)
    with pytest.raises(nk.SpecError, match="immutable"):
        nk.gemm(a, b, out=first)
    with pytest.raises(nk.UnsupportedError, match="tracer"):
        jax.jit(nk.gemm)(a, b)


def test_jax_arrays_that_jit_closes_over(jax):
    a, b = (jax.numpy.asarray(x, "float16") for x in (A[:, 1:], B[1:]))
    result = jax.jit(lambda x: x + nk.gemm(a, b))(1)
    np.testing.assert_array_equal(result, 1 + A[:, 1:] @ B[1:])


def test_jax_gives_an_fp64_result_only_with_x64(jax):
    a, b = (jax.numpy.asarray(x) for x in (A, B))
    with jax.enable_x64(True):
        np.testing.assert_array_equal(nk.gemm(a, b, out_dtype="fp64"), PRODUCT)
    with pytest.raises(nk.UnsupportedError, match="jax_enable_x64"):
        nk.gemm(a, b, out_dtype="fp64")


def test_plain_dlpack_gives_an_array_of_our_own(torch):
    a, b = (Foreign(torch.tensor(x).cuda().bfloat16()) for x in (A, B))
    result = nk.gemm(a, b)
    assert (result.shape, result.dtype) == ((40, 72), ml_dtypes.bfloat16)
    shared = torch.from_dlpack(result)
    del result
    gc.collect()
    np.testing.assert_array_equal(shared.float().cpu(), PRODUCT)


def test_mixed_libraries_give_the_first_operands_type(torch, cupy):
    result = nk.gemm(cupy.asarray(A), torch.tensor(B).cuda())
    assert type(result) is cupy.ndarray
    np.testing.assert_array_equal(result.get(), PRODUCT)


def test_operands_in_two_places_are_refused(torch):
    a, b = torch.tensor(A).cuda(), torch.tensor(B).cuda()
    nk.gemm(a, b)
    for on_host in (B, b.cpu()):
        with pytest.raises(nk.SpecError, match="a is on GPU 0, b is on the host"):
            nk.gemm(a, on_host)
    elsewhere = Foreign(b)
    elsewhere.__dlpack_device__ = lambda: (2, 1)
    with pytest.raises(nk.SpecError, match="a is on GPU 0, b is on GPU 1"):
        nk.gemm(a, elsewhere)


def test_overlap_is_refused_on_a_warm_call_too(torch, integers):
    a, b, out = integers(3, 64, 64)
    nk.gemm(a, b, out=out)
    with pytest.raises(nk.SpecError, match="out overlaps b"):
        nk.gemm(a, b, out=b)
    with pytest.raises(nk.SpecError, match="overlaps itself"):
        nk.gemm(a, b, out=out[:1].expand(64, 64))
