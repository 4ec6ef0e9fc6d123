import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.expressions.tree import OPERATIONS
from nvrtc_kernels.core.targets import HOPPER
from tests.support.cards import likeliest
from tests.support.expressions import CASES, case_spec


@pytest.mark.parametrize("dtype", ["fp16", "fp64"])
def test_every_operation_has_a_case_and_compiles_without_a_warning(dtype):
    spec = case_spec(" + ".join(f"({text})" for text in CASES), dtype)
    assert {x for x in OPERATIONS if f"operation={x!r}" not in repr(spec._formula.tree)} == set()
    assert "warning" not in likeliest(spec, HOPPER).log


def test_an_inputs_name_never_reaches_the_source():
    def kernel(*names):
        inputs = dict(zip(names, ("bf16[n]", "float", "int32[:]"), strict=True))
        spec = nk.GemmSpec(
            64, 64, 64, epilogue="acc + {} * {} - {}[m]".format(*names), inputs=inputs
        )
        return likeliest(spec, HOPPER)

    assert kernel("int", "threadIdx", "größe").id == kernel("a", "b", "c").id
