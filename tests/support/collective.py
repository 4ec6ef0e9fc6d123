"""The `collective` kernels that the tests build."""

import nvrtc_kernels as nk
from nvrtc_kernels.testbed.suite import COLLECTIVE_CONFIGS

TOUR = [({"dtype": "fp16", "layout_d": "col"}, config) for config in COLLECTIVE_CONFIGS]
PER_TENSOR = {"dtype": "e4m3", "scale_a": "tensor", "scale_b": "tensor"}
OTHERS = [
    (PER_TENSOR, nk.GemmConfig(family="collective")),
    (PER_TENSOR, nk.GemmConfig(schedule="cooperative")),
    ({**PER_TENSOR, "dtype_b": "e5m2", "precision": "fast"}, nk.GemmConfig(schedule="pingpong")),
    ({}, nk.GemmConfig(schedule="cooperative")),
    ({}, nk.GemmConfig(schedule="pingpong")),
    (
        {"layout_a": "col", "layout_b": "row", "out_dtype": "fp32"},
        nk.GemmConfig(schedule="warp_specialized", tile=(64, 192, 128), cluster=(2, 2), stages=2),
    ),
    ({"layout_b": "row"}, nk.GemmConfig(family="collective", tile=(64, 64, 64), cluster=(1, 2))),
    ({}, nk.GemmConfig(schedule="pingpong", tile=(64, 64, 64), cluster=(4, 2))),
    (
        {"layout_a": "col", "out_dtype": "fp16"},
        nk.GemmConfig(schedule="cooperative", epilogue_schedule="no_smem", tile=(256, 64, 64)),
    ),
]
