"""Validating a model YAML. A server builds untrusted files, so they are checked before any memory is allocated."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from ghostgraft.errors import InputError
from ghostgraft.search_spaces.model_names import MAX_CLASSES, NOT_A_DETECTOR_REASON
from ghostgraft.yaml_io import flatten_values

# Each limit is well above what ultralytics' largest detectors need.
MAX_LAYERS = 200
MAX_REPEATS = 500
MAX_NUMBER = 16_384
MAX_POOL_SIZE = 31
MAX_PARAMS = 300_000_000
DRY_RUN_IMGSZ = 640  # the next three limits are for one image of this size
MAX_OPERATIONS = 20_000
MAX_COMPUTED_VALUES = 2_000_000_000
MAX_GFLOPS = 2000

ANCHOR_ARGS = ["nc", "anchors"]  # the arguments of the head in a classic YOLOv5 YAML
# The name of the head in an export that stock training would damage. The trainer shows it in a KeyError.
UNTRAINABLE_HEAD = "Detect: YOLO.train would reset trained layers of this model. Use `ghostgraft finetune`."

MODULES = frozenset(
    """A2C2f AConv ADown AIFI Bottleneck BottleneckCSP C1 C2 C2PSA C2f C2fCIB C2fPSA C3 C3Ghost C3TR C3k2 C3x CBFuse
    CBLinear Concat Conv ConvTranspose DWConv DWConvTranspose2d Detect ELAN1 Focus GhostBottleneck GhostConv HGBlock
    HGStem PSA RepC3 RepNCSPELAN4 ResNetLayer SCDown SPP SPPELAN SPPF nn.BatchNorm2d nn.ConvTranspose2d nn.Identity
    nn.MaxPool2d nn.Upsample nn.ZeroPad2d""".split()  # noqa: SIM905
)
_ACTIVATIONS = ("ELU", "GELU", "Hardswish", "LeakyReLU", "Mish", "ReLU", "ReLU6", "SELU", "SiLU", "Tanh")
# For each, the constructor arguments that change its outputs.
ACTIVATION_ARGUMENTS: dict[str, tuple[str, ...]] = dict.fromkeys(_ACTIVATIONS, ()) | {
    "ELU": ("alpha",),
    "GELU": ("approximate",),
    "LeakyReLU": ("negative_slope",),
}
_ACTIVATION = re.compile(rf"(torch\.)?nn\.({'|'.join(_ACTIVATIONS)})\([\w.,=' -]*\)")
# ultralytics evaluates any other string among a layer's arguments, or resolves it to one of its local variables.
_ALLOWED_STRING_ARGS = ("nc", "anchors", "None", "True", "False", "nearest", "nearest-exact", "bilinear", "bicubic")
_MAX_ARGS = 8  # further arguments would reach the `device` parameter of torch's layers
_MAX_STRING_LENGTH = 100
_STOCK_KEYS = (
    "nc",
    "channels",
    "scale",
    "scales",
    "depth_multiple",
    "width_multiple",
    "activation",
    "end2end",
    "reg_max",
)
_FLAG_KEYS = ("depthwise_head", "pointwise_csp", "single_class_score")
_EXTENSION_KEYS = ("anchors", "head_widths", "csp_activation", *_FLAG_KEYS)  # ultralytics ignores these
_UNSUPPORTED_HEADS = {
    "v10Detect": "YOLOv10",
    "RTDETRDecoder": "RT-DETR",
    "WorldDetect": "YOLO-World",
    "YOLOEDetect": "YOLOE",
}
_OTHER_TASK_HEAD = re.compile(r"Segment|Pose|OBB|Classify|Depth")


def get_rows(yaml: Mapping[str, Any]) -> list[list[Any]]:
    """Return each layer's `[from, repeats, module, args]` in the model `yaml`, backbone first."""
    return yaml["backbone"] + yaml["head"]


def get_stock_module(row: list[Any]) -> str:
    """A row's module without the options applied to it: `C3` for `C3+dcn`."""
    return row[2].partition("+")[0]


def has_anchor_head(yaml: Mapping[str, Any]) -> bool:
    return get_rows(yaml)[-1][3] == ANCHOR_ARGS


def validate_model_yaml(yaml: Any) -> dict[str, Any]:
    """Return a deep copy of the network's keys in the parsed `yaml`, with aliases expanded, or raise `InputError`."""
    if not isinstance(yaml, dict) or not all(isinstance(yaml.get(key), list) for key in ("backbone", "head")):
        raise InputError("a model YAML has a `backbone` and a `head`, each a list of layers")
    yaml = {key: yaml[key] for key in (*_STOCK_KEYS, *_EXTENSION_KEYS, "backbone", "head") if key in yaml}
    for value in flatten_values(yaml):
        _validate_value(value)
    rows = get_rows(yaml)
    if not 2 <= len(rows) <= MAX_LAYERS:
        raise InputError(f"it has {len(rows)} layers, and must have from 2 to {MAX_LAYERS}")
    for index, row in enumerate(rows):
        if not isinstance(row, list) or [type(item) for item in row[1:]] != [int, str, list]:
            raise InputError(f"layer {index} is not of the form [from, repeats, module, [arguments]]")
    if rows[-1][2] == UNTRAINABLE_HEAD:
        rows[-1] = [*rows[-1][:2], "Detect", rows[-1][3]]
        yaml["head"] = rows[len(yaml["backbone"]) :]
    head_sources, _, head_module, _ = rows[-1]
    _validate_head(head_module)
    for index, row in enumerate(rows):
        _validate_row(index, row)
    _validate_settings(yaml)
    if has_anchor_head(yaml):
        _validate_anchors(yaml.get("anchors"), len(head_sources))
    if "head_widths" in yaml:
        _validate_head_widths(yaml["head_widths"], len(head_sources))
    return json.loads(json.dumps(yaml))


def _validate_value(value: Any) -> None:
    if not isinstance(value, dict | list | tuple | str | int | float | None):
        raise InputError(f"it holds a {type(value).__name__}, which means nothing in a model")
    if isinstance(value, str) and len(value) > _MAX_STRING_LENGTH:
        raise InputError(f"it holds a text of {len(value):,} characters, and the limit is {_MAX_STRING_LENGTH}")
    if isinstance(value, int | float) and not abs(value) <= MAX_NUMBER:
        raise InputError(f"it holds the number {value}, and the limit is {MAX_NUMBER:,}")


def _validate_head(module: str) -> None:
    if family := _UNSUPPORTED_HEADS.get(module):
        raise InputError(f"it is of the {family} family, whose head {module} is not supported")
    if _OTHER_TASK_HEAD.search(module):
        raise InputError(NOT_A_DETECTOR_REASON)
    if module != "Detect":
        raise InputError(f"its last layer is {module!r}, and only the head Detect is supported")


def _validate_row(index: int, row: list[Any]) -> None:
    _, _, module, args = row
    if get_stock_module(row) not in MODULES:
        raise InputError(f"layer {index} is a {module!r}, which is not one of ultralytics' own layers for detectors")
    if len(args) > _MAX_ARGS:
        raise InputError(f"layer {index} has {len(args)} arguments, and the limit is {_MAX_ARGS}")
    for value in flatten_values(args):
        if isinstance(value, str) and value not in _ALLOWED_STRING_ARGS:
            allowed = ", ".join(_ALLOWED_STRING_ARGS)
            raise InputError(f"layer {index} has the argument {value!r}. Besides numbers, it can have: {allowed}")


def _validate_settings(yaml: Mapping[str, Any]) -> None:
    class_count = yaml.get("nc", 1)
    if type(class_count) is not int or not 1 <= class_count <= MAX_CLASSES:
        raise InputError(f"nc is {class_count!r}, and must be from 1 to {MAX_CLASSES:,}")
    channels = yaml.get("channels", 3)
    if type(channels) is not int or channels not in (1, 3):
        raise InputError(f"it takes images of {channels!r} channels, and only 1 and 3 are supported")
    for key in ("activation", "csp_activation"):
        if yaml.get(key) and not _ACTIVATION.fullmatch(str(yaml[key])):
            raise InputError(f"its {key} must be like nn.ReLU(), and one of: {', '.join(_ACTIVATIONS)}")
    for key in _FLAG_KEYS:
        if not isinstance(yaml.get(key, False), bool):
            raise InputError(f"{key} is {yaml[key]!r}, and must be true or false")
    scales = yaml.get("scales") or {}
    depth_multiple = max([yaml.get("depth_multiple", 1), *(scale[0] for scale in scales.values())])
    repeats = sum(max(row[1], 1) for row in get_rows(yaml)) * max(depth_multiple, 1)
    if repeats > MAX_REPEATS:
        raise InputError(f"its layers are repeated {repeats:,.0f} times in all, and the limit is {MAX_REPEATS}")


def _validate_anchors(anchors: Any, level_count: int) -> None:
    sizes = np.array(anchors if isinstance(anchors, list) else [], float)
    has_valid_shape = sizes.ndim == 2 and len(sizes) == level_count and sizes.size > 0 and len(sizes[0]) % 2 == 0
    if not has_valid_shape or not (sizes > 0).all():
        raise InputError(
            f"`anchors` needs a row of widths and heights above 0 for each of the head's {level_count} levels"
        )


def _validate_head_widths(widths: Any, level_count: int) -> None:
    has_valid_shape = np.shape(widths) == (level_count, 2)
    if not has_valid_shape or not all(type(width) is int and width > 0 for pair in widths for width in pair):
        raise InputError(
            f"`head_widths` needs a box width and a class width for each of the head's {level_count} levels"
        )


@contextmanager
def dry_run() -> Iterator[None]:
    """Create tensors on the meta device, and raise `InputError` if the work on them exceeds a limit."""
    with torch.no_grad(), torch.device("meta"), FlopCounterMode(display=False) as counter, _OperationLimiter():
        yield
    gflops = counter.get_total_flops() / 1e9
    if gflops > MAX_GFLOPS:
        raise InputError(f"it takes {gflops:,.0f} GFLOPs at {DRY_RUN_IMGSZ} px, and the limit is {MAX_GFLOPS:,}")


def validate_layers(layers: nn.Module) -> None:
    """Raise `InputError` if the built `layers` exceed `MAX_PARAMS` or `MAX_POOL_SIZE`."""
    parameter_count = sum(parameter.numel() for parameter in layers.parameters())
    if parameter_count > MAX_PARAMS:
        raise InputError(f"it has {parameter_count:,} parameters, and the limit is {MAX_PARAMS:,}")
    for module in layers.modules():
        if isinstance(module, nn.MaxPool2d) and np.max(module.kernel_size) > MAX_POOL_SIZE:
            raise InputError(f"it pools over {module.kernel_size} pixels, and the limit is {MAX_POOL_SIZE}")


class _OperationLimiter(TorchDispatchMode):
    operation_count = 0
    computed_values = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.operation_count += 1
        # An operation with no input tensor creates a weight, and `validate_layers` counts those.
        if _count_elements(args) and not (function.is_view or function._schema.is_mutable):
            self.computed_values += _count_elements(result)
        if self.operation_count > MAX_OPERATIONS:
            raise InputError(f"it is too deep: it takes more than {MAX_OPERATIONS:,} operations to build and run")
        if self.computed_values > MAX_COMPUTED_VALUES:
            raise InputError(
                f"it computes more than {MAX_COMPUTED_VALUES:,} values at {DRY_RUN_IMGSZ} px, which is the limit"
            )
        return result


def _count_elements(nested_tensors: Any) -> int:
    return sum(value.numel() for value in flatten_values(nested_tensors) if isinstance(value, Tensor))
