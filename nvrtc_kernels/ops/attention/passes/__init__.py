"""The small kernels that run before or after an attention kernel."""
