"""Facts about portable kernels that the operators share. The headers assert what they rely on."""

from nvrtc_kernels.core.dtypes import BF16, E4M3, E5M2, FP16, FP32, FP64, INT8, DType

WARP_THREADS = 32

_ATOMS = {
    FP16: "SM80_16x8x16_F32F16F16F32_TN",
    BF16: "SM80_16x8x16_F32BF16BF16F32_TN",
    FP32: "SM80_16x8x8_F32TF32TF32F32_TN",
    FP64: "SM80_8x8x4_F64F64F64F64_TN",
    INT8: "SM80_16x8x32_S32S8S8S32_TN",
}


def atom(a: DType, b: DType) -> str:
    """CUTLASS's name for an mma.sync. The header that holds it is named for its first word."""
    if a in (E4M3, E5M2):
        return f"SM89_16x8x32_F32{a.name.upper()}{b.name.upper()}F32_TN"
    return _ATOMS[a]
