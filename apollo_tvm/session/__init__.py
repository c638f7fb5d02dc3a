"""ONNX Runtime's `InferenceSession`, answered by our kernels once they are compiled and checked."""
