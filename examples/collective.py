"""A GEMM made by CUTLASS's CollectiveBuilder. The first run compiles for about half a minute."""

import numpy as np

import nvrtc_kernels as nk

a, w = np.random.default_rng(0).integers(-2, 3, (2, 512, 512)).astype(np.float16)
config = nk.GemmConfig(family="collective", tile=(128, 128, 64), stages=5)
assert (nk.gemm(a, w.T, config=config) == a.astype(np.float32) @ w.T).all()
print(nk.notes(nk.GemmSpec(512, 512, 512, dtype="fp16"), config))
