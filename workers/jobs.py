"""The jobs that a worker runs, and their results. This is plain data, which needs neither torch nor Ray."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Literal, Protocol

from pydantic import BaseModel

from ghostgraft.search_spaces.plan import Plan

DEFAULT_CONFIDENCE = 0.25  # the confidence threshold of `YOLO.predict`
DEFAULT_MAX_DETECTIONS = 300  # per image, as in `YOLO.val`

Preprocess = Literal["none", "ring"]
# ONNX Runtime or OpenVINO on the CPU, torch on a GPU, or the user's benchmark command
RuntimeName = Literal["onnx", "openvino", "cuda", "command"]
Precision = Literal["fp32", "fp16", "int8"]
InputShape = tuple[int, int]  # height, width
LossCause = Literal["node_died", "worker_died", "timeout"]

# From the most to the least accurate.
RUNTIME_PRECISIONS: Mapping[RuntimeName, tuple[Precision, ...]] = {
    "onnx": ("fp32", "int8"),
    "openvino": ("fp32", "int8"),
    "cuda": ("fp32", "fp16"),
    "command": ("fp32", "fp16", "int8"),
}
MAX_FLOAT_LEVEL = 2  # see `BuildFile.float_level`


@dataclass(frozen=True)
class DeploymentSettings:
    """Where and how the files of a run are built, evaluated and timed.

    Attributes:
        runtime: Runs the files.
        thread_count: The inference threads of a CPU runtime. None uses the worker's thread count.
        benchmark_command: For the runtime "command": a shell command that times the file `{model}`.
        benchmark_directory: The working directory of `benchmark_command`. By default, that of the driver.
        confidence: The operating point, at which scores are calibrated and NMS is timed.
        input_shapes: A file's input shape for each `imgsz` that a plan may have. The default is a square.
        metadata: Stored in each file, beside the keys that ultralytics reads.
    """

    runtime: RuntimeName = "onnx"
    thread_count: int | None = None
    benchmark_command: str | None = None
    benchmark_directory: Path = field(default_factory=Path.cwd)
    confidence: float = DEFAULT_CONFIDENCE
    input_shapes: Mapping[int, InputShape] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)

    def get_input_shape(self, imgsz: int) -> InputShape:
        return self.input_shapes.get(imgsz, (imgsz, imgsz))


class CompressionMethod(Enum):
    """How a plan's student is built and trained. `distillation/compression.py` implements each method."""

    BLOCK_REPLACEMENT = auto()
    PRUNING = auto()  # the plan may replace blocks as well

    @classmethod
    def from_plan(cls, plan: Plan) -> "CompressionMethod":
        return cls.PRUNING if plan.pruning else cls.BLOCK_REPLACEMENT

    @property
    def can_reuse_weights(self) -> bool:
        """Whether the layers outside the plan's sites keep their shapes, so that another plan's weights fit them."""
        return self is CompressionMethod.BLOCK_REPLACEMENT


@dataclass(frozen=True, kw_only=True)
class Job:
    """A unit of work, whose result depends only on these fields and on the run's `WorkerSetup`.

    Attributes:
        name: Identifies the job within its run.
        plan: The changes to the model.
        weights: Files on the driver, whose contents are sent with the job. Later files override earlier ones.
        steps: The number of optimizer steps, or of repetitions in a latency measurement.
        seed: Seeds the batches and torch's global generator.
        model_index: Which of the run's models the plan applies to. A search has only one.
    """

    name: str
    plan: Plan
    weights: tuple[Path, ...] = ()
    steps: int = 0
    seed: int = 0
    model_index: int = 0


@dataclass(frozen=True, kw_only=True)
class Train(Job):
    """Train on labels for `steps` more steps, and validate. Without `weights`, start from random ones."""

    completed_steps: int
    total_steps: int


class FitBlock(Job):
    """Fit the replacement block of a one-site plan to the teacher's layer. `weights` holds only the teacher."""


@dataclass(frozen=True, kw_only=True)
class StudentJob(Job):
    """A job on a student. The first file in `weights` is the teacher.

    Attributes:
        is_composed: Whether the other files hold the whole student, and not only its fitted replacement blocks.
    """

    is_composed: bool = False


@dataclass(frozen=True, kw_only=True)
class Distill(StudentJob):
    """Distil the teacher into the student for `steps` steps, and validate.

    Attributes:
        source_plan: If set, the files after the teacher hold a trained student of this plan, which is pruned further.
    """

    source_plan: Plan | None = None


class MeasureSensitivity(StudentJob):
    """Measure the distance between the student's outputs and the teacher's."""


@dataclass(frozen=True, kw_only=True)
class MeasureLatency(StudentJob):
    """Measure the latency of one image, NMS included, in `steps` repetitions.

    Attributes:
        runtime: Where the model runs. "torch" is eager torch on the worker's own device, and has no baseline.
        precision: Of the student and of the teacher. INT8 is calibrated only enough to be timed.
        has_baseline: If true, the student alternates with the teacher on validation images, and the result has its
            speed-up. A student that is not composed is timed with random weights in its changed layers.
            If false, `weights` holds one trained model, which is timed on test images, and the result has its `fps`.
    """

    runtime: RuntimeName | Literal["torch"]
    precision: Precision = "fp32"
    has_baseline: bool = True


@dataclass(frozen=True, kw_only=True)
class BuildFile(StudentJob):
    """Build the deployable file of a student, or of the teacher if `plan` is empty and `weights` holds only it.

    The artifact is a serialized `ModelFile`, in the run's runtime and in the input shape of the plan's `imgsz`.

    Attributes:
        precision: One of the runtime's `RUNTIME_PRECISIONS`.
        float_level: For INT8, up to `MAX_FLOAT_LEVEL`. 0 quantizes all but box decoding, and each further level
            keeps more of the most sensitive convolutions in float.
        calibrate_scores: Whether a student's scores are shifted to match the teacher's at the operating point.
    """

    precision: Precision = "fp32"
    float_level: int = 0
    calibrate_scores: bool = True


@dataclass(frozen=True, kw_only=True)
class EvaluateFile(Job):
    """Evaluate the `BuildFile` artifact in `weights` in its runtime. The artifact holds its `Matches`.

    Attributes:
        split: The held-out validation images or the test split, at the `imgsz` of `plan`.
        zoom: The factor by which the images are scaled about their centre.
    """

    split: Literal["holdout", "test"]
    zoom: float = 1.0


@dataclass(frozen=True, kw_only=True)
class TimeFiles(Job):
    """Time the `BuildFile` artifacts in `weights` in alternation, NMS included. The first is the teacher in fp32.

    The result has one of `timings` for each file. Repetitions are added to `steps` until no file's interval of
    `speedup_over_reference` contains 1 and no interval of a latency contains `max_latency`, or up to a limit.

    Attributes:
        reference_index: The index of the reference in `weights`.
        max_latency: In milliseconds.
    """

    reference_index: int = 0
    max_latency: float | None = None


class EvaluateTest(Job):
    """Evaluate a trained model on the test split. The artifact holds its `Matches`."""


class ProfileTraining(Job):
    """Measure the training throughput in images per second, over a few steps."""


class FileTiming(BaseModel, frozen=True):
    """Medians over the repetitions of a `TimeFiles` job, each with its 95% confidence interval.

    `latency_ms * speedup` is the teacher's latency in every timing of a job.
    """

    latency_ms: float
    latency_low: float
    latency_high: float
    speedup: float  # over the teacher in fp32
    speedup_low: float
    speedup_high: float
    speedup_over_reference: float
    speedup_over_reference_low: float
    speedup_over_reference_high: float


class JobReport(BaseModel, frozen=True):
    """What a job measured, and where and when it ran. The field names are columns of the stored tables."""

    map50: float | None = None
    map50_95: float | None = None
    class_ap: tuple[float | None, ...] | None = None  # AP50-95 of each class; None for a class with no objects
    class_recall: tuple[float | None, ...] | None = None
    precision: float | None = None
    recall: float | None = None
    noise: float | None = None  # only in older runs: the standard error of its mAP50-95 minus the teacher's
    distance: float | None = None  # of its outputs from the teacher's
    fps: float | None = None
    latency_ms: float | None = None  # a trial's record holds an estimate of this and of the speed-up
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    timings: tuple[FileTiming, ...] | None = None  # in the order of the files of a `TimeFiles` job
    repetitions: int | None = None  # of a latency measurement
    threads: int | None = None  # of the CPU runtime in a latency measurement
    host: str | None = None  # of a latency measurement: the machine's name, and its CPU or GPU
    score_offsets: tuple[float, ...] | None = None  # added to each class's logit in a built file
    error: str | None = None
    loss_cause: LossCause | None = None  # set only for a lost attempt
    log: str = ""
    started: float = 0.0  # Unix time
    seconds: float = 0.0
    worker: str = ""
    device: str = ""


class JobResult(JobReport, frozen=True):
    """What a worker returns. A job that raised an exception has `error` set."""

    artifact: bytes | None = None  # in the safetensors format


class LostAttempt(JobResult, frozen=True):
    """An attempt whose worker died or hung. The pool runs the job again."""


@dataclass(frozen=True)
class Checkpoint:
    """The state of an unfinished job. The job resumes from it if it is passed as the last of its weights."""

    content: bytes


JobEvent = JobResult | Checkpoint


class Pool(Protocol):
    """Something that runs jobs on workers."""

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobEvent]]:
        """Run `jobs` concurrently, and yield each event as it occurs.

        A job's last event is a `JobResult` that is not a `LostAttempt`.
        """
