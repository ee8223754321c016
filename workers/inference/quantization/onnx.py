"""INT8 and fp16 ONNX graphs, made with ONNX Runtime's tools."""

import logging
import tempfile
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx

from ghostgraft.workers.inference.onnx_graph import INPUT_NAME, find_decoding_nodes, find_output_convolutions
from ghostgraft.workers.inference.runtimes.onnx import import_onnxruntime

_CPU_OPTIONS: dict[str, Any] = {
    "op_types_to_quantize": [
        "Conv",
        "Relu",
        "Add",
        "Concat",
        "Split",
        "MaxPool",
        "Resize",
        "Sigmoid",
        "Mul",
        "LeakyRelu",
        "Clip",
    ],
    # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights would saturate.
    "reduce_range": True,
}
# TensorRT takes only symmetric INT8 and float biases. It fuses a convolution's output quantization by itself.
_GPU_OPTIONS: dict[str, Any] = {
    "op_types_to_quantize": ["Conv"],
    "extra_options": {
        "ActivationSymmetric": True,
        "QuantizeBias": False,
        "AddQDQPairToWeight": True,
        "OpTypesToExcludeOutputQuantization": ["Conv"],
    },
}


def quantize_onnx(
    graph: onnx.ModelProto, batches: Iterable[np.ndarray], float_nodes: Collection[str], *, for_gpu: bool
) -> onnx.ModelProto:
    """Return `graph` with INT8 QuantizeLinear and DequantizeLinear nodes. Box decoding stays in float.

    Args:
        graph: An fp32 graph.
        batches: Inputs of `graph`, on which the activations' ranges are measured.
        float_nodes: The names of convolutions that stay in float.
        for_gpu: Whether to quantize for TensorRT, and not for ONNX Runtime's CPU kernels.
    """
    import_onnxruntime()
    from onnxruntime.quantization import QuantType, quantize_static

    feeds = ({INPUT_NAME: batch} for batch in batches)
    # An integer kernel would round the boxes and logits to 8 bits.
    excluded_nodes = [*float_nodes, *find_decoding_nodes(graph), *find_output_convolutions(graph)]
    if not for_gpu:
        excluded_nodes += _find_stem_nodes(graph)
    with tempfile.TemporaryDirectory() as directory, _suppress_warnings():
        path = Path(directory) / "model.onnx"
        onnx.save(graph, path)
        quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            activation_type=QuantType.QInt8 if for_gpu else QuantType.QUInt8,
            nodes_to_exclude=excluded_nodes,
            **(_GPU_OPTIONS if for_gpu else _CPU_OPTIONS),
        )
        return onnx.load(path)


def _find_stem_nodes(graph: onnx.ModelProto) -> list[str]:
    """Return the first convolution and its ReLU. The fast integer kernels need a multiple of 4 input channels."""
    convolutions = [node for node in graph.graph.node if node.op_type == "Conv" and node.input[0] == INPUT_NAME]
    outputs = {node.output[0] for node in convolutions}
    activations = [node for node in graph.graph.node if node.op_type == "Relu" and node.input[0] in outputs]
    return [node.name for node in (*convolutions, *activations)]


def convert_to_fp16(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return `graph` in fp16. Its input, its box decoding and its output stay in fp32."""
    import_onnxruntime()
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(graph)
    with _suppress_warnings():
        model.convert_float_to_float16(
            use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=find_decoding_nodes(graph)
        )
    model.topological_sort(is_deterministic=True)
    return model.model


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The tools log advice through the root logger, which would also give that logger a handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)
