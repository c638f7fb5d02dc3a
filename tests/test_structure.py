"""What may import what, and who may know the target."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

from apollo_tvm.frontend.onnx.ops import FAMILIES

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "apollo_tvm"
# Each may import those before it.
LAYERS = (
    "errors registration progress runtime relay_passes mdh codegen schedule tir_passes cost plan options "
    "targets frontend build export lower measure compiler passes session onnx_backend torch_backend "
    "explaining tuning bench cli __init__ __main__"
).split()
TESTS_OF_THE_TARGET = re.compile(
    r"isinstance\([^)]*\b(Cpu|Gpu|Cuda|CudaTarget|CpuTarget)\b|kind\.name|[=!]= \"(cuda|llvm|cpu)\""
    r"|is (not )?options\.Device|machine\.gpu (is|else)|\.is_cuda\), None"
)


def imports():
    for path in (*PACKAGE.rglob("*.py"), *(ROOT / "relay_passes").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                importer = path.relative_to(ROOT).with_suffix("").parts
                yield from ((importer, tuple((prefix + name.name).split("."))) for name in node.names)


def layer(parts):
    name = parts[1] if parts[0] == "apollo_tvm" else parts[0]
    return LAYERS.index(name) if parts[0] in ("apollo_tvm", "relay_passes") else -1


def test_imports_point_down():
    assert not [(by, of) for by, of in imports() if layer(of) > layer(by) or of[0] == "devtools"]


def test_no_modules_import_each_other():
    needs = defaultdict(set)
    for by, of in imports():
        needs[by].update([of, of[:-1]])  # a name may be a module, or lie in one
    graphlib.TopologicalSorter(needs).prepare()
    assert len(needs) > 300


def test_the_runtime_names_no_compiler():
    heavy = {
        by[-1] for by, of in imports() if by[1] == "runtime" and of[0] in ("tvm", "onnx", "torch", "xgboost")
    }
    assert not heavy


def test_no_target_imports_another():
    kinds = ("cpu", "cuda")
    inner = [(by[2], of[2]) for by, of in imports() if by[1:2] == of[1:2] == ("targets",)]
    assert not [(by, of) for by, of in inner if of in kinds and by not in (of, "__init__")]


def test_few_places_ask_which_target_they_have():
    outside = (path for path in PACKAGE.rglob("*.py") if "targets" not in path.relative_to(PACKAGE).parts)
    asking = [
        line
        for path in outside
        for line in path.read_text(encoding="utf-8").splitlines()
        if TESTS_OF_THE_TARGET.search(line)
    ]
    assert len(asking) <= 4, asking


def test_an_onnx_operator_belongs_to_one_family():
    assert sum(map(len, FAMILIES)) == len({name for family in FAMILIES for name in family})
