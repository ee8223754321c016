"""The decisions that end a search, as stored in result.json. Most field names are documented keys of the summary."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, field_validator

from ghostgraft.workers.jobs import InputShape, Precision, RuntimeName

Verdict = Literal["pass", "inconclusive", "fail"]
Interval = tuple[float, float]  # 95%

DEPLOYMENT_DIRECTORY = "deployment"  # holds only the verified file


class Accuracy(BaseModel, frozen=True):
    map50: float
    map50_95: float


class ClassMetrics(BaseModel, frozen=True):
    """AP50-95 and recall, each for the baseline and then the best model. They are None for a class with no objects."""

    name: str
    ap: tuple[float | None, float | None]
    recall: tuple[float | None, float | None]


class ErrorCounts(BaseModel, frozen=True):
    """The errors of one model at the operating point."""

    misses: int  # objects
    false_alarms: int  # detections
    escapes: int  # images that have an object and no detection
    false_rejects: int  # images that have a detection and no object


class ClassErrors(BaseModel, frozen=True):
    """The errors in one class. A pair is the baseline's count and then the best model's."""

    name: str
    objects: int
    misses: tuple[int, int]
    false_alarms: tuple[int, int]
    intervals: dict[str, Interval] = {}  # of best minus baseline, by the name of the count


class OperatingPoint(BaseModel, frozen=True):
    """The errors of the baseline and of the best model at one confidence threshold."""

    confidence: float
    baseline: ErrorCounts
    best: ErrorCounts
    intervals: dict[str, Interval] = {}  # of best minus baseline, by the name of the count; paired over images
    classes: list[ClassErrors] = []


class Veto(BaseModel, frozen=True):
    """A file that was accepted on validation images, and was beyond the budget on the test split."""

    name: str  # of its row in trials/
    plan: str
    precision: Precision
    difference: float  # in test mAP50-95, from the baseline
    reason: str


class TestResult(BaseModel, frozen=True):
    """The baseline and the best model on the test split."""

    images: int
    baseline: Accuracy
    best: Accuracy
    difference: float  # in mAP50-95, best minus baseline
    interval: Interval  # from a paired bootstrap over images
    classes: list[ClassMetrics] = []
    operating_point: OperatingPoint | None = None
    reads: int = 1  # how many files have been judged on the test split, over all resumes and selects
    vetoes: list[Veto] = []  # in the fallback order


class ZoomMetrics(BaseModel, frozen=True):
    map50_95: float
    misses: int
    false_alarms: int


class ZoomResult(BaseModel, frozen=True):
    """Both models on the validation images, scaled about their centre by `zoom`."""

    zoom: float
    objects: int
    baseline: ZoomMetrics
    best: ZoomMetrics


class FrontPoint(BaseModel, frozen=True):
    """A model that can be exported. Until its file is verified, its metrics are its trial's."""

    number: int = 0  # its 1-based index in the front, which `--point` takes
    name: str  # of its row in trials/
    plan: str
    rung: int
    stopped_early: bool = False  # its training ended before a finalist's would have
    precision: Precision = "fp32"
    params: int
    gflops: float
    map50_95: float  # on the held-out validation images, if the run has any
    drop: float  # in points, on the same images
    latency_ms: float | None
    speedup: float | None  # over the teacher in fp32
    speedup_over_reference: float | None = None
    # The 95% interval of `speedup`, or in formats 1 to 3 its 10th and 90th percentiles. None for an estimate.
    spread: Interval | None
    objection: str | None = None  # the rejection reason, for display only
    rejection_code: str | None = None  # a `RejectionCode`; None if it can be delivered


class Deployment(BaseModel, frozen=True):
    """The verified file, and the conditions under which it was timed."""

    path: Path  # relative to the run's directory in result.json, and absolute in a summary
    runtime: RuntimeName
    precision: Precision
    input_shape: InputShape
    threads: int | None  # None if the runtime is not one of the CPU's
    host: str


class Reference(BaseModel, frozen=True):
    """The fastest file of the unchanged teacher that passes the accuracy rules."""

    precision: Precision
    latency_ms: float
    speedup: float  # over the teacher in fp32
    map50_95: float  # on the same images as the front's


class VerifiedFile(Accuracy, frozen=True):
    """A deployable file that was built, evaluated on validation images and timed."""

    name: str  # the `file_name` of its rows in stages/
    trial_name: str
    precision: Precision
    float_level: int
    artifact: str  # its serialized `ModelFile` in weights/
    score_offsets: tuple[float, ...]  # added to each class's logit; empty if the scores are not calibrated
    latency_ms: float
    speedup: float
    speedup_over_reference: float


class SelectionRecord(BaseModel, frozen=True):
    """What `select` has changed. It applies to delivery only: the search replays under the run's config."""

    number: int = 0  # 0 before any `select`; it increases with each, so that each times and tests again
    limits: dict[str, int | float] = {}  # the settings that replace those of the config
    chosen_trial: str | None = None  # the row of trials/ that `--point` named
    chosen_precision: Precision = "fp32"  # of the file that the front showed for it
    chosen_float_level: int = 0
    trials_to_complete: tuple[str, ...] = ()  # rows of trials/ that were stopped early, and are trained to the end


class Delivery(BaseModel, frozen=True):
    """Everything that a summary shows of a finished search, so that reading a run repeats no statistics."""

    selection: SelectionRecord
    verdict: Verdict
    verdict_reason: str
    deployment: Deployment
    reference: Reference
    baseline_file: VerifiedFile
    best_file: VerifiedFile
    front: list[FrontPoint]
    front_files: list[VerifiedFile]  # one for each point of `front`
    test: TestResult
    zoom: list[ZoomResult]
    weak_classes: list[str]  # the classes that the baseline itself hardly finds

    @field_validator("deployment")
    @classmethod
    def _check_deployment_path(cls, deployment: Deployment) -> Deployment:
        path = deployment.path
        if len(path.parts) != 2 or path.parts[0] != DEPLOYMENT_DIRECTORY or path.name == "..":
            raise ValueError(f"path must name an entry of {DEPLOYMENT_DIRECTORY}/")
        return deployment

    def find_file(self, trial_name: str) -> VerifiedFile | None:
        """Return the delivered file or the front's file of the trial `trial_name`, or None if it has neither."""
        files = [self.best_file, *self.front_files, self.baseline_file]
        return next((file for file in files if file.trial_name == trial_name), None)
