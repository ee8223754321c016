"""Building detectors from a model YAML with ultralytics' parser, and inserting the layers that it does not know."""

import ghostgraft.search_spaces.ultralytics_imports  # noqa: F401

# isort: split
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from ultralytics.nn import tasks
from ultralytics.nn.modules import BottleneckCSP, Conv, Detect
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import initialize_weights

from ghostgraft.environment import override_attribute
from ghostgraft.errors import InputError
from ghostgraft.search_spaces.anchor_head import AnchorDetect
from ghostgraft.search_spaces.model.graph import set_layer, trace_layers
from ghostgraft.search_spaces.model.head import build_resized_level, rebuild_class_branches
from ghostgraft.search_spaces.model.validation import (
    DRY_RUN_IMGSZ,
    UNTRAINABLE_HEAD,
    dry_run,
    get_rows,
    get_stock_module,
    has_anchor_head,
    validate_layers,
    validate_model_yaml,
)
from ghostgraft.search_spaces.options import Option
from ghostgraft.search_spaces.own_block import load_options

__all__ = ["DetectionModel"]

# Stock ultralytics gives a model the lighter head of YOLO11 only if its YAML has one of these modules.
LIGHT_HEAD_MODULES = ("C3k2", "A2C2f", "C2fCIB")
_STRIDES = (1, 2, 4, 8, 16, 32, 64, 128)


class ModelSpec(BaseModel, frozen=True):
    """Everything about a detector except its weights. Runs store it in run.json, so its field names must not change.

    In its YAML, a module such as `C3+dcn` is the stock layer with that option applied.
    """

    yaml: dict[str, Any]
    classes: tuple[str, ...]
    # ultralytics keeps a pretrained model's wider class branch when it fine-tunes, and the YAML does not record that.
    class_width: int | None = None
    block: str | None = None  # the source code of user-defined options, which `build_model` executes
    # In runs of formats 1 to 3, a pruned head has the baseline's widths unless its plan narrows them.
    keeps_head_widths: bool = False

    @classmethod
    def from_model(cls, model: DetectionModel, classes: tuple[str, ...]) -> "ModelSpec":
        """The spec of a `model` that this module built, whose outputs are named `classes`."""
        return cls(yaml=model.yaml, classes=classes, class_width=_get_class_width(model), block=model.own_block)

    @torch.no_grad()
    def build_model(self) -> DetectionModel:
        """Build the detector with random weights. Raises `InputError` if the YAML exceeds a limit or contains code."""
        model = self._build_with_class_count(len(self.classes))
        if self.class_width and self.class_width != _get_class_width(model):
            model.load(self._build_with_class_count(self.class_width), verbose=False)
        model.names = dict(enumerate(self.classes))
        model.keeps_head_widths = self.keeps_head_widths
        return model

    def _build_with_class_count(self, class_count: int) -> DetectionModel:
        yaml = validate_model_yaml({"channels": 3} | self.yaml | {"nc": class_count})
        max_stride = _validate_by_dry_run(json.dumps(yaml), self.block)
        return _build_model(yaml, self.block, max_stride)


def rebuild_model(model: DetectionModel, yaml: dict[str, Any]) -> DetectionModel:
    """Build a pruned variant of a model, with random weights.

    Args:
        model: The original, which supplies the class names and user-defined options.
        yaml: A pruned copy of `model.yaml`. It is not validated again.
    """
    pruned_model = _build_model(yaml, model.own_block, model.deepest_stride)
    pruned_model.names = model.names
    pruned_model.keeps_head_widths = model.keeps_head_widths
    return pruned_model


def guard_against_stock_training(model: DetectionModel) -> None:
    """Make `YOLO.train` fail on `model` if it would replace trained layers with new ones. Call it before saving.

    The trainer builds a model from the YAML, and copies only the weights that fit. An unknown head stops that build.
    """
    rows = get_rows(model.yaml)
    if has_anchor_head(model.yaml) or any("+" in row[2] for row in rows):  # the build already fails
        return
    with _use_safe_parser():
        stock_model = DetectionModel(deepcopy(model.yaml), ch=model.yaml["channels"], verbose=False)
    stock_model.load(model, verbose=False)
    if _get_shapes(stock_model) != _get_shapes(model):
        rows[-1][2] = UNTRAINABLE_HEAD


def _get_shapes(model: DetectionModel) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def build_layer(yaml: Mapping[str, Any], row: list[Any], input_channels: int) -> nn.Module:
    """Build a single stock layer.

    Args:
        yaml: The model YAML, which supplies the scale and the activation.
        row: The layer's `[from, repeats, module, args]`.
        input_channels: The channel count of its input.
    """
    single_layer_yaml = _convert_to_stock_yaml({**yaml, "backbone": [[-1, *row[1:]]], "head": []})
    with _use_safe_parser():
        [layer], _ = tasks.parse_model(single_layer_yaml, input_channels, False)
    return layer


def get_scale_multiples(yaml: Mapping[str, Any]) -> tuple[float, float]:
    """The factors by which ultralytics scales the repeats and the widths in a model YAML."""
    if scales := yaml.get("scales"):
        return tuple(scales[yaml.get("scale") or next(iter(scales))][:2])
    return yaml.get("depth_multiple", 1), yaml.get("width_multiple", 1)


def get_options(model: DetectionModel) -> dict[str, Option]:
    """The built-in options, and the user-defined ones of the model's spec."""
    return load_options(model.own_block)


def build_block(option: Option, layer: nn.Module) -> nn.Module:
    """Build the block with which `option` replaces `layer`, with the BatchNorm settings of the rest of the model."""
    block = option.build(layer)
    initialize_weights(block)
    return block


def apply_option(model: DetectionModel, site: int, name: str) -> None:
    """Replace a layer with an untrained block, in place. Where possible, stock ultralytics can still build the YAML.

    Args:
        model: The model, whose `yaml` is updated too.
        site: The layer's index.
        name: The option's name.
    """
    option = get_options(model)[name]
    layer = model.model[site]
    rows = get_rows(model.yaml)
    row = rows[site]
    if not option.fits(layer):  # the resulting YAML could not be built
        raise InputError(f"{name} does not fit layer {site} after the plan's pruning.")
    # Renaming the module of the only such row would change the head that the YAML builds.
    light_head_sites = [index for index, other in enumerate(rows) if get_stock_module(other) in LIGHT_HEAD_MODULES]
    must_keep_module = "+" in row[2] or light_head_sites == [site]
    stock_row = None if must_keep_module else option.get_stock_row(layer, row[3])
    row[2:] = stock_row or (f"{row[2]}+{name}", row[3])
    set_layer(model, site, build_block(option, layer))


@contextmanager
def _use_safe_parser() -> Iterator[None]:
    """Without safe mode, ultralytics evaluates `activation:` as Python.

    Its parser also stores that activation in `Conv.default_act`, where a failed build would leave it.
    """
    with override_attribute(tasks, "SAFE_LOAD", True), override_attribute(Conv, "default_act", Conv.default_act):
        yield


@_use_safe_parser()
@torch.no_grad()
def _build_model(yaml: dict[str, Any], block_code: str | None, max_stride: int) -> DetectionModel:
    model = DetectionModel(_convert_to_stock_yaml(yaml), ch=yaml["channels"], verbose=False)
    model.yaml = yaml
    model.own_block = block_code
    model.deepest_stride = max_stride
    if any(stride not in _STRIDES for stride in model.stride.tolist()):
        raise InputError(f"its head's strides, {model.stride.tolist()}, must be powers of 2")
    _apply_extensions(model, yaml, get_options(model))
    initialize_weights(model)
    model.model[-1].bias_init()
    return model


@lru_cache(maxsize=64)
def _validate_by_dry_run(yaml_json: str, block_code: str | None) -> int:
    """Build and run a model on the meta device, to reject it if it exceeds a limit. Returns its maximum stride."""
    yaml = json.loads(yaml_json)
    options = load_options(block_code)
    channels = yaml["channels"]
    with _use_safe_parser(), dry_run():
        layers, _ = tasks.parse_model(_convert_to_stock_yaml(yaml), channels, verbose=False)
        model = SimpleNamespace(model=layers)
        validate_layers(layers)  # a real build allocates the stock layers too, before it replaces them
        _apply_extensions(model, yaml, options)
        validate_layers(layers)
        layers.eval()
        layers[-1].training = True  # skips decoding, which needs values
        images = torch.empty(1, channels, DRY_RUN_IMGSZ, DRY_RUN_IMGSZ)
        outputs = [output for _, output in trace_layers(model, images)]
    min_side = min(output.shape[-1] for output in outputs if isinstance(output, Tensor))
    if min_side * _STRIDES[-1] < DRY_RUN_IMGSZ:
        raise InputError(f"its strides go beyond {_STRIDES[-1]}, which is the limit")
    return next(stride for stride in _STRIDES if min_side * stride >= DRY_RUN_IMGSZ)


def _convert_to_stock_yaml(yaml: dict[str, Any]) -> dict[str, Any]:
    """A copy that ultralytics can parse, with the stock layers that `_apply_extensions` then replaces."""
    stock_yaml = deepcopy(yaml)
    for row in get_rows(stock_yaml):
        row[2] = get_stock_module(row)
    if has_anchor_head(stock_yaml):
        get_rows(stock_yaml)[-1][3] = ["nc"]
    return stock_yaml


def _apply_extensions(model: DetectionModel, yaml: dict[str, Any], options: Mapping[str, Option]) -> None:
    """Apply the parts of `yaml` that ultralytics does not understand to the model that it built."""
    for site, row in enumerate(get_rows(yaml)):
        for name in row[2].split("+")[1:]:
            if name not in options:
                raise InputError(f"layer {site} is the block {name!r}, so give the file that defines it as --block")
            if not options[name].fits(model.model[site]):
                raise InputError(f"{name} does not fit layer {site}")
            set_layer(model, site, build_block(options[name], model.model[site]))
    for stage in [module for module in model.model.modules() if isinstance(module, BottleneckCSP)]:
        _configure_csp_stage(stage, yaml)
    _configure_head(model, yaml)


def _configure_csp_stage(stage: Any, yaml: Mapping[str, Any]) -> None:
    """In classic YOLOv5 each bottleneck starts with a 1x1 convolution, and before 6.0 the stage ends in LeakyReLU."""
    if activation := yaml.get("csp_activation"):
        stage.act = tasks._SafeLoad.activation(activation)
    if yaml.get("pointwise_csp"):
        for unit in stage.m:
            unit.cv1 = Conv(unit.cv1.conv.in_channels, unit.cv1.conv.out_channels, 1, act=unit.cv1.act)


def _configure_head(model: DetectionModel, yaml: Mapping[str, Any]) -> None:
    head = model.model[-1]
    input_channels = [branch[0].conv.in_channels for branch in head.cv2]
    if "depthwise_head" in yaml:
        rebuild_class_branches(head, input_channels, depthwise=yaml["depthwise_head"])
    for level, widths in enumerate(yaml.get("head_widths", [])):
        for name, branch in build_resized_level(head, level, input_channels[level], widths).items():
            getattr(head, name)[level] = branch
    if has_anchor_head(yaml):
        anchor_head = AnchorDetect(head.nc, yaml["anchors"], input_channels, head.stride)
        anchor_head.single_class_score = yaml.get("single_class_score", False)
        set_layer(model, head.i, anchor_head)


def _get_class_width(model: DetectionModel) -> int | None:
    head = model.model[-1]
    if type(head) is Detect and "head_widths" not in model.yaml:
        return head.cv3[0][-1].in_channels
    return None
