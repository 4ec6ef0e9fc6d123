"""Races our kernels against their peers. PyTorch supplies the peers, and is imported on request."""
