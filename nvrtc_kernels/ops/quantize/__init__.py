"""Quantising to FP8 and back, as functions and as steps of the other operators."""
