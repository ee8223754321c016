"""Reads and checks the data set and the models of a new or a resumed run. Nothing here writes to the run."""

import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ghostgraft.errors import InputError
from ghostgraft.extras import require_openvino_extra
from ghostgraft.orchestrator.config.image_size import check_input_shape, get_long_side
from ghostgraft.orchestrator.config.schema import DEFAULT_EPOCHS, DEFAULT_IMGSZ, RunConfig, SearchConfig
from ghostgraft.orchestrator.launch.inputs import ResolvedTeacher, match_class_names, resolve_teacher
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.storage.manifest import DatasetRecord, Manifest
from ghostgraft.orchestrator.storage.trust import check_code_trusted, check_command_trusted, mark_trusted
from ghostgraft.search_spaces.model.builder import DetectionModel, ModelSpec
from ghostgraft.search_spaces.model.graph import get_input_channels, get_max_stride
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.data import Dataset, apply_preprocessing, check_output_path
from ghostgraft.workers.data.core.box_sizes import BoxSizes, compute_box_sizes
from ghostgraft.workers.data.core.input_shapes import compute_fill_ratio, compute_input_shape, compute_max_box_side
from ghostgraft.workers.data.pixel_store import Splits, load_splits
from ghostgraft.workers.jobs import DEFAULT_MAX_DETECTIONS, InputShape, Preprocess
from ghostgraft.workers.uploads.bundle import open_dataset

_RECORDED_LIBRARIES = (
    *("ghostgraft", "numpy", "onnxruntime", "optuna", "pyarrow"),
    *("ray", "torch", "torchvision", "ultralytics"),
)
_LOW_FILL_RATIO = 0.7  # below it, the share of padding in the input is reported


@dataclass(frozen=True)
class Workload:
    """The models that a run trains, and their images."""

    models: Sequence[DetectionModel]
    imgsz: int
    splits_by_size: Mapping[int, Splits]  # at `imgsz`, and at each smaller size that a plan may choose

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        models: Sequence[DetectionModel],
        imgsz: int,
        reduced_sizes: Sequence[int],
        input_shapes: Mapping[int, InputShape],
    ) -> "Workload":
        """Decode the images of `dataset` in a form that suits all `models`.

        Args:
            dataset: Is already preprocessed.
            models: Determine the stride and the channel count.
            imgsz: The images' long side.
            reduced_sizes: Further long sides.
            input_shapes: The canvas for each long side. The default is the smallest one that holds every image.
        """
        channel_counts = {get_input_channels(model) for model in models}
        if len(channel_counts) > 1:
            raise InputError("A comparison cannot mix one-channel and three-channel models.")
        [channel_count] = channel_counts
        stride = max(map(get_max_stride, models))
        splits_by_size = {
            size: load_splits(dataset, size, stride, channel_count, input_shapes.get(size))
            for size in (imgsz, *reduced_sizes)
        }
        return cls(models, imgsz, splits_by_size)

    @property
    def splits(self) -> Splits:
        return self.splits_by_size[self.imgsz]


class NewRunInputs:
    """The data set and the first model of a new run.

    Args:
        config: Names them.
        allowed_directories: If not empty, the data set must be inside one of these.
        watcher: Is told of each decision that the user might not expect.
        always_trains: As for `resolve_teacher`.
    """

    def __init__(
        self, config: RunConfig, allowed_directories: Sequence[Path], watcher: Watcher, *, always_trains: bool = False
    ) -> None:
        self._config = config
        self._watcher = watcher
        dataset = open_dataset(config.data, allowed_directories)
        check_output_path(config.out, config.data, dataset)
        self._teacher = self._resolve_teacher(dataset, always_trains)
        self.loaded_model = self._teacher.loaded_model
        self.dataset = dataset.map_classes(self.loaded_model.spec.classes, self._teacher.class_mapping)
        if self.loaded_model.has_weights and not (config.imgsz or self.loaded_model.imgsz):
            if self._teacher.origin == "given":
                raise InputError(f"{config.model} does not record the image size that it was trained at. Give --imgsz.")
            watcher.say(f"The checkpoint does not record its image size, so imgsz={DEFAULT_IMGSZ}.")
        self.imgsz = get_long_side(config.imgsz or self.loaded_model.imgsz or DEFAULT_IMGSZ)
        self.epoch_count = config.epochs or self.loaded_model.epochs or DEFAULT_EPOCHS
        self._box_sizes: BoxSizes | None = None
        self._input_shapes: dict[int, InputShape] = {}
        mark_trusted(self.loaded_model.spec.block, config.address)

    def _resolve_teacher(self, dataset: Dataset, always_trains: bool) -> ResolvedTeacher:
        loaded_model = load_model(self._config.model, self._config.block)
        return resolve_teacher(dataset, loaded_model, self._config, self._watcher, always_trains=always_trains)

    def preprocess_dataset(self) -> bool:
        """Preprocess `self.dataset`, which may be slow, and return whether that has changed its images.

        By default, a model that is used untouched gets the preprocessing that it was trained with.
        """
        original = self.dataset
        is_untouched = self._teacher.origin == "given"
        expected: Preprocess = "ring" if is_untouched and self.loaded_model.preprocess == "ring" else "none"
        self.dataset = apply_preprocessing(original, self._config.preprocess or expected)
        if is_untouched and self.dataset.preprocess != expected:
            self._watcher.say(
                f"Preprocessing is {self.dataset.preprocess}, and the model's file says {expected}. Check its baseline."
            )
        return self.dataset is not original

    def compute_input_shapes(
        self, models: Sequence[DetectionModel], reduced_sizes: Sequence[int] = ()
    ) -> dict[int, InputShape]:
        """Return the input's shape for each long side: in the ratio of `--imgsz H,W`, or else holding every image.

        Args:
            models: Both sides are multiples of their strides.
            reduced_sizes: The long sides besides `self.imgsz`.

        Raises:
            InputError: `--imgsz H,W` does not suit the stride.
        """
        stride = max(map(get_max_stride, models))
        if isinstance(self._config.imgsz, tuple):
            check_input_shape(self._config.imgsz, stride)
            image_sizes = [self._config.imgsz[::-1]]
        else:
            image_sizes = [(sample.width, sample.height) for sample in self.dataset.samples]
        return {size: compute_input_shape(image_sizes, size, stride) for size in (self.imgsz, *reduced_sizes)}

    def compute_max_box_side(self, input_shape: InputShape) -> float:
        """Return the longest side of any training or validation box, in the pixels of `input_shape`."""
        return compute_max_box_side([*self.dataset.train, *self.dataset.val], input_shape)

    def load_workload(self, models: Sequence[DetectionModel], reduced_sizes: Sequence[int]) -> Workload:
        """Decode the images. This is slow, so it comes after all checks and after `preprocess_dataset`.

        Args:
            models: Every model of the run.
            reduced_sizes: The sizes below `self.imgsz` that plans may choose.
        """
        self._input_shapes = self.compute_input_shapes(models, reduced_sizes)
        input_shape = self._input_shapes[self.imgsz]
        self._report_input_shape(input_shape)
        self._box_sizes = compute_box_sizes(self.dataset.samples, self.imgsz, input_shape)
        self._watcher.say(self._box_sizes.format_summary())
        return Workload.from_dataset(self.dataset, models, self.imgsz, reduced_sizes, self._input_shapes)

    def count_steps_per_epoch(self, batch_size: int) -> int:
        return math.ceil(len(self.dataset.train) / batch_size)

    def get_manifest_fields(self) -> dict[str, Any]:
        """Return the manifest's fields that follow from the inputs alone. Call `load_workload` first."""
        dataset_record = DatasetRecord(
            fingerprint=self.dataset.fingerprint,
            images={split: len(samples) for split, samples in self.dataset.splits.items()},
            notes=self.dataset.notes,
            has_held_out_split=self.dataset.has_held_out_split,
            box_sizes=self._box_sizes,
            class_mapping=self._teacher.class_mapping,
        )
        return {
            "imgsz": self.imgsz,
            "input_shapes": self._input_shapes,
            "teacher": self._teacher.origin,
            "recipe": self._teacher.recipe,
            "max_detections": max(DEFAULT_MAX_DETECTIONS, *(len(sample.boxes) for sample in self.dataset.samples)),
            "checkpoint_imgsz": self.loaded_model.imgsz,
            "data": dataset_record,
            "libraries": {"python": platform.python_version()} | {name: version(name) for name in _RECORDED_LIBRARIES},
            "preprocess": self.dataset.preprocess,
        }

    def _report_input_shape(self, input_shape: InputShape) -> None:
        height, width = input_shape
        message = f"The input is {height} px high and {width} px wide."
        fill_ratio = compute_fill_ratio(self.dataset.samples, input_shape)
        if fill_ratio < _LOW_FILL_RATIO:
            message += f" On average, {1 - fill_ratio:.0%} of it is padding."
            if compute_fill_ratio(self.dataset.samples, (width, height)) > fill_ratio:
                message += f" imgsz is HEIGHT,WIDTH: did you mean {width},{height}?"
        self._watcher.say(message)


def reload_workload(manifest: Manifest, data_path: Path, allowed_directories: Sequence[Path]) -> Workload:
    """Rebuild the models and images of a stored run.

    Args:
        manifest: The run's manifest.
        data_path: Where its data set is now.
        allowed_directories: If not empty, the data set must be inside one of these.

    Raises:
        InputError: The data set has changed, or the run holds code that is not trusted.
    """
    if isinstance(manifest.config, SearchConfig):
        check_runtime_usable(manifest.config)
    dataset = open_dataset(data_path, allowed_directories, manifest.data.fingerprint)
    if dataset.fingerprint != manifest.data.fingerprint:
        raise InputError(
            f"The data at {data_path} has changed since this run began, so new scores could not be compared with "
            "its old ones. Restore the data, or start a new search."
        )
    model_specs = read_model_specs(manifest)
    classes = model_specs[0].classes
    class_mapping = manifest.data.class_mapping or match_class_names(dataset.classes, classes)
    dataset = apply_preprocessing(dataset.map_classes(classes, class_mapping), manifest.preprocess)
    models = [model_spec.build_model() for model_spec in model_specs]
    return Workload.from_dataset(dataset, models, manifest.imgsz, manifest.reduced_image_sizes, manifest.input_shapes)


def check_runtime_usable(config: SearchConfig) -> None:
    """Raise InputError if the runtime is not installed, or its benchmark command is not trusted."""
    check_command_trusted(config.benchmark_command)
    if config.runtime == "openvino":
        require_openvino_extra("--runtime openvino")


def read_model_specs(manifest: Manifest) -> list[ModelSpec]:
    """Return a run's models in the order of `Job.model_index`, or raise InputError if their code is not trusted."""
    for stored_spec in manifest.model_specs:
        check_code_trusted(stored_spec)
    return [ModelSpec.model_validate(stored_spec) for stored_spec in manifest.model_specs]
