"""From a kernel variant to a cubin: needs NVRTC, and never starts the driver."""
