"""Compile random graphs, compare them with float64, and shrink each failure to a small ONNX file."""
