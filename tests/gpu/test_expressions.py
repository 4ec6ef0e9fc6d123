"""The C++ that trees print, run on the GPU beside NumPy."""

import numpy as np
import pytest

from nvrtc_kernels.core.dtypes import FP16, FP32
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import LONG, declare_params, pointer_to
from nvrtc_kernels.core.program import KernelStep, Program
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.jit.cache import get_kernel
from nvrtc_kernels.jit.render import unit_of
from nvrtc_kernels.runtime.arrays import host
from nvrtc_kernels.runtime.executable import Executable
from tests.support.expressions import CASES, TABLE, source


@pytest.fixture(scope="module")
def results(device):
    out = host.to_device(np.zeros((len(CASES), 256), "float32"), device)
    table = host.to_device(TABLE, device)
    params = declare_params(
        out=pointer_to("float"),
        table=pointer_to("const nk::fp16"),
        table_shape=LONG.array(2),
        table_strides=LONG.array(2),
    )
    variant = Variant("evaluate", "", None, params, threads=256)
    arguments = {"out": Tensor("out", FP32, (), ()), "table": Tensor("table", FP16, (), ())}
    step = KernelStep(variant, 1, {**arguments, "table_shape": (3, 5), "table_strides": (5, 1)})
    with device:
        kernel = get_kernel(unit_of(variant.name, source(), device.target.name))
        device.load(kernel, variant)
        Executable(Program([step]), device, ["out", "table"]).run([out._address, table._address], 0)
    return dict(zip(CASES, out._read(), strict=True))


def test_each_operation_means_what_it_does_in_python(results):
    for name, (_, expected) in CASES.items():
        np.testing.assert_allclose(results[name], expected, rtol=2e-5, atol=1e-6, err_msg=name)
