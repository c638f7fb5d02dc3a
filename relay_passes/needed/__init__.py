"""Compute only what is needed: the regions that results read, and the rows that are no padding."""
