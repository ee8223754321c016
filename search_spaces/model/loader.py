"""Loading the detector that `--model` names: a built-in architecture, a YAML file, or a .pt file."""

import ghostgraft.search_spaces.ultralytics_imports  # noqa: F401

# isort: split
import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ultralytics
from ultralytics.nn.tasks import guess_model_scale
from ultralytics.utils import USER_CONFIG_DIR
from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES, attempt_download_asset

from ghostgraft.errors import InputError
from ghostgraft.paths import expand_user
from ghostgraft.search_spaces.checkpoints.file_format import check_checkpoint_format
from ghostgraft.search_spaces.checkpoints.loader import read_checkpoint
from ghostgraft.search_spaces.checkpoints.reader import CheckpointReader
from ghostgraft.search_spaces.model.builder import DetectionModel, ModelSpec
from ghostgraft.search_spaces.model.graph import get_max_stride
from ghostgraft.search_spaces.model.validation import ANCHOR_ARGS, validate_model_yaml
from ghostgraft.search_spaces.model_names import (
    ARCHITECTURE_NAME,
    CLASSIC_NAME,
    FAMILIES,
    OTHER_TASK_NAME,
    make_unknown_model_error,
)
from ghostgraft.search_spaces.own_block import read_block_file
from ghostgraft.yaml_io import read_yaml

# Widths and heights for each level, which the YOLOv3 paper clustered from COCO and YOLOv5 kept.
_COCO_ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]
_NOT_LOADABLE_REASON = "cannot be loaded in restricted mode: it is damaged, or its contents have an unknown layout"


@dataclass(frozen=True)
class LoadedModel:
    """A detector, and what its checkpoint records about its training if it came from one."""

    spec: ModelSpec
    model: DetectionModel
    has_weights: bool = False
    imgsz: int | None = None  # rounded up to a multiple of the model's maximum stride
    epochs: int | None = None
    preprocess: str = "none"  # the preprocessing that its images need, if ghostgraft exported it
    train_args: Mapping[str, Any] = field(default_factory=dict)  # see checkpoints/train_args.py

    def with_classes(self, classes: tuple[str, ...]) -> "LoadedModel":
        """The same network with a head for other classes. Weights are copied wherever their shapes match."""
        model = ModelSpec(yaml=self.spec.yaml, classes=classes, block=self.spec.block).build_model()
        if self.has_weights:
            model.load(self.model, verbose=False)
        return replace(self, spec=ModelSpec.from_model(model, classes), model=model, epochs=None)


def load_model(name: str, block: str | Path | None = None) -> LoadedModel:
    """Load a detector, or raise `InputError` with the reason why it cannot be searched.

    Args:
        name: The path of a .pt or YAML file, or the name of a built-in architecture or of its official weights, which
            are downloaded.
        block: The path of a Python file with user-defined options. It is executed.
    """
    path = expand_user(name)
    block_code = read_block_file(block) if block else None
    if path.suffix.lower() == ".pt":
        return _load_checkpoint(path if path.is_file() else _download_weights(name), block_code)
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        return _build_from_yaml(path, read_yaml(path, typed=True).value, guess_model_scale(path), block_code)
    if match := ARCHITECTURE_NAME.fullmatch(name.lower()):
        return _build_from_yaml(path, _read_stock_yaml(match[1]), match[2], block_code)
    if match := CLASSIC_NAME.fullmatch(name.lower()):
        yaml = _read_stock_yaml("yolov5")  # it differs from classic YOLOv5 only in the head
        yaml["head"][-1][3] = ANCHOR_ARGS
        yaml["anchors"] = _COCO_ANCHORS
        return _build_from_yaml(path, yaml, match[1], block_code)
    raise make_unknown_model_error(name)


def _read_stock_yaml(family: str) -> dict[str, Any]:
    models_directory = Path(ultralytics.__file__).parent / "cfg" / "models"
    return read_yaml(models_directory / FAMILIES[family] / f"{family}.yaml", typed=True).value


def _build_from_yaml(path: Path, yaml: Any, scale: str, block_code: str | None) -> LoadedModel:
    with _convert_errors(path, "is not an ultralytics model YAML"):
        yaml = {"scale": scale, "nc": 1} | validate_model_yaml(yaml)
        classes = tuple(map(str, range(yaml["nc"])))
        model = ModelSpec(yaml=yaml, classes=classes, block=block_code).build_model()
    return LoadedModel(ModelSpec.from_model(model, classes), model)


def _download_weights(name: str) -> Path:
    asset_name = re.sub(r"^(yolov5[nsmlx])\.pt$", r"\1u.pt", name)  # ultralytics publishes only the anchor-free YOLOv5
    if asset_name not in GITHUB_ASSETS_NAMES or OTHER_TASK_NAME.match(asset_name):
        raise make_unknown_model_error(name)
    try:
        return Path(attempt_download_asset(USER_CONFIG_DIR / asset_name, progress=False))
    except OSError as error:
        raise InputError(
            f"{name} is not in the working directory, and downloading {asset_name} failed: {error}"
        ) from error


def _load_checkpoint(path: Path, block_code: str | None) -> LoadedModel:
    check_checkpoint_format(path)
    with _convert_errors(path, _NOT_LOADABLE_REASON), zipfile.ZipFile(path) as archive:
        checkpoint = read_checkpoint(CheckpointReader(archive), block_code)
    training = checkpoint.training
    stride = get_max_stride(checkpoint.model)
    return LoadedModel(
        checkpoint.spec,
        checkpoint.model,
        has_weights=True,
        imgsz=math.ceil(training.imgsz / stride) * stride if training.imgsz else None,
        epochs=training.epochs,
        preprocess=checkpoint.preprocess,
        train_args=training.args,
    )


@contextmanager
def _convert_errors(path: Path, default_reason: str) -> Iterator[None]:
    """Re-raise any error as an `InputError` that names `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use {path}: {error}.") from error
    except Exception as error:  # ultralytics' parser and pickle both raise arbitrary exception types
        # An error's arguments may come from the file, and be too large to print.
        message = next((argument for argument in error.args if isinstance(argument, str)), "")
        cause = message.partition("\n")[0][:200]
        raise InputError(f"{path} {default_reason} ({type(error).__name__}: {cause}).") from None
