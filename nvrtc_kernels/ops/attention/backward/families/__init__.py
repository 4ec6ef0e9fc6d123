"""The families of backward kernels. Each module here is one."""
