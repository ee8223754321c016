"""The names of built-in models. The client validates them with this module, which does not import torch."""

import difflib
import re
from pathlib import PurePath

from ghostgraft.errors import InputError

MAX_CLASSES = 10_000
# For each family, the directory of ultralytics' cfg/models that holds its YAML.
FAMILIES = {"yolov5": "v5", "yolov8": "v8", "yolo11": "11", "yolo12": "12", "yolo26": "26"}
ARCHITECTURE_NAME = re.compile(rf"({'|'.join(FAMILIES)})([nsmlx])u?(?:\.yaml)?")
CLASSIC_NAME = re.compile(r"yolov5([nsmlx])-classic(?:\.yaml)?")  # with the anchor head; it has no official weights
OTHER_TASK_NAME = re.compile(r"yolo\w+-(seg|pose|obb|cls|sem|depth)\b")
NOT_A_DETECTOR_REASON = (
    "it is not a plain YOLO detector. Segmentation, pose, OBB and classification models cannot be searched"
)
_SCALES = "nsmlx"
_KNOWN_NAMES = [
    *(family + scale for family in FAMILIES for scale in _SCALES),
    *(f"yolov5{scale}-classic" for scale in _SCALES),
]


def validate_model_name(name: str) -> str:
    """Return `name` if it is a built-in architecture or its official weights, and raise `InputError` otherwise."""
    if not (ARCHITECTURE_NAME.fullmatch(name.lower().removesuffix(".pt")) or CLASSIC_NAME.fullmatch(name.lower())):
        raise make_unknown_model_error(name)
    return name


def get_display_name(model: str) -> str:
    """The file name of a `model` setting. A server names uploads by their SHA-256, of which eight digits are shown."""
    return re.sub(r"^([0-9a-f]{8})[0-9a-f]{56}", r"uploaded-\1", PurePath(model).name)


def make_unknown_model_error(name: str) -> InputError:
    """The error for a `name` that is neither an existing file nor a built-in model."""
    if OTHER_TASK_NAME.match(name.lower()):
        return InputError(f"Cannot use {name}: {NOT_A_DETECTOR_REASON}.")
    if name.lower().endswith(".pt"):
        return InputError(f"The model file {name} does not exist.")
    close_matches = difflib.get_close_matches(name, _KNOWN_NAMES, n=1)
    suggestion = f" Did you mean {close_matches[0]}?" if close_matches else ""
    return InputError(
        f"Unknown model {name!r}.{suggestion} Give a .pt file, a model YAML, "
        f"or one of {', '.join(FAMILIES)} with a scale (n, s, m, l or x). yolov5s-classic has the anchor head."
    )
