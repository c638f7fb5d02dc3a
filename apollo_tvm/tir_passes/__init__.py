"""Layers II and III, as passes on scheduled TIR."""
