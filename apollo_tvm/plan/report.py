"""Pickled plans name their classes by this module."""

from apollo_tvm.runtime.plan import Boundary, Kernel, Operator, Plan, StageReport

__all__ = ["Boundary", "Kernel", "Operator", "Plan", "StageReport"]
