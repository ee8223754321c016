"""The two protocols for scoring a plan. Each turns a rung of a candidate into a job."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ghostgraft.orchestrator.config.schedule import Schedule
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.search_spaces.plan import Choice, Plan
from ghostgraft.workers.jobs import CompressionMethod, Distill, Job, Train

_MIN_REPEATED_EPOCHS = 10


@dataclass(frozen=True)
class Candidate:
    """A plan in a round, with the weights that its next rung can start from."""

    plan: Plan
    round: int
    parent: str | None = None  # the `trial_id` of the trial that it builds on
    parent_weights: Path | None = None
    previous_weights: Path | None = None  # from its previous rung, or from the trial that it is pruned from
    source_plan: Plan | None = None  # the plan of `previous_weights`, if it is not `plan`

    @property
    def trial_id(self) -> str:
        return f"{self.round:03}-{self.plan.digest}"

    def format_job_name(self, rung: int) -> str:
        return f"{self.trial_id}-{rung}"


class ScoringProtocol(Protocol):
    def create_job(self, candidate: Candidate, rung: int) -> Job:
        """Return the job that takes `candidate` through `rung`, and validates it."""


@dataclass(frozen=True)
class InheritProtocol:
    """Composes a student from the teacher's pruned weights and the fitted replacement blocks, and distils it."""

    schedule: Schedule
    seed: int
    teacher_weights: Path
    block_weights: Mapping[Choice, Path]

    def create_job(self, candidate: Candidate, rung: int) -> Job:
        # The candidates of a rung see the same batches, which pairs their comparison. Each round sees new ones, unless
        # every job covers the images many times: then the teacher's outputs are cached from the earlier rounds.
        repeats_batches = self.schedule.rung_steps[0] >= _MIN_REPEATED_EPOCHS * self.schedule.steps_per_epoch
        batches_key = str(self.seed) if repeats_batches else f"{self.seed},{candidate.round},{rung}"
        return Distill(
            name=candidate.format_job_name(rung),
            plan=candidate.plan,
            weights=(self.teacher_weights, *self._list_student_weights(candidate)),
            is_composed=bool(candidate.previous_weights) and not candidate.source_plan,
            source_plan=candidate.source_plan,
            steps=self.schedule.rung_steps[rung] if rung <= self.schedule.last_rung else self.schedule.finalist_steps,
            seed=zlib.crc32(batches_key.encode()),
        )

    def _list_student_weights(self, candidate: Candidate) -> list[Path]:
        if candidate.previous_weights:
            return [candidate.previous_weights]
        weights = [self.block_weights[choice] for choice in candidate.plan.blocks.items()]
        if candidate.parent_weights and CompressionMethod.from_plan(candidate.plan).can_reuse_weights:
            weights.append(candidate.parent_weights)
        return weights


@dataclass(frozen=True)
class ScratchProtocol:
    """Trains a candidate from random weights, as the teacher was trained. A rung is an interval of that training."""

    schedule: Schedule
    seed: int

    def create_job(self, candidate: Candidate, rung: int) -> Job:
        return Train(
            name=candidate.format_job_name(rung),
            plan=candidate.plan,
            weights=(candidate.previous_weights,) if candidate.previous_weights else (),
            steps=self.schedule.rung_steps[rung],
            completed_steps=sum(self.schedule.rung_steps[:rung]),
            total_steps=self.schedule.training_steps,
            seed=self.seed,
        )


def create_protocol(run: SearchRun, block_weights: Mapping[Choice, Path] | None = None) -> ScoringProtocol:
    """Return the protocol of `run`. Only a candidate that has no previous weights needs `block_weights`."""
    config, schedule = run.manifest.config, run.manifest.schedule
    if config.protocol == "scratch":
        return ScratchProtocol(schedule, config.seed)
    return InheritProtocol(schedule, config.seed, run.get_teacher_weights(), block_weights or {})
