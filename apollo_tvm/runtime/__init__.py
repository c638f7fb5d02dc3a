"""Load and call a compiled model. Nothing here imports the compiler, ours or TVM's."""
