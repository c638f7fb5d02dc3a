"""Tile bodies for CPUs."""
