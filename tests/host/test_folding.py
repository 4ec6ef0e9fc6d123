"""Vectors as operands, and batches that share their weights."""

from dataclasses import replace

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.ops.gemm.options import gemm_call
from nvrtc_kernels.plans.validation import checked_results
from tests.support.folded_calls import FOLDED, VECTORS, folded_call, vector_call
from tests.support.interpreter import Interpreter
from tests.support.views import dense_placed


def interpret(a, b, c=None, **options):
    """The result, and the GEMM kernel's arguments."""
    arrays, scalars, keys = gemm_call(a, b, c, None, options)
    placed = {name: dense_placed(array) for name, array in arrays.items()}
    tensors = {name: each.tensor(name) for name, each in placed.items()}
    spec = next(nk.GemmSpec._implied(tensors, keys))
    (result,) = checked_results(spec, tensors, keys)
    placed["out"] = dense_placed(np.zeros(result.shape, result.dtype.numpy))
    program = spec._lower(tensors | {"out": placed["out"].tensor("out")}, keys, HOPPER, None)
    assert set(program.variants) <= set(spec._variants(HOPPER, None))
    Interpreter(program, placed, scalars).run()
    (main,) = [x for x in program.steps if x.variant.name.startswith("nk_gemm")]
    return placed["out"].view, main.arguments


@pytest.mark.parametrize("shapes", VECTORS, ids=str)
def test_a_vector_is_taken_as_matmul_takes_it(shapes):
    arguments, expected = vector_call(*shapes)
    result, _ = interpret(**arguments)
    assert result.shape == expected.shape
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("rows", [(64, 1), (3, 5), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("kind", FOLDED)
def test_a_batch_that_shares_its_weights_is_one_matrix_if_the_epilogue_cannot_tell(kind, rows):
    arguments, expected, folds = folded_call(kind, rows)
    result, launched = interpret(**arguments)
    np.testing.assert_array_equal(result, expected)
    assert (launched["d"][0].shape[:2] == (1, 1)) == folds


def test_an_exact_spec_lists_the_kernels_of_its_folded_rows():
    spec = nk.GemmSpec(16, 256, 256, batch=64, dtype_b="e4m3", scale_b="32x1")
    tensors, options = spec._typical_call()
    shared, _ = replace(spec, batch=1)._typical_call()
    tensors |= {name: shared[name] for name in ("b", "b.scale")}
    assert set(spec._lower(tensors, options, HOPPER, None).variants) <= set(
        spec._variants(HOPPER, None)
    )
