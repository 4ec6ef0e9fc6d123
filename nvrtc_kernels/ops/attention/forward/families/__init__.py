"""Each module here is a family: a subclass of `AttentionKernel`, named `FAMILY`."""
