"""Check and time apollo-tvm beside stock TVM and other engines."""
