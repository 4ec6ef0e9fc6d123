"""What a `hopper` kernel needs if it gathers the rows of A."""

from nvrtc_kernels.core.params import INT, UINT, pointer_to
from nvrtc_kernels.core.program import Argument
from nvrtc_kernels.ops.arch import sm90
from nvrtc_kernels.ops.gemm.kernel import Views

PARAMS = {"gathered": pointer_to("const char"), "gathered_stride": UINT, "depth": INT}

_REGISTERS = sm90.REGISTERS | {2: sm90.Registers(56, 224), 3: sm90.Registers(56, 152)}


def registers(consumers: int, gathers: bool) -> sm90.Registers:
    """Warps that gather need more than one that drives TMA."""
    return (_REGISTERS if gathers else sm90.REGISTERS)[consumers]


def arguments(views: Views) -> dict[str, Argument]:
    if not views.row_indices:
        return {}
    a = views.a[0].data
    return {"a": None, "gathered": a, "gathered_stride": a.byte_strides[-2], "depth": a.shape[-1]}
