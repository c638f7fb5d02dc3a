"""How large a model may be. All of these lie well above what real models need."""

MAX_NODES = 100_000
MAX_RANK = 32
MAX_ELEMENTS = 1 << 48  # of one tensor, so that no count of bytes overflows

# A constant past one of these is not folded, but computed when the model runs.
FOLDED_GROWTH = 1 << 16  # elements that a folded constant may have beyond its operands
FOLDED_ITERATIONS = 1 << 22  # of a reduction, which NumPy holds in memory all at once
FOLDED_ELEMENTS = 1 << 23  # of all folded constants together, and besides:
FOLDS_PER_WEIGHT = 8  # times the elements of the weights that they are made from
FOLDED_PRODUCTS = 1 << 31
"""In one matmul of constants, which takes NumPy about a tenth of a second."""
