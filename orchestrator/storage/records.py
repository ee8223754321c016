"""The immutable records of a run. The fields of a table's record are its Parquet columns."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ghostgraft.search_spaces.model_names import get_display_name
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Size
from ghostgraft.workers.jobs import JobReport

AuxiliaryJobKind = Literal[
    "teacher",  # one checkpoint interval of the teacher's training
    "prepare",  # block fitting
    "measure",  # sensitivity measurement
    "build",  # of a deployable file
    "check",  # hold-out evaluation
    "zoom",  # hold-out evaluation on scaled images
    "speed",  # latency measurement
    "test",  # evaluation on the test split
    "lost",  # an attempt at any job, whose worker died or timed out
    "probe",  # a few training steps, timed for the cost estimate
    "train",  # one training in a comparison
]


class _JobIdentity(BaseModel, frozen=True):
    """A separate base class, so that these are the first columns of a table."""

    name: str
    plan: str
    status: Literal["completed", "failed"]


class JobRecord(JobReport, _JobIdentity, frozen=True):
    """A job that has ended."""

    steps: int = 0
    artifact: str | None = None  # its file in weights/, which is deleted once no job can need it


class AuxiliaryJobRecord(JobRecord, frozen=True):
    """A row of stages/: any job that is not a trial."""

    kind: AuxiliaryJobKind
    trial_name: str | None = None  # the row of trials/ whose model the job builds or evaluates
    file_name: str | None = None  # the deployable file that the job builds or evaluates
    contender: str | None = None  # in a comparison, the label of the entry
    seed: int | None = None  # in a comparison


class TrialRecord(JobRecord, frozen=True):
    """A row of trials/: one rung of one plan. Its latency and speed-up are estimates. The baseline is round 0."""

    trial_id: str
    round: int
    rung: int
    parent: str | None = None  # the trial whose weights this one started from
    params: int
    gflops: float
    score: float | None = None


ModelRecord = TrialRecord | AuxiliaryJobRecord  # a trained model: a search's trial, or a comparison's training


class RoundRecord(BaseModel, frozen=True):
    """A row of rounds/: a finished round, with its best trial if any completed the last rung."""

    round: int
    trial_id: str | None = None
    plan: str | None = None
    score: float | None = None


class ComparisonEntry(BaseModel):
    """One model under one plan in a comparison. The aliases are the keys in run.json."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    label: str = Field(pattern="^[a-z]$")  # restricted, because it is part of file names
    model: str
    plan: str
    model_spec: Annotated[dict[str, Any], Field(alias="blueprint")]
    size: Size
    initial_weights: Annotated[str | None, Field(alias="given")] = None  # a file in weights/, if the model is a .pt

    @property
    def name(self) -> str:
        plan_suffix = f" with {Plan.parse(self.plan).format_summary()}" if self.plan else ""
        return get_display_name(self.model) + plan_suffix

    @property
    def model_file(self) -> str:
        """The path of its exported model, relative to the run's directory."""
        return f"models/{self.label}.pt"
