"""The contents of run.json and result.json. The aliases are the stored keys."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from ghostgraft.atomic_write import write_atomically
from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.schedule import Schedule, TrainingSchedule
from ghostgraft.orchestrator.config.schema import DEFAULT_BATCH, ComparisonConfig, RunConfig, SearchConfig
from ghostgraft.orchestrator.storage.delivery import Delivery
from ghostgraft.orchestrator.storage.migrations import FORMAT_VERSION, migrate_manifest
from ghostgraft.orchestrator.storage.records import ComparisonEntry
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Space
from ghostgraft.workers.data.core.box_sizes import BoxSizes
from ghostgraft.workers.jobs import DEFAULT_MAX_DETECTIONS, InputShape, Preprocess
from ghostgraft.workers.recipe import DEFAULT_RECIPE, TrainingRecipe

INITIAL_WEIGHTS_FILE = "given.safetensors"  # a copy of the user's weights, so that a run does not depend on their file

SelectionPolicyName = Literal["multi_objective", "greedy_front", "scalarized", "finetune"]
SlotKind = Literal["cpu", "gpu"]
TeacherOrigin = Literal["trained", "fine-tuned", "given"]


class DatasetRecord(BaseModel, frozen=True):
    """What a run records about its data set."""

    fingerprint: str
    images: dict[str, int]  # the count in each split
    notes: tuple[str, ...]
    has_held_out_split: bool = True
    box_sizes: BoxSizes | None = None
    class_mapping: dict[str, int | None] | None = None  # each data class's index in the model; None matches by name


class _BaseManifest(BaseModel):
    """Everything that is decided before a run's first job."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    format_version: int = FORMAT_VERSION
    config: RunConfig
    imgsz: int
    teacher: TeacherOrigin  # where the weights of `config.model` come from
    schedule: TrainingSchedule
    data: DatasetRecord
    libraries: dict[str, str]  # versions, by package name
    preprocess: Preprocess = "none"  # applied to an image before any model sees it
    fitted_batch: int = DEFAULT_BATCH  # used if the config sets no batch
    recipe: TrainingRecipe = DEFAULT_RECIPE
    max_detections: int = DEFAULT_MAX_DETECTIONS  # per image, in evaluation
    checkpoint_imgsz: int | None = None  # the size at which the user's .pt was trained
    input_shapes: dict[int, InputShape] = {}  # of a deployed file, by each imgsz that a plan may have; default square
    slot_kind: SlotKind | None = None  # where the workers train; None if it was not recorded

    @property
    def batch(self) -> int:
        return self.config.batch or self.fitted_batch

    def get_input_shape(self, imgsz: int) -> InputShape:
        """Return the height and width of the input of a deployed file whose long side is `imgsz`."""
        return self.input_shapes.get(imgsz, (imgsz, imgsz))


class SearchManifest(_BaseManifest):
    config: SearchConfig
    schedule: Schedule
    selection_policy: SelectionPolicyName
    teacher_cpus: int
    model_spec: Annotated[dict[str, Any], Field(alias="blueprint")]
    space: Space
    # Whether every second validation image is withheld from ranking, and used to evaluate the Pareto front.
    uses_holdout: Annotated[bool, Field(alias="holds_out")] = False
    starting_float_level: int = 0  # in a fine-tuning, the `BuildFile.float_level` of the starting model's file

    @property
    def model_specs(self) -> list[dict[str, Any]]:
        return [self.model_spec]

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.model_spec.get("classes", ()))

    @property
    def reduced_image_sizes(self) -> tuple[int, ...]:
        """The sizes below `imgsz` that a plan may choose."""
        return self.space.smaller


class ComparisonManifest(_BaseManifest):
    config: ComparisonConfig
    entries: Annotated[tuple[ComparisonEntry, ...], Field(alias="contenders", min_length=1)]  # the baseline first

    @property
    def model_specs(self) -> list[dict[str, Any]]:
        """In the order of `Job.model_index`."""
        return [entry.model_spec for entry in self.entries]

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.entries[0].model_spec.get("classes", ()))

    @property
    def reduced_image_sizes(self) -> tuple[int, ...]:
        return find_reduced_image_sizes([entry.plan for entry in self.entries], self.imgsz)


Manifest = SearchManifest | ComparisonManifest


class RunResult(BaseModel, frozen=True):
    """How a finished run ended."""

    best: str  # the name of a row in trials/, or for a comparison in stages/
    reason: str
    interval: tuple[float, float] | None = None  # 95%, of the best model's test mAP50-95 minus the baseline's
    delivery: Delivery | None = None  # None for a comparison, and for a search of formats 1 to 3

    @classmethod
    def from_delivery(cls, delivery: Delivery, reason: str) -> Self:
        """Return the result of a search that stopped for `reason`, and then made `delivery`."""
        return cls(
            best=delivery.best_file.trial_name, reason=reason, interval=delivery.test.interval, delivery=delivery
        )


def find_reduced_image_sizes(plans: Iterable[str], imgsz: int) -> tuple[int, ...]:
    """Return the image sizes below `imgsz` that `plans` choose, the largest first."""
    sizes = {Plan.parse(plan).get_imgsz(imgsz) for plan in plans}
    return tuple(sorted((size for size in sizes if size < imgsz), reverse=True))


def read_manifest(directory: RunDirectory) -> Manifest:
    """Read the run.json of any stored format.

    Raises:
        InputError: The file is missing or damaged, or its format is newer than this release.
    """
    path = directory.manifest_file
    if not path.is_file():
        raise InputError(f"{directory.path} holds no run: it has no {path.name}.")
    try:
        fields = migrate_manifest(json.loads(path.read_bytes()))
        if fields["config"]["task"] == "compare":
            return ComparisonManifest.model_validate(fields)
        return SearchManifest.model_validate(fields)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def write_manifest(directory: RunDirectory, manifest: Manifest) -> None:
    """Atomically write `manifest` as the run.json of `directory`."""
    write_atomically(directory.manifest_file, manifest.model_dump_json(indent=1).encode())
