"""Rebuilding the detector in a checkpoint, whichever release saved it.

Workers get a `ModelSpec` and weights, never the pickle. So whatever the saved layers have and the saved YAML omits is
written into the YAML, which must then build exactly the saved model.
"""

from dataclasses import dataclass
from typing import Any

from ghostgraft.errors import InputError
from ghostgraft.search_spaces.checkpoints import classic
from ghostgraft.search_spaces.checkpoints.file_format import CHECKPOINT_HINT
from ghostgraft.search_spaces.checkpoints.pickle_stubs import PickleStub
from ghostgraft.search_spaces.checkpoints.reader import CheckpointReader
from ghostgraft.search_spaces.checkpoints.train_args import TrainingSettings, parse_classic_train_args, parse_train_args
from ghostgraft.search_spaces.model.builder import LIGHT_HEAD_MODULES, DetectionModel, ModelSpec
from ghostgraft.search_spaces.model.validation import (
    ACTIVATION_ARGUMENTS,
    get_rows,
    get_stock_module,
    validate_model_yaml,
)
from ghostgraft.search_spaces.model_names import NOT_A_DETECTOR_REASON

_SPPF_DEFAULTS = [5, 3, False]  # after its width: the kernel, the number of pools, and the shortcut
_MAX_CLASS_NAME_LENGTH = 500
_SINGLE_CLASS_NAME = "item"


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    model: DetectionModel
    training: TrainingSettings
    preprocess: str


def read_checkpoint(reader: CheckpointReader, block_code: str | None) -> Checkpoint:
    """Build the saved model and load its weights, or raise `InputError` with the reason.

    Args:
        reader: The open checkpoint.
        block_code: The source code of any user-defined options that the model has.
    """
    saved = _find_model(reader.contents)
    is_classic = classic.is_classic(saved)
    if is_classic:
        classic.validate_repository(saved)
    if "yaml" not in saved.state or saved.kind == "ClassificationModel":
        raise InputError(NOT_A_DETECTOR_REASON)
    yaml = classic.convert_yaml(reader, saved) if is_classic else saved.state["yaml"]
    # `ch` is the key of classic YOLOv5 and of older ultralytics releases.
    yaml = validate_model_yaml({"channels": yaml.get("ch", 3)} | yaml)
    if yaml.get("scales") and not yaml.get("scale"):  # ultralytics' default, for which it would warn at every build
        yaml["scale"] = next(iter(yaml["scales"]))
    if is_classic:
        classic.convert_bottlenecks(yaml)
    layers = saved.get_submodule("model")
    _record_linear_sppf(yaml, layers)
    _record_activations(yaml, layers)
    class_width = _record_head(yaml, layers.get_submodule(-1))
    classes = _parse_class_names(saved.state["names"])
    spec = ModelSpec(yaml=yaml, classes=classes, class_width=class_width, block=block_code)
    model = spec.build_model().eval()
    if is_classic:
        classic.load_weights(reader, saved, model)
        head = model.model[-1]
        training = parse_classic_train_args(reader.contents.get("opt"), saved.state.get("hyp"), head.nc, head.nl)
    else:
        reader.load_weights(model.model, layers, "model")
        training = parse_train_args(reader.contents.get("train_args") or saved.state.get("args"))
    if classes == (_SINGLE_CLASS_NAME,):
        training.args.setdefault("single_cls", True)  # older classic files record it in no other way
    return Checkpoint(spec, model, training, _read_preprocess(reader.contents))


def _read_preprocess(contents: dict[str, Any]) -> str:
    preprocess = (contents.get("ghostgraft") or {}).get("preprocess", "none")
    if preprocess not in ("none", "ring"):
        raise InputError("its images need a preprocessing that this version of ghostgraft does not know")
    return preprocess


def _find_model(contents: Any) -> PickleStub:
    """The averaged weights where the checkpoint has them. `torch.save(model)` leaves the model at the top level."""
    if isinstance(contents, dict):
        for candidate in (contents.get("ema"), contents.get("model"), contents):
            if (
                isinstance(candidate, PickleStub)
                and isinstance(candidate.state, dict)
                and "_modules" in candidate.state
            ):
                return candidate
        if any(map(_is_state_dict, (contents, *contents.values()))):
            raise InputError(f"it is a state dict: weights without a model. {CHECKPOINT_HINT}, which holds both")
    raise InputError(f"it holds no model. {CHECKPOINT_HINT}")


def _is_state_dict(value: Any) -> bool:
    first = next(iter(value.values()), None) if isinstance(value, dict) else None
    return isinstance(first, PickleStub) and first.kind.startswith(("_rebuild_tensor", "_rebuild_parameter"))


def _record_activations(yaml: dict[str, Any], layers: PickleStub) -> None:
    """`Conv.default_act` changes every activation without a trace in the YAML, and YOLOv5's default has changed."""
    saved_layers = layers.children.values()
    convs = [
        layer.get_submodule("conv") if layer.kind == "Focus" else layer
        for layer in saved_layers
        if layer.kind in ("Conv", "Focus")
    ]
    activations = {
        "activation": [conv.get_submodule("act") for conv in convs],
        "csp_activation": [layer.get_submodule("act") for layer in saved_layers if layer.kind == "BottleneckCSP"],
    }
    for key, modules in activations.items():
        first = next((module for module in modules if module.kind != "Identity"), None)
        if first is not None and (first.kind != "SiLU" or key in yaml):
            yaml[key] = _format_activation(first)


def _format_activation(module: PickleStub) -> str:
    if module.kind not in ACTIVATION_ARGUMENTS or not module.origin.startswith("torch."):
        supported = ", ".join(ACTIVATION_ARGUMENTS)
        raise InputError(f"its activation is {module.origin}.{module.kind}, and must be one of torch's: {supported}")
    values = {name: module.state.get(name) for name in ACTIVATION_ARGUMENTS[module.kind]}
    arguments = (f"{name}={value!r}" for name, value in values.items() if isinstance(value, int | float | str))
    return f"nn.{module.kind}({', '.join(arguments)})"


def _record_head(yaml: dict[str, Any], head: PickleStub) -> int | None:
    """Writes the head's structure into `yaml`, and returns the spec's `class_width`."""
    if "cv3" not in head.children:
        return None
    # ultralytics 8.3.0 to 8.3.16 gave every model depthwise class branches.
    is_depthwise = head.get_submodule("cv3", 0, 0).kind == "Sequential"
    yaml.pop("depthwise_head", None)
    if is_depthwise != any(get_stock_module(row) in LIGHT_HEAD_MODULES for row in get_rows(yaml)):
        yaml["depthwise_head"] = is_depthwise
    if "head_widths" not in yaml:
        return _get_branch_width(head, "cv3", 0)
    levels = range(len(yaml["head_widths"]))  # ultralytics keeps the key when it trains further, but not the widths
    yaml["head_widths"] = [[_get_branch_width(head, branch, level) for branch in ("cv2", "cv3")] for level in levels]
    return None


def _get_branch_width(head: PickleStub, branch: str, level: int) -> int:
    return head.get_submodule(branch, level, -1).state["in_channels"]


def _record_linear_sppf(yaml: dict[str, Any], layers: PickleStub) -> None:
    """Earlier 8.4 releases of ultralytics built every SPPF without its first activation. Now only a full row does."""
    for row, layer in zip(get_rows(yaml), layers.children.values(), strict=False):
        if row[2] == layer.kind == "SPPF" and layer.get_submodule("cv1", "act").kind == "Identity":
            row[3] += _SPPF_DEFAULTS[len(row[3]) - 1 :]


def _parse_class_names(names: Any) -> tuple[str, ...]:
    ordered_names = [names[index] for index in range(len(names))]
    if not all(
        isinstance(name, str | int | float) and len(str(name)) <= _MAX_CLASS_NAME_LENGTH for name in ordered_names
    ):
        raise InputError(f"each of its classes needs a name of at most {_MAX_CLASS_NAME_LENGTH} characters")
    return tuple(map(str, ordered_names))
