"""What a job handler works with: the run's setup, the state that a worker reuses, and the context of one job."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from ghostgraft.search_spaces.model.builder import DetectionModel, ModelSpec
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.workers.data.pixel_store import Images, PixelFile, Splits
from ghostgraft.workers.device import Device
from ghostgraft.workers.distillation.compression import create_compression
from ghostgraft.workers.distillation.sensitivity import SensitivityProbe
from ghostgraft.workers.distillation.student_factory import StudentFactory
from ghostgraft.workers.inference.evaluation import evaluate_model
from ghostgraft.workers.inference.frames import sample_images
from ghostgraft.workers.inference.runtimes.base import Runtime
from ghostgraft.workers.inference.runtimes.registry import create_runtime
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.inference.timers import Timer
from ghostgraft.workers.inference.workload import FRAME_COUNT, Workload
from ghostgraft.workers.jobs import (
    DEFAULT_MAX_DETECTIONS,
    DeploymentSettings,
    InputShape,
    Job,
    Precision,
    RuntimeName,
    StudentJob,
    Train,
)
from ghostgraft.workers.recipe import DEFAULT_RECIPE, TrainingRecipe
from ghostgraft.workers.tasks.batches import BatchSampler
from ghostgraft.workers.tasks.metrics import Matches
from ghostgraft.workers.tasks.registry import adapt_recipe
from ghostgraft.workers.weights import deserialize_weights


@dataclass(frozen=True)
class WorkerSetup:
    """What all jobs of a run have in common.

    Attributes:
        model_spec: The architecture of the teacher, or of a comparison's first model.
        splits: The images at `imgsz`.
        batch_size: The number of images in a batch, for training and for evaluation.
        seed: The seed of the run.
        thread_count: It is fixed, because the order of a parallel sum changes its last digits.
        use_gpu: Whether to use a GPU if there is one.
        keep_best: Whether a training returns its best epoch on the validation split, and not its last.
        other_model_specs: The further architectures of a comparison.
        imgsz: The input size of a plan that does not choose one.
        smaller_splits: The same images at each smaller size that a plan may choose.
        hold_out: Whether every second validation image is reserved for `EvaluateFile`.
        recipe: The augmentation and the loss gains.
        max_detections: The limit per image in an evaluation.
        deployment: The runtime and the input shapes of the run's files.
        file_thread_count: The runtime's threads in `EvaluateFile`, if they are not `thread_count`.
    """

    model_spec: ModelSpec
    splits: Splits
    batch_size: int
    seed: int
    thread_count: int
    use_gpu: bool
    keep_best: bool = False
    other_model_specs: tuple[ModelSpec, ...] = ()
    imgsz: int = 0
    smaller_splits: Mapping[int, Splits] = field(default_factory=dict)
    hold_out: bool = False
    recipe: TrainingRecipe = DEFAULT_RECIPE
    max_detections: int = DEFAULT_MAX_DETECTIONS
    deployment: DeploymentSettings = field(default_factory=DeploymentSettings)
    file_thread_count: int | None = None

    @property
    def splits_by_imgsz(self) -> dict[int, Splits]:
        return {self.imgsz: self.splits, **self.smaller_splits}

    @property
    def cache_files(self) -> tuple[str, ...]:
        """The files that a worker needs in its machine's cache directory."""
        return tuple(name for splits in self.splits_by_imgsz.values() for name in splits.files)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.splits.train) / self.batch_size)

    @property
    def timing_thread_count(self) -> int:
        return self.deployment.thread_count or self.thread_count

    def create_runtime(self, thread_count: int) -> Runtime:
        """Return the runtime of the run's files, with `thread_count` threads if it runs on the CPU."""
        return create_runtime(self.deployment, thread_count, self.model_spec.block)

    def get_input_shape(self, imgsz: int) -> InputShape:
        """Return the input shape of a file whose plan has `imgsz`. It holds the images of that size."""
        height, width = np.maximum(
            self.deployment.get_input_shape(imgsz), self.splits_by_imgsz[imgsz].val.pixels.shape[1:3]
        )
        return int(height), int(width)

    def select_ranking_images(self, splits: Splits) -> Images:
        """Return the validation images of `splits` on which trials are ranked."""
        return splits.val.select(slice(0, None, 2)) if self.hold_out else splits.val

    def select_holdout_images(self, splits: Splits) -> Images:
        """Return the validation images of `splits` on which finalists are accepted."""
        return splits.val.select(slice(1, None, 2)) if self.hold_out else splits.val

    def keep_timing_frames(self) -> "WorkerSetup":
        """Return a setup for `TimeFiles` and `MeasureLatency` only. It holds their frames, and needs no cache file."""

        def reduce_splits(splits: Splits) -> Splits:
            frames = sample_images(splits.val, FRAME_COUNT)
            return Splits(frames, frames, frames)

        smaller_splits = {imgsz: reduce_splits(splits) for imgsz, splits in self.smaller_splits.items()}
        return replace(self, splits=reduce_splits(self.splits), smaller_splits=smaller_splits)


@dataclass
class TeacherCache:
    """What is computed once for a teacher. Handlers fill the optional fields when they first need them."""

    path: Path  # of the teacher's weights on the driver
    factory: StudentFactory
    sensitivity_probe: SensitivityProbe | None = None
    calibration_detections: list[np.ndarray] | None = None
    workloads: dict[tuple[RuntimeName, Precision], Workload] = field(default_factory=dict)
    timers: dict[tuple[RuntimeName, Precision], Timer] = field(default_factory=dict)  # of a benchmark command


class WorkerCache:
    """What a worker keeps between jobs because it is slow to create. No result depends on what it already holds."""

    def __init__(self, setup: WorkerSetup, device: Device) -> None:
        self._setup = setup
        self._device = device
        self._editors: dict[tuple[int, int], ModelEditor] = {}  # only the latest
        self._samplers: dict[int, BatchSampler] = {}
        self._image_readers: dict[PixelFile, Callable[[np.ndarray], torch.Tensor]] = {}
        self._teacher: TeacherCache | None = None

    def get_editor(self, model_index: int, seed: int) -> ModelEditor:
        """Return an editor of the run's model at `model_index`, whose initial weights are drawn from `seed`."""
        key = (model_index, seed)
        if key not in self._editors:
            model_specs = (self._setup.model_spec, *self._setup.other_model_specs)
            torch.manual_seed(seed)
            self._editors = {key: ModelEditor(model_specs[model_index].build_model())}
        return self._editors[key]

    def get_sampler(self, imgsz: int) -> BatchSampler:
        """Return the cached sampler of the training split at `imgsz` pixels, a key of the setup's `splits_by_imgsz`."""
        if imgsz not in self._samplers:
            images = self._setup.splits_by_imgsz[imgsz].train
            self._samplers[imgsz] = BatchSampler(images, self._setup.batch_size, self._device, self._setup.recipe)
        return self._samplers[imgsz]

    def get_image_reader(self, images: Images) -> Callable[[np.ndarray], torch.Tensor] | None:
        """Return the cached reader of `images`, which holds them on a GPU. Images in memory have none."""
        if not isinstance(images.pixels, PixelFile):
            return None
        if images.pixels not in self._image_readers:
            self._image_readers[images.pixels] = self._device.create_image_reader(images)
        return self._image_readers[images.pixels]

    def get_teacher(self, path: Path, content: bytes, editor: ModelEditor) -> TeacherCache:
        """Return the cache of a teacher, which replaces that of any other.

        Args:
            path: Identifies the teacher.
            content: Its serialized weights.
            editor: An editor of its architecture.
        """
        if self._teacher is None or self._teacher.path != path:
            sampler = self.get_sampler(self._setup.imgsz)
            factory = StudentFactory(editor, deserialize_weights(content), sampler, self._device, self._setup.seed)
            self._teacher = TeacherCache(path, factory)
        return self._teacher


class JobContext:
    """The inputs of one job. Creating it may draw from torch's global generator.

    Args:
        job: The job.
        weight_files: The contents of `job.weights`, followed by the job's checkpoint if it has one.
        setup: The setup of the run.
        device: The device of the worker.
        cache: The state that the worker reuses.

    Attributes:
        editor: Edits the model that the job applies to.
        imgsz: The input size of the job's plan.
        splits: The images at `imgsz`.
    """

    def __init__(
        self, job: Job, weight_files: list[bytes], setup: WorkerSetup, device: Device, cache: WorkerCache
    ) -> None:
        self._job = job
        self._cache = cache
        self.weight_files = weight_files
        self.setup = setup
        self.device = device
        # Only a training uses the editor's initial weights, so the other jobs can share one editor.
        self.editor = cache.get_editor(job.model_index, job.seed if isinstance(job, Train) else setup.seed)
        self.imgsz = job.plan.get_imgsz(setup.imgsz)
        self.splits = setup.splits_by_imgsz[self.imgsz]

    @cached_property
    def sampler(self) -> BatchSampler:
        """Draws training batches at `imgsz`."""
        recipe = adapt_recipe(self.setup.recipe, self.setup.model_spec.yaml, self.editor.model.yaml)
        return self._cache.get_sampler(self.imgsz).with_recipe(recipe)

    @cached_property
    def teacher_cache(self) -> TeacherCache:
        """The cache of the teacher in the job's first weight file."""
        return self._cache.get_teacher(self._job.weights[0], self.weight_files[0], self.editor)

    def restore_teacher(self) -> DetectionModel:
        """Return a new copy of the teacher in the job's first weight file, unfused and on the CPU."""
        return self.editor.restore_model(Plan(), deserialize_weights(self.weight_files[0]))

    def restore_trained_model(self) -> DetectionModel:
        """Return the model of the job's plan, with all the job's weight files."""
        return self.editor.restore_model(self._job.plan, deserialize_weights(*self.weight_files))

    def build_student_model(self) -> DetectionModel:
        """Return the student of a `StudentJob`, with the layers of its export."""
        assert isinstance(self._job, StudentJob)
        compression = create_compression(self.teacher_cache.factory, self._job.plan)
        return compression.build_model(deserialize_weights(*self.weight_files[1:]), is_composed=self._job.is_composed)

    def evaluate_model(self, model: DetectionModel, images: Images, *, fuse: bool = True) -> Matches:
        """Evaluate `model` on `images` in torch. `fuse` is as in `TorchRuntime`."""
        runtime = TorchRuntime(self.device, fuse)
        read_pixels = self._cache.get_image_reader(images)
        return evaluate_model(model, images, runtime, self.setup.batch_size, self.setup.max_detections, read_pixels)

    def validate_model(self, model: DetectionModel, *, fuse: bool = True) -> Matches:
        """Evaluate `model` on the validation images that rank trials. `fuse` is as in `TorchRuntime`."""
        return self.evaluate_model(model, self.setup.select_ranking_images(self.splits), fuse=fuse)
