"""Find out whether `SessionOptions` replace any of a model's weights. They have no method that tells."""

from __future__ import annotations

from typing import Any

import numpy as np

from apollo_tvm.session import peer

_MARK, _INPUT, _OUTPUT = 77, "apollo-tvm probe in", "apollo-tvm probe out"


def probe_of(model: Any) -> bytes:
    """A model that returns a mark for each name under which this `onnx.ModelProto` has a weight."""
    from onnx import TensorProto, helper

    from apollo_tvm.frontend.onnx.functions import all_nodes, subgraphs

    nodes = list(all_nodes(model.graph.node))
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    names = {each.name for graph in graphs for each in graph.initializer}
    names |= {node.output[0] for node in nodes if node.op_type == "Constant"}
    marks = [helper.make_tensor(name, TensorProto.INT16, [1], [_MARK]) for name in sorted(names)]
    # With an input among its operands, the node is not folded before the options apply.
    ends = [helper.make_tensor_value_info(name, TensorProto.INT16, [None]) for name in (_INPUT, _OUTPUT)]
    node = helper.make_node("Concat", [_INPUT, *sorted(names)], [_OUTPUT], axis=0)
    graph = helper.make_graph([node], "probe", ends[:1], ends[1:], marks)
    probe = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(probe.SerializeToString())


def replaces_weights(probe: bytes, sess_options: Any) -> bool:
    path, level = sess_options.optimized_model_filepath, sess_options.log_severity_level
    sess_options.optimized_model_filepath, sess_options.log_severity_level = "", 4
    try:
        session = peer.originals().InferenceSession(probe, sess_options, [peer.CPU], enable_fallback=False)
        (marks,) = session.run(None, {_INPUT: np.zeros(0, np.int16)}, _quiet())
        return not (marks == _MARK).all()
    except Exception:  # a weight of another type or shape; ONNX Runtime's errors have no common base
        return True
    finally:
        sess_options.optimized_model_filepath, sess_options.log_severity_level = path, level


def _quiet() -> Any:
    options = peer.originals().C.RunOptions()
    options.log_severity_level = 4
    return options
