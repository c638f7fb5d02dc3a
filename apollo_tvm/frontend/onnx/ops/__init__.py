"""Our converters for ONNX's operators, by family. What none of them takes goes to TVM's."""

from apollo_tvm.frontend.onnx.ops.attention import ATTENTION
from apollo_tvm.frontend.onnx.ops.blockwise import BLOCKWISE
from apollo_tvm.frontend.onnx.ops.contrib import CONTRIB
from apollo_tvm.frontend.onnx.ops.control import CONTROL
from apollo_tvm.frontend.onnx.ops.creation import CREATION
from apollo_tvm.frontend.onnx.ops.decoding import DECODING
from apollo_tvm.frontend.onnx.ops.elementwise import ELEMENTWISE
from apollo_tvm.frontend.onnx.ops.indexing import INDEXING
from apollo_tvm.frontend.onnx.ops.norms import NORMS
from apollo_tvm.frontend.onnx.ops.pooling import POOLING
from apollo_tvm.frontend.onnx.ops.products import PRODUCTS
from apollo_tvm.frontend.onnx.ops.quantized import QUANTIZED, QUANTIZED_CONTRIB
from apollo_tvm.frontend.onnx.ops.random import RANDOM
from apollo_tvm.frontend.onnx.ops.recurrent import RECURRENT, RECURRENT_CONTRIB
from apollo_tvm.frontend.onnx.ops.reductions import REDUCTIONS
from apollo_tvm.frontend.onnx.ops.resize import RESIZE
from apollo_tvm.frontend.onnx.ops.shaping import SHAPING
from apollo_tvm.frontend.onnx.ops.signals import SIGNALS
from apollo_tvm.frontend.onnx.ops.suppression import SUPPRESSION
from apollo_tvm.frontend.onnx.ops.vision import VISION

FAMILIES = (
    CONTROL,
    CREATION,
    ELEMENTWISE,
    INDEXING,
    NORMS,
    POOLING,
    PRODUCTS,
    QUANTIZED,
    RANDOM,
    RECURRENT,
    REDUCTIONS,
    RESIZE,
    SHAPING,
    SIGNALS,
    SUPPRESSION,
    VISION,
)
CONVERTERS = {name: converter for family in FAMILIES for name, converter in family.items()}
MICROSOFT = {**ATTENTION, **BLOCKWISE, **CONTRIB, **DECODING, **QUANTIZED_CONTRIB, **RECURRENT_CONTRIB}
"""Those of the domain com.microsoft. ONNX Runtime keeps one of them in ONNX's own domain."""
CONVERTERS["SimplifiedLayerNormalization"] = MICROSOFT["SimplifiedLayerNormalization"]
