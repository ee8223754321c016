"""Converting a model to an ONNX graph, and finding the parts of that graph that must stay in float."""

import io
import logging
import warnings
from collections.abc import Collection
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import get_input_channels
from ghostgraft.workers.inference.fusion import fuse_model
from ghostgraft.workers.jobs import InputShape

INPUT_NAME = "images"
_OUTPUT_NAME = "output0"
_OPSET = 19  # the first with a deformable convolution


class _ExpectedDistances(nn.Module):
    """Computes what the head's `dfl` does. ONNX Runtime's softmax is slow on any axis but the last."""

    def __init__(self, dfl: nn.Module) -> None:
        super().__init__()
        bin_values = dfl.get_parameter("conv.weight").flatten()
        self.coefficients = torch.stack([bin_values, torch.ones_like(bin_values)])

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits.reshape(logits.shape[0], 4, self.coefficients.shape[1], -1)
        sums = self.coefficients @ (logits - logits.amax(dim=2, keepdim=True)).exp()
        return sums[:, :, 0] / sums[:, :, 1]


@torch.no_grad()
def build_onnx_graph(model: DetectionModel, input_shape: InputShape, batch_size: int | None = 1) -> onnx.ModelProto:
    """Convert `model` to an fp32 graph that has ultralytics' NCHW input, and its output before NMS.

    Args:
        model: It is not modified.
        input_shape: The height and width of the input.
        batch_size: The number of images in the input. With None, the batch size, height and width are all dynamic,
            since stock `YOLO()` takes one dynamic axis to mean that all are.
    """
    is_dynamic = batch_size is None
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(batch_size or 2, get_input_channels(model), *input_shape, generator=generator)
    fused_model = fuse_model(model).to("cpu", memory_format=torch.contiguous_format)
    head = fused_model.model[-1]
    head.export = True
    head.format = "onnx"
    head.shape = None
    head.dynamic = is_dynamic
    if hasattr(getattr(head, "dfl", None), "conv"):
        head.dfl = _ExpectedDistances(head.dfl)
    fused_model(images)  # caches the head's grid, which then is a constant of a static graph
    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    options: dict[str, Any] = {"input_names": [INPUT_NAME], "output_names": [_OUTPUT_NAME], "opset_version": _OPSET}
    input_axes = {0: "batch", 2: "height", 3: "width"}
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter is many times faster, but does not support deformable convolutions.
        if all(
            type(module).__module__.startswith(("torch.", "ultralytics."))
            for module in fused_model.model[:-1].modules()
        ):
            if is_dynamic:
                options["dynamic_axes"] = {INPUT_NAME: input_axes, _OUTPUT_NAME: {0: "batch", 2: "anchors"}}
            buffer = io.BytesIO()
            torch.onnx.export(fused_model, (images,), buffer, dynamo=False, **options)  # type: ignore[arg-type]
            return _unshare_weights(onnx.load_from_string(buffer.getvalue()))
        dynamic_shapes = (input_axes,) if is_dynamic else None
        program = torch.onnx.export(fused_model, (images,), dynamic_shapes=dynamic_shapes, verbose=False, **options)
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    return _unshare_weights(program.model_proto)


def _unshare_weights(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Give each convolution its own weight and bias, in place.

    The exporters merge equal tensors, such as an untrained model's zero biases. ONNX Runtime runs a convolution with a
    shared bias in float, between conversions, so its INT8 latency would not be that of the trained model.
    """
    initializers = {tensor.name: tensor for tensor in graph.graph.initializer}
    for node in list(graph.graph.node):
        if node.op_type == "Identity" and node.input[0] in initializers:
            _copy_initializer(graph, initializers[node.input[0]], node.output[0])
            graph.graph.node.remove(node)
    used_names = set()
    for node in graph.graph.node:
        for index, name in enumerate(node.input):
            if node.op_type == "Conv" and name in initializers and name in used_names:
                node.input[index] = f"{node.name}.{index}"
                _copy_initializer(graph, initializers[name], node.input[index])
            used_names.add(name)
    return graph


def _copy_initializer(graph: onnx.ModelProto, tensor: onnx.TensorProto, name: str) -> None:
    copied_tensor = graph.graph.initializer.add()
    copied_tensor.CopyFrom(tensor)
    copied_tensor.name = name


def find_decoding_nodes(graph: onnx.ModelProto) -> list[str]:
    """Return the names of the nodes after the head's last convolutions. They mix pixels and probabilities."""
    network_tensors: set[str] = set()
    decoding_nodes = []
    for node in reversed(graph.graph.node):
        if node.op_type == "Conv" or not network_tensors.isdisjoint(node.output):
            network_tensors.update(node.input)
        else:
            decoding_nodes.append(node.name)
    return decoding_nodes


def find_output_convolutions(graph: onnx.ModelProto) -> list[str]:
    """Return the names of the head's last convolutions, whose outputs are decoded."""
    decoding_nodes = set(find_decoding_nodes(graph))
    network_nodes = [node for node in graph.graph.node if node.name not in decoding_nodes]
    network_inputs = {name for node in network_nodes for name in node.input}
    return [node.name for node in network_nodes if node.op_type == "Conv" and node.output[0] not in network_inputs]


def find_convolutions(graph: onnx.ModelProto, module_names: Collection[str]) -> list[str]:
    """Return the names of the nodes that the torch convolutions `module_names` were converted to."""
    weight_names = {f"{name}.weight" for name in module_names}
    return [node.name for node in graph.graph.node if node.op_type == "Conv" and node.input[1] in weight_names]
