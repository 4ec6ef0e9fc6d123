"""`bind` refuses these before any GPU is looked for."""

import numpy as np
import pytest

import nvrtc_kernels as nk

PTX = ".entry f(\n.param .u64 .ptr .align 1 a,\n.param .f32 b,\n.param .align 64 .b8 c[128]\n)"
KERNEL = nk.Kernel("f", "id", "sm_90a", (12, 9), source="", ptx=PTX, cubin=b"", log="")
X = np.zeros((64, 64), "float32")
GOOD = {0: X, 1: np.float32(2), 2: nk.TensorMap(X, box=(8, 8))}


@pytest.mark.parametrize(
    ("arguments", "geometry", "words"),
    [
        ({3: X}, {}, r"3 parameters, of \[8, 4, 128\] bytes, and was given 4"),
        ({1: 2.0}, {}, "argument 1 is the Python float 2.0"),
        ({1: np.float64(2)}, {}, "argument 1 is a float64 of 8 bytes, but .* has 4"),
        ({2: X}, {}, "argument 2 is a pointer of 8 bytes"),
        ({0: "text"}, {}, "argument 0 is a str"),
        ({0: X[:, ::2]}, {}, "argument 0 is not contiguous"),
        ({2: nk.TensorMap(X.T, box=(8, 8))}, {}, "last axis contiguous"),
        ({2: nk.TensorMap(X, box=(8, 3))}, {}, "rows have 12 bytes"),
        ({2: nk.TensorMap(X, box=(8, 64), swizzle=128)}, {}, "rows have 256 bytes"),
        ({2: nk.TensorMap(X, box=(1, 8, 8))}, {}, "with 3 to 5 axes"),
        ({}, {"grid": (1, 70_000)}, "grid is"),
        ({}, {"grid": 0}, "1 or more"),
        ({}, {"block": (64, 32)}, "1024 in all"),
        ({}, {"grid": 3, "cluster": 2}, "multiple"),
        ({}, {"shared_bytes": -1}, "shared_bytes is -1"),
    ],
)
def test_bind_refuses(arguments, geometry, words):
    with pytest.raises(nk.SpecError, match=words):
        nk.bind(KERNEL, *(GOOD | arguments).values(), **{"grid": 1, "block": 1, **geometry})


@pytest.mark.parametrize("fields", [{"box": (8, 257)}, {"box": 8}, {"box": (8,), "swizzle": 16}])
def test_a_bad_tensor_map_is_refused(fields):
    with pytest.raises(nk.SpecError):
        nk.TensorMap(X, **fields)
