"""Lists a spec's candidates, builds some in parallel, and stores the fastest for later calls."""

import nvrtc_kernels as nk

spec = nk.GemmSpec(m=96, n=4096, k=1024, dtype="bf16")
configs = [
    config
    for config in nk.candidates(spec, max_workspace_bytes=0)
    if config.family != "collective"  # those take half a minute each to build
]
for config in configs:
    print(config.tile, config.cluster, nk.notes(spec, config))

nk.build(spec, config=configs, jobs=4)
print(nk.autotune(spec, configs))
