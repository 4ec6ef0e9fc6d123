"""The fields of the specs that a call lies within."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from nvrtc_kernels.core.expressions.binding import Coordinates, implied_declarations
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.gemm import schemes
from nvrtc_kernels.ops.gemm.arguments import Options
from nvrtc_kernels.ops.gemm.operands import WEIGHTS, possible_layouts
from nvrtc_kernels.ops.gemm.product import read_scale_grids


def implied_fields(
    tensors: Tensors, options: Options, result_shape: Shape, coordinates: Coordinates
) -> Iterator[dict[str, Any]]:
    """Those that plain and grouped GEMMs share, best first."""
    grids, out_dtype = read_scale_grids(tensors, options), options.out_dtype
    if out_dtype is None and "out" in tensors:
        out_dtype = tensors["out"].dtype
    texts = [] if options.epilogue is None else [read_text(options.epilogue, "epilogue")]
    declarations = implied_declarations(texts, options.inputs, tensors, result_shape, coordinates)
    each_b = [schemes.possible("b", grids.get(name)) for name in WEIGHTS if name in tensors]
    choices: dict[str, list[Any]] = {
        "layout_a": possible_layouts(tensors["a"], "row"),
        "layout_b": possible_layouts(tensors["b"], "col"),
        "scale_a": schemes.possible("a", grids.get("a")),
        "scale_b": [scheme for scheme in each_b[0] if scheme in each_b[-1]] or each_b[0],
        "scale_d": schemes.possible("d", grids.get("out")),
        "inputs": list(declarations),
    }
    for chosen in product(*choices.values()):
        yield dict(zip(choices, chosen, strict=True)) | {
            "dtype": tensors["a"].dtype,
            "dtype_b": tensors["b"].dtype,
            "out_dtype": out_dtype,
            "precision": options.precision,
            "epilogue": options.epilogue,
        }
