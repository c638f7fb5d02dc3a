"""A folder that checks and times built modules on a GPU machine that has PyTorch and nvcc, but no TVM.

`pack` runs here. The other modules travel in the folder, so they import neither tvm nor onnx.
"""
