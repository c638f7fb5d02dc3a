"""A folder that checks and times saved models on a GPU machine that has PyTorch, but no TVM.

`pack` runs here. The other modules travel in the folder, so they import neither tvm nor onnx.
"""
