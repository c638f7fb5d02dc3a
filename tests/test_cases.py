"""The graphs in cases/ each hold a fault that fusion compilers are known to have."""

import pytest

import apollo_tvm
from devtools.case_graphs import CASES, check_case
from devtools.fuzz.trial import older_cpu


@pytest.mark.parametrize(("layers", "cpu"), [(3, "host"), (1, "haswell")])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case_matches_float64(path, layers, cpu):
    check_case(path, lambda model: apollo_tvm.compile(model, layers=layers, target=older_cpu(cpu)))
