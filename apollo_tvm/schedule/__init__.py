"""Tile loops, as far as all targets have them alike."""
