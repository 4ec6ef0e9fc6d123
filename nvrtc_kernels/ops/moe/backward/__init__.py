"""The gradients of a mixture of experts."""
