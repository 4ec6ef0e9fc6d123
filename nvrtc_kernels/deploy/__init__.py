"""Builds a program's kernels before it is deployed."""
