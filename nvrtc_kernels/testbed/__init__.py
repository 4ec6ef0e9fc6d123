"""Checks results against host references, and times kernels."""
