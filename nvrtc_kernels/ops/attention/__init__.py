"""Fused attention, forward."""
