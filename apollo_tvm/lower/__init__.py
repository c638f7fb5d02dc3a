"""From planned tile loops, scatters, scans and loops to kernels, and the calls that launch them."""
