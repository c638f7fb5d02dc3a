"""Apollo's operator fusion for Apache TVM. The public surface is listed in docs/api.md."""

from apollo_tvm.compiler import compile
from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.mdh.custom import md_hom
from apollo_tvm.model import Model, load
from apollo_tvm.passes import pipeline
from apollo_tvm.plan.report import Plan

__all__ = ["InputError", "Model", "ModelError", "Plan", "compile", "load", "md_hom", "pipeline"]
