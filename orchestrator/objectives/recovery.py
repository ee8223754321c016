"""Projecting how much accuracy a partly distilled student will have lost when its training ends."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.objectives.scoring import compute_cost_ratio, compute_drop
from ghostgraft.orchestrator.storage.records import TrialRecord

FINALIST_ROUNDS = 2  # the length of a finalist's distillation, in rounds of the progressive strategy

# The loss in mAP50-95 falls as a power of the training length, towards a gain over the teacher.
_RECOVERY_EXPONENT = 0.75
_MAX_GAIN = 1.5  # points
_INHERITED_SHARE = 0.5  # of its parent's training, which a student keeps when it is pruned further
# Points below max_drop. Quantization loses a little, and the test split differs from the validation split.
_CONSERVATIVE_MARGIN = 1.25
_AGGRESSIVE_MARGIN = 0.5


@dataclass(frozen=True)
class TrainedStudent:
    """The latest trial of a plan.

    Attributes:
        trial: It has weights.
        cost_ratio: Its cost divided by the baseline's.
        drop: The points of mAP50-95 that it has less than the baseline.
        trained_rounds: The length of its training, which includes a share of its ancestors'.
    """

    trial: TrialRecord
    cost_ratio: float
    drop: float
    trained_rounds: float

    def project_drop(self, further_rounds: float) -> float:
        """Return the expected `drop` after `further_rounds` of distillation."""
        remaining_share = (self.trained_rounds / (self.trained_rounds + further_rounds)) ** _RECOVERY_EXPONENT
        return min((self.drop + _MAX_GAIN) * remaining_share - _MAX_GAIN, self.drop)


def list_students(config: SearchConfig, baseline: TrialRecord, trials: Sequence[TrialRecord]) -> list[TrainedStudent]:
    """Return one student for each plan that has weights, the costliest first.

    Args:
        config: Supplies the objective.
        baseline: The teacher's trial.
        trials: The trials of complete rounds, in any order.
    """
    students_by_id: dict[str | None, TrainedStudent] = {}
    for trial in sorted((trial for trial in trials if trial.artifact), key=lambda trial: trial.round):
        inherited_rounds = 0.0
        if parent := students_by_id.get(trial.parent):
            inherited_rounds = parent.trained_rounds * (1 if parent.trial.plan == trial.plan else _INHERITED_SHARE)
        students_by_id[trial.trial_id] = TrainedStudent(
            trial, compute_cost_ratio(config, trial, baseline), compute_drop(trial, baseline), 1 + inherited_rounds
        )
    latest_by_plan = {student.trial.plan: student for student in students_by_id.values()}
    return sorted(latest_by_plan.values(), key=lambda student: (-student.cost_ratio, student.trial.plan))


def list_target_drops(max_drop: float, student_count: int) -> list[float]:
    """Return the final drop under `max_drop` that each of `student_count` students aims at, the lowest first."""
    return (max_drop - np.linspace(_CONSERVATIVE_MARGIN, _AGGRESSIVE_MARGIN, student_count)).tolist()
