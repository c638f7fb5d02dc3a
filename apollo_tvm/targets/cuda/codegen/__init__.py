"""From tile loops to CUDA."""
