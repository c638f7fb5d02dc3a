"""Dependent reductions over a computed matrix, as one sweep that never stores the matrix."""
