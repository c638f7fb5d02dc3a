"""A model as a folder that a C program can run, without Python."""
