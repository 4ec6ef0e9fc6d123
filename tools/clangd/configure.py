"""Writes compile_flags.txt, with which clangd reads headers/nk as NVRTC does."""

from pathlib import Path

from nvrtc_kernels.jit.toolchain import header_packages

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

FLAGS = [
    *("-xcuda", "-std=c++17", "--cuda-device-only", "--cuda-gpu-arch=sm_90a"),
    *("-nocudainc", "-nocudalib", "-Wno-pragma-once-outside-header"),
    f"-I{ROOT / 'headers'}",
    *(f"-isystem{package.folder}" for package in header_packages().values()),
    f"-isystem{HERE}",
    "-include__clang_cuda_runtime_wrapper.h",  # what NVRTC declares before every source
]

if __name__ == "__main__":
    (ROOT / "compile_flags.txt").write_text("\n".join(FLAGS) + "\n")
