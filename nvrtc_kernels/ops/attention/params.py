"""The parameters that several attention kernels share, and their values for a call."""

from nvrtc_kernels.core.dtypes import FP32, DType
from nvrtc_kernels.core.expressions.binding import bind_input, declare_input, extents_of, view_along
from nvrtc_kernels.core.expressions.inputs import INDEXED, InputType, argument_name
from nvrtc_kernels.core.params import INT, LONG, ParamType, pointer_to
from nvrtc_kernels.core.program import Argument, Scalar
from nvrtc_kernels.ops.attention.expressions import COORDINATES, Formulas
from nvrtc_kernels.ops.attention.functors import Functors
from nvrtc_kernels.ops.attention.options import LENGTHS, OPEN_SIDE
from nvrtc_kernels.ops.attention.problem import Problem

STORED_COLUMNS = 8  # a kernel writes so many of a result's at a time

SEQUENCE_PARAMS = {
    **dict.fromkeys(LENGTHS, pointer_to("const char")),
    "length_strides": LONG.array(len(LENGTHS)),
    "length_bytes": INT.array(len(LENGTHS)),
    **dict.fromkeys(("seq_q", "seq_kv", "bottom_right", "left"), INT),
}


def sequence_arguments(problem: Problem) -> dict[str, Argument]:
    given = [problem.tensors.get(name) for name in LENGTHS]
    return {
        **dict(zip(LENGTHS, given, strict=True)),
        "length_strides": tuple(t.byte_strides[0] if t and t.size > 1 else 0 for t in given),
        "length_bytes": tuple(t.dtype.size if t else 0 for t in given),
        "seq_q": problem.seq_q,
        "seq_kv": problem.seq_kv,
        "bottom_right": Scalar("bottom_right"),
        "left": Scalar("left", default=OPEN_SIDE),
    }


def result_params(out_dtype: DType) -> dict[str, ParamType]:
    return {
        "o": pointer_to(out_dtype.cpp),
        "lse": pointer_to("float"),
        "amax": pointer_to("unsigned"),
        **dict.fromkeys(("o_strides", "lse_strides"), LONG.array(3)),
        "head_dim_v": INT,
    }


def bias_params(dtype: DType | None) -> dict[str, ParamType]:
    """For one that is read where it lies."""
    return declare_input("bias", InputType(dtype, tuple(COORDINATES)), FP32) if dtype else {}


def functor_arguments(
    functors: Functors, formulas: Formulas, problem: Problem
) -> dict[str, Argument]:
    uses, scores = {x.param: x for each in formulas.given for x in each.uses}, problem.score_shape
    arguments: dict[str, Argument] = {}
    for param, (_, axes) in functors.reads:
        name = argument_name(uses[param].name) if param in uses else param
        view = None if axes is None else problem.tensors[name]
        if view and axes and param not in uses:  # an option, which has only its own axes
            view = view.broadcast_to(problem.shape_along(axes))
        elif view and axes is not None and INDEXED not in axes:
            view = view_along(view, axes, scores, COORDINATES)
            assert view  # each coordinate is one axis
        elif view:
            extents = extents_of(scores, COORDINATES)
            view = view.broadcast_to(uses[param].broadcast_shape(view.shape, extents))
        arguments |= bind_input(param, view or Scalar(name))
    return arguments | _dropout_arguments(problem) if functors.has_dropout else arguments


def _dropout_arguments(problem: Problem) -> dict[str, Argument]:
    seed = problem.tensors.get("seed")
    return {
        "seed": seed,
        "seed_stride": seed and seed.strides[0],
        "seed_value": Scalar("seed_value"),
        "dropout_threshold": Scalar("dropout_threshold"),
        "keep_share": Scalar("keep_share", default=1),
    }
