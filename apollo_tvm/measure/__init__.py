"""Time this machine, and rival kernels on it, while compiling."""
