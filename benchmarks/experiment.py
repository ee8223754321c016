"""The data, teacher and stored results that the steps of alternatives.py share."""

import json
import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from stock import TEACHER_FILE

from ghostgraft.atomic_write import write_atomically
from ghostgraft.search_spaces.model.builder import DetectionModel, ModelSpec
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.workers.context import WorkerSetup
from ghostgraft.workers.data import read_dataset
from ghostgraft.workers.data.pixel_store import Splits, load_splits
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.file_builder import FileSpec, build_file
from ghostgraft.workers.inference.frames import sample_images
from ghostgraft.workers.inference.runtimes.onnx import OnnxRuntime
from ghostgraft.workers.inference.workload import FRAME_COUNT, Workload
from ghostgraft.workers.jobs import DEFAULT_CONFIDENCE, Job, JobResult
from ghostgraft.workers.tasks.batches import BatchSampler
from ghostgraft.workers.training.trainer import Trainer
from ghostgraft.workers.weights import deserialize_weights, serialize_weights
from ghostgraft.workers.worker import Worker

BATCH_SIZE = 16
STRIDE = 32


@dataclass
class Entry:
    """A model in the comparison, with its image size and a description of its setting."""

    model: DetectionModel
    imgsz: int
    description: str = ""


class Experiment:
    """One data set and teacher, on the CPU.

    Args:
        data_path: A data set in any format that ghostgraft reads.
        directory: Holds the teacher, the search, and each step's result and model.
        model_name: The teacher's architecture.
        imgsz: The teacher's image size.
        epochs: The length of the teacher's training.
    """

    def __init__(self, data_path: Path, directory: Path, model_name: str, imgsz: int, epochs: int) -> None:
        self.data_path = data_path
        self.directory = directory
        self.model_name = model_name
        self.imgsz = imgsz
        self.epochs = epochs
        self.teacher_path = directory / TEACHER_FILE
        self.run_directory = directory / "run"
        self.dataset = read_dataset(data_path)
        self.device = detect_device(use_gpu=False)
        self.training_steps = epochs * math.ceil(len(self.dataset.train) / BATCH_SIZE)
        self._splits_by_imgsz: dict[int, Splits] = {}

    @cached_property
    def teacher(self) -> DetectionModel:
        return load_model(str(self.teacher_path)).model

    def has_result(self, step: str) -> bool:
        return (self.directory / f"{step}.json").exists()

    def read_result(self, step: str) -> Any:
        return json.loads((self.directory / f"{step}.json").read_text())

    def write_result(self, step: str, result: object) -> None:
        write_atomically(self.directory / f"{step}.json", json.dumps(result).encode())

    def save_entry(self, name: str, entry: Entry) -> None:
        torch.save(vars(entry), self.directory / f"{name}.pt")

    def load_entry(self, name: str) -> Entry:
        return Entry(**torch.load(self.directory / f"{name}.pt", weights_only=False))  # written by save_entry

    def load_splits(self, imgsz: int) -> Splits:
        if imgsz not in self._splits_by_imgsz:
            self._splits_by_imgsz[imgsz] = load_splits(self.dataset, imgsz, STRIDE)
        return self._splits_by_imgsz[imgsz]

    def build_model(self, model_name: str) -> DetectionModel:
        """Return the architecture with the data's classes and seeded random weights."""
        torch.manual_seed(0)
        return load_model(model_name).with_classes(self.dataset.classes).model

    def train_entry(self, entry: Entry, step_count: int) -> Entry:
        """Return a trained copy of `entry`. It uses ghostgraft's trainer, which is faster than `YOLO.train`."""
        sampler = BatchSampler(self.load_splits(entry.imgsz).train, BATCH_SIZE, self.device)
        trainer = Trainer(deepcopy(entry.model), sampler, self.device, total_steps=step_count, seed=0)
        trainer.run_steps(range(step_count))
        return Entry(trainer.ema_model, entry.imgsz, entry.description)

    def create_workload(self, entry: Entry) -> Workload:
        """Prepare `entry` for a latency measurement in ONNX Runtime, on one thread."""
        pixels = sample_images(self.load_splits(entry.imgsz).val, FRAME_COUNT).pixels
        file = build_file(entry.model, FileSpec("onnx", "fp32", pixels.shape[1:3]), verify=False)
        runtime = OnnxRuntime(1)
        return Workload(runtime.load_file(file), runtime.prepare_input(torch.from_numpy(pixels)), DEFAULT_CONFIDENCE)


class LocalWorker:
    """Runs a search's jobs on the experiment's teacher, in this process."""

    def __init__(self, experiment: Experiment) -> None:
        teacher = experiment.teacher
        setup = WorkerSetup(
            model_spec=ModelSpec.from_model(teacher, tuple(teacher.names.values())),
            splits=experiment.load_splits(experiment.imgsz),
            batch_size=BATCH_SIZE,
            seed=0,
            thread_count=1,
            use_gpu=False,
            imgsz=experiment.imgsz,
        )
        self._worker = Worker(setup)
        self._teacher_weights = serialize_weights(teacher.state_dict())
        self._editor = ModelEditor(teacher)

    def run_job(self, job_type: type[Job], plan: Plan, artifacts: Sequence[bytes] = (), **fields: Any) -> JobResult:
        """Run a job of `job_type` with these `fields`. Its weights are the teacher's, and then `artifacts`."""
        job = job_type(name="", plan=plan, weights=(Path("teacher"),), **fields)
        result = self._worker(job, [self._teacher_weights, *artifacts])
        assert not result.error, result.error
        return result

    def restore_model(self, plan: Plan, result: JobResult) -> DetectionModel:
        return self._editor.restore_model(plan, deserialize_weights(self._teacher_weights, result.artifact or b""))
