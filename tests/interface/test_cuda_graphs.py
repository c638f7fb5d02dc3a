import pytest
from tvm import relax, tirx
from tvm.relax import op as R

from apollo_tvm.bench import workloads
from apollo_tvm.build.program import building_passes
from apollo_tvm.compiler.passes import fusion_passes
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cuda.graphs import CaptureCudaGraphs, can_replay
from relay_passes.bindings import op_name
from tests.helpers import relax_module

CUDA = target_of("cuda")


def fuse(source, layers=3):
    module, signature = to_relax(source)
    return CUDA.run(fusion_passes(CUDA, Options(layers)), module), signature


def captured(fused):
    """The module just after the capture; its kernels are not built."""
    passes = building_passes(CUDA, [CaptureCudaGraphs()])
    names = [each.info.name for each in passes]
    return CUDA.run(passes[names.index("ToNonDataflow") : names.index("CaptureCudaGraphs") + 1], fused)


def values(function):
    return {binding.var: binding.value for block in function.body.blocks for binding in block.bindings}


def launches(function):
    return [
        value for value in values(function).values() if isinstance(getattr(value, "op", 0), relax.ExternFunc)
    ]


def in_graphs(module):
    graphs = [function for name, function in module.functions_items() if "capture" in name.name_hint]
    return [launch for function in graphs for launch in launches(function)]


def origins(function, value):
    """The calls and parameters that a value stands for, through aliases and tuples."""
    value = values(function).get(value, value) if isinstance(value, relax.Var) else value
    if isinstance(value, relax.Tuple):
        return [origin for field in value.fields for origin in origins(function, field)]
    if isinstance(value, relax.TupleGetItem):
        whole = origins(function, value.tuple_value)
        return whole if len(whole) == 1 else [whole[value.index]]
    return origins(function, value) if isinstance(value, relax.Var) and value in values(function) else [value]


def is_fresh(origin):
    return op_name(origin) == "builtin.alloc_tensor"


def test_bert_leaves_out_only_the_launches_that_touch_its_inputs_or_result():
    fused, signature = fuse(workloads.bert(layers=2).to_onnx())
    assert can_replay(signature, Plan.of(fused))
    module = captured(fused)
    main = module["main"]
    inside, outside = in_graphs(module), launches(main)
    assert len(inside) + len(outside) == len(Plan.of(fused).kernels)
    assert len(inside) > len(outside)
    for launch in outside:
        touched = [origin for argument in launch.args for origin in origins(main, argument)]
        assert any(is_fresh(origin) or origin in set(main.params) for origin in touched)


def test_results_are_allocated_anew_on_every_call():
    def graph(builder, x):
        chain = [x]
        for _ in range(6):
            chain.append(builder.emit(R.nn.softmax(R.matmul(chain[-1], chain[-1]))))
        return relax.Tuple([chain[3], chain[6]])

    module = captured(fuse(relax_module(graph, (64, 64)), layers=1)[0])
    results = origins(module["main"], module["main"].body.body)
    assert in_graphs(module)
    assert [is_fresh(result) for result in results] == [True, True]


def test_a_parameter_marked_as_a_weight_is_not_fixed_in_a_graph():
    module = relax_module(lambda _, x, w: R.matmul(x, R.matmul(w, w)), (64, 64), (64, 64))
    module["main"] = module["main"].with_attr("num_input", 1)
    assert not in_graphs(captured(fuse(module, layers=1)[0]))


@pytest.mark.parametrize(
    ("graph", "shape"),
    [(lambda _, x: R.exp(x), (tirx.Var("n", "int64"), 8)), (lambda _, x: R.cumsum(x, 1), (8, 8))],
    ids=["open shape", "fallback"],
)
def test_what_a_graph_cannot_repeat_is_launched_plainly(graph, shape):
    fused, signature = fuse(relax_module(graph, shape))
    assert not can_replay(signature, Plan.of(fused))
