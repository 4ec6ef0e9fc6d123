"""The gradient rule of a GEMM with any epilogue, for every framework."""
