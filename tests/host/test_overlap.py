import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nvrtc_kernels.core.dtypes import FP16
from nvrtc_kernels.core.overlap import overlap, overlaps_itself
from nvrtc_kernels.core.tensor import Tensor

axes = st.lists(st.tuples(st.integers(1, 4), st.integers(-9, 9)), min_size=1, max_size=3)
tensors = axes.map(lambda pairs: Tensor("x", FP16, *zip(*pairs, strict=True)))


def elements(tensor, start):
    return [start + int(np.dot(index, tensor.strides)) for index in np.ndindex(tensor.shape)]


@given(tensors, tensors, st.integers(-12, 12))
def test_overlap_is_exact(first, second, distance):
    shared = set(elements(first, 0)) & set(elements(second, distance))
    assert overlap(first, 4096, second, 4096 + 2 * distance) == bool(shared)


@given(tensors)
def test_a_view_that_repeats_an_element_is_never_passed(tensor):
    assert overlaps_itself(tensor) or len(set(elements(tensor, 0))) == tensor.size
