"""Each module here is a family: a subclass of `GemmKernel`, named `FAMILY`."""
