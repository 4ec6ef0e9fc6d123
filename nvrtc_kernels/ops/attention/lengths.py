"""The parameters from which any attention kernel reads a sequence's lengths."""

from nvrtc_kernels.core.params import INT, LONG, pointer_to
from nvrtc_kernels.core.program import Argument, Scalar
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.attention.arguments import LENGTHS
from nvrtc_kernels.ops.attention.operands import Problem

SEQUENCE_PARAMS = {
    **dict.fromkeys(LENGTHS, pointer_to("const char")),
    "length_strides": LONG.array(len(LENGTHS)),
    "length_bytes": INT.array(len(LENGTHS)),
    **dict.fromkeys(("seq_q", "seq_kv", "bottom_right", "left"), INT),
}


def sequence_arguments(tensors: Tensors, problem: Problem) -> dict[str, Argument]:
    given = [tensors.get(name) for name in LENGTHS]
    return {
        **dict(zip(LENGTHS, given, strict=True)),
        "length_strides": tuple(t.byte_strides[0] if t and t.size > 1 else 0 for t in given),
        "length_bytes": tuple(t.dtype.size if t else 0 for t in given),
        "seq_q": problem.seq_q,
        "seq_kv": problem.seq_kv,
        "bottom_right": Scalar("bottom_right"),
        "left": Scalar("left"),
    }
