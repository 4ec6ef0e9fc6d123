"""Masks, scores and epilogues as typed trees, which print as C++ and evaluate in NumPy."""
