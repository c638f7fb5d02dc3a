"""Operators that several front ends need, each written once."""
