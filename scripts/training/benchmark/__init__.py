"""Training throughput: eager PyTorch, Inductor and Apollo side by side."""
