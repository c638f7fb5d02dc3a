"""Calling a compiled model."""
