"""`apollo-tvm bench generate`: published decoders, one token at a time."""
