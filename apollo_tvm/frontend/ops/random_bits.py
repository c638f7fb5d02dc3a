"""The constants of the hash that makes random numbers, in our kernels and in PyTorch alike."""

KEYS = 2
MIXER = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))  # xor-shift, then multiply: Chris Wellons's lowbias32
RANDOM_BITS = {"float32": 24, "float16": 11, "bfloat16": 8}  # more would round up to 1
