"""`python -m nvrtc_kernels` is the `nvrtc-kernels` command."""

from nvrtc_kernels.cli import main

main()
