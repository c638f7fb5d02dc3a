"""From scheduled kernels to machine code, and the cache that keeps it."""
