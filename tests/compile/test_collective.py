"""One of these compiles by default. `-m slow` selects the rest."""

import pytest

import nvrtc_kernels as nk
from tests.support.collective import OTHERS, TOUR


@pytest.mark.parametrize(
    ("fields", "config"),
    [TOUR[0], *(pytest.param(*each, marks=pytest.mark.slow) for each in TOUR[1:] + OTHERS)],
)
def test_cutlass_builds_a_tma_kernel_that_cannot_trap(fields, config):
    kernel = nk.build(nk.GemmSpec(**fields), "sm_90a", config)[0]
    assert "wgmma.mma_async" in kernel.ptx
    assert "cp.async.bulk.tensor.3d" in kernel.ptx
    assert "brkpt" not in kernel.ptx  # how CUTLASS marks what it cannot do on the device
    assert "C75" not in kernel.log
    assert kernel.spill_bytes == 0
