"""Converting a checkpoint of the classic YOLOv5 repository.

Its layers are those of ultralytics under another module path, except for the head and the bottlenecks' first kernel.
"""

from typing import Any

import torch

from ghostgraft.errors import InputError
from ghostgraft.search_spaces.checkpoints.pickle_stubs import PickleStub
from ghostgraft.search_spaces.checkpoints.reader import CheckpointReader
from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.validation import ANCHOR_ARGS, MAX_LAYERS, get_rows

_MAX_ANCHORS_PER_LEVEL = 100
_BOTTLENECK_DEFAULTS = [True, 1]  # after its width: shortcut and groups
# Other repositories copied YOLOv5's module paths. These layers identify them.
_FORK_LAYERS = {
    "YOLOv7": {"IDetect", "IAuxDetect", "IKeypoint", "IBin", "MP", "SP", "SPPCSPC", "ReOrg"},
    "original YOLOv9": {"DDetect", "DualDetect", "DualDDetect", "TripleDetect", "TripleDDetect", "RepNCSPELAN4"},
}


def is_classic(saved: PickleStub) -> bool:
    """Whether the class of the pickled model `saved` is from the YOLOv5 repository's `models` package."""
    return saved.origin.removeprefix("yolov5.").startswith("models.")


def validate_repository(saved: PickleStub) -> None:
    """Raise `InputError` if the saved model comes from an unsupported fork of YOLOv5."""
    layer_kinds = {layer.kind for layer in saved.get_submodule("model").children.values()}
    for repository, kinds in _FORK_LAYERS.items():
        if fork_kinds := layer_kinds & kinds:
            raise InputError(
                f"it has the layer {min(fork_kinds)} of the {repository} repository, whose models are not supported"
            )


def convert_yaml(reader: CheckpointReader, saved: PickleStub) -> dict[str, Any]:
    """Return the YAML of the pickled model `saved`, with the anchors of its head, which `reader` loads.

    Training may have refitted the anchors, or the saved YAML may have only their count.
    """
    yaml = dict(saved.state["yaml"])
    head = saved.get_submodule("model", -1)
    if head.kind != "Detect":  # `validate_model_yaml` gives the reason
        return yaml
    if "anchors" not in head.buffers:
        raise InputError("its head has no anchors, so it comes from a modified copy of the YOLOv5 repository")
    *neck, head_row = yaml["head"]
    yaml["head"] = [*neck, [*head_row[:3], ANCHOR_ARGS]]
    yaml["anchors"] = _read_anchors(reader, head)
    if head.state["nc"] == 1:
        yaml["single_class_score"] = True
    return yaml


def convert_bottlenecks(yaml: dict[str, Any]) -> None:
    """Modify the model `yaml` in place, so that its bottlenecks have the kernel sizes of YOLOv5.

    Outside C3, a bottleneck starts with a 3x3 convolution in ultralytics, and with a 1x1 in YOLOv5.
    """
    for _, _, module, args in get_rows(yaml):
        if module == "BottleneckCSP":
            yaml["pointwise_csp"] = True
        elif module == "Bottleneck":
            args += _BOTTLENECK_DEFAULTS[len(args) - 1 :]
            args.insert(3, [1, 3])


def _read_anchors(reader: CheckpointReader, head: PickleStub) -> list[list[float]]:
    """In pixels. Releases before 6.0 decode with the buffer `anchor_grid`, and later ones with `anchors` * stride."""
    level_count = head.state["nl"]
    anchor_count = head.state["na"]
    buffers = head.buffers
    if not (0 < level_count <= MAX_LAYERS and 0 < anchor_count <= _MAX_ANCHORS_PER_LEVEL):
        raise InputError(f"its head needs from 1 to {_MAX_ANCHORS_PER_LEVEL} anchors on each level")
    if "anchor_grid" in buffers:
        shape = torch.Size([level_count, 1, anchor_count, 1, 1, 2])
        return reader.read_tensor(buffers["anchor_grid"], shape, "anchor_grid").flatten(1).tolist()
    anchors = reader.read_tensor(buffers["anchors"], torch.Size([level_count, anchor_count, 2]), "anchors")
    strides = reader.read_tensor(head.state["stride"], torch.Size([level_count]), "stride")
    return (anchors.float().flatten(1) * strides.float()[:, None]).tolist()


def load_weights(reader: CheckpointReader, saved: PickleStub, model: DetectionModel) -> None:
    """Copy the weights of the `saved` model from `reader` into `model`, which was built from the converted YAML."""
    saved_layers = list(saved.get_submodule("model").children.values())
    if len(saved_layers) != len(model.model):
        raise InputError(f"it has {len(saved_layers)} layers, but its own YAML describes {len(model.model)}")
    *layers, head = model.model
    for index, layer in enumerate(layers):
        reader.load_weights(layer, saved_layers[index], f"model.{index}")
    head_children = set(saved_layers[-1].children)
    if head_children != {"m"}:
        raise InputError(f"its head has the modules {sorted(head_children)[:10]}, where YOLOv5's has only 'm'")
    reader.load_weights(head.m, saved_layers[-1].get_submodule("m"), f"model.{head.i}.m")
