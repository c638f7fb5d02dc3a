"""Passes on scheduled TIR: Layers II and III, and the lowering of the tile loop."""
