import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.expressions.tree import OPERATIONS, apply
from nvrtc_kernels.jit.cache import get_kernel
from nvrtc_kernels.jit.render import unit_of
from tests.support.expressions import CASES, X, source


def test_every_operation_has_a_case_and_compiles_without_a_warning():
    assert {name for name in OPERATIONS if f"operation={name!r}" not in repr(CASES)} == set()
    assert "warning" not in get_kernel(unit_of("evaluate", source(), "sm_90a")).log


@pytest.mark.parametrize(
    ("operands", "words"), [(("&", X, 1), "a float"), (("exp", X, X), "Give it 1")]
)
def test_operands_that_do_not_fit_are_refused(operands, words):
    with pytest.raises(nk.SpecError, match=words):
        apply(*operands)
