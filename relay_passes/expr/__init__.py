"""Index and scalar expressions: the language in which primitives and MDHs are written.

TVM's own expressions are trees, and its simplifier treats floats as reals. These are
shared DAGs whose indices are simplified exactly and whose floats are left alone.
"""
