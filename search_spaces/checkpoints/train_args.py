"""The training arguments that a checkpoint stores, as plain values under ultralytics' keys."""

from dataclasses import dataclass, field
from typing import Any

from ghostgraft.errors import InputError
from ghostgraft.search_spaces.checkpoints.pickle_stubs import PickleStub, decode_numbers
from ghostgraft.search_spaces.model_names import MAX_CLASSES

_MAX_IMGSZ = 4096
_MAX_EPOCHS = 100_000
_SCALAR_KEYS = """single_cls fliplr flipud scale translate degrees shear perspective hsv_h hsv_s hsv_v mosaic
close_mosaic box cls dfl obj"""
_OTHER_KEYS = ("classes", "imgsz", "epochs", "rect")


@dataclass(frozen=True)
class TrainingSettings:
    imgsz: int | None = None
    epochs: int | None = None
    args: dict[str, Any] = field(default_factory=dict)


def parse_train_args(stored: Any) -> TrainingSettings:
    """Read `stored`, a dict or a pickled namespace. Ranges are not validated, except those of `imgsz` and `epochs`.

    A value of an unexpected type is dropped, but `classes` raises InputError, since it decides what is scored.
    """
    stored = _coerce_to_dict(stored)
    stored = {key: decode_numbers(stored[key]) for key in (*_SCALAR_KEYS.split(), *_OTHER_KEYS) if key in stored}
    args = {key: stored[key] for key in _SCALAR_KEYS.split() if isinstance(stored.get(key, ""), int | float | None)}
    scale = stored.get("scale")
    if _is_list_of(scale, (int, float)) and len(scale) == 2:
        args["scale"] = list(scale)
    classes = stored.get("classes", "")
    if classes is None:
        args["classes"] = None
    elif type(classes) is int:  # `classes=0` on the command line
        args["classes"] = [classes]
    elif _is_list_of(classes, (int,)):
        args["classes"] = list(classes)
    elif "classes" in stored:
        raise InputError("its training argument `classes` is not a list of class indices")
    if stored.get("rect") is True:  # rectangular training turns mosaics off, whatever `mosaic` says
        args["mosaic"] = 0.0
    imgsz = stored.get("imgsz")
    if _is_list_of(imgsz, (int,)):
        imgsz = max(imgsz, default=None)  # ultralytics trains at the longer side
    return TrainingSettings(_parse_count(imgsz, _MAX_IMGSZ), _parse_count(stored.get("epochs"), _MAX_EPOCHS), args)


def parse_classic_train_args(opt: Any, model_hyp: Any, class_count: int, level_count: int) -> TrainingSettings:
    """Recover the unscaled hyperparameters of a classic YOLOv5 checkpoint.

    In `model_hyp`, train.py has multiplied `box` by 3 / level_count, `cls` by that and class_count / 80, and `obj` by
    that and (imgsz / 640) ** 2. Without `imgsz`, `obj` cannot be recovered and is omitted.

    Args:
        opt: The saved command line with the unscaled hyperparameters. Releases before 6.2 do not save it.
        model_hyp: The `hyp` attribute of the saved model.
        class_count: The head's number of classes.
        level_count: The head's number of levels.
    """
    opt = _coerce_to_dict(opt)
    command_line = {key: opt[key] for key in ("imgsz", "epochs", "single_cls", "rect") if key in opt}
    if hyp := _coerce_to_dict(opt.get("hyp")):
        return parse_train_args(hyp | command_line)
    training = parse_train_args(_coerce_to_dict(model_hyp) | command_line)
    factors = {"box": 1, "cls": class_count / 80, "obj": ((training.imgsz or 0) / 640) ** 2}
    for key, factor in factors.items():
        gain = training.args.pop(key, None)
        if gain is not None and factor:
            training.args[key] = round(gain * level_count / 3 / factor, 10)
    return training


def _coerce_to_dict(value: Any) -> dict[Any, Any]:
    fields = value.state if isinstance(value, PickleStub) else value
    return fields if isinstance(fields, dict) else {}


def _is_list_of(value: Any, types: tuple[type, ...]) -> bool:
    return isinstance(value, list | tuple) and len(value) <= MAX_CLASSES and all(type(item) in types for item in value)


def _parse_count(value: Any, maximum: int) -> int | None:
    return value if isinstance(value, int) and 0 < value <= maximum else None
