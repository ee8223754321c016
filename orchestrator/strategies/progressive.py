"""Each round distils a few plans near `max_drop`, and each starts from the weights of an earlier student.

A student that is projected to end with room to spare is pruned further, and one near the limit is trained further. So
almost every step of the search ends up in a finalist.
"""

from collections.abc import Sequence

import numpy as np

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.objectives.recovery import (
    FINALIST_ROUNDS,
    TrainedStudent,
    list_students,
    list_target_drops,
)
from ghostgraft.orchestrator.storage.records import TrialRecord
from ghostgraft.orchestrator.strategies.base import Done, History, Proposal, find_reached_limit
from ghostgraft.orchestrator.strategies.pruning_path import PruningPath
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Space

_ROUND_SIZE = 2
_DEFAULT_ROUNDS = 3

# The rest is in positions on the `PruningPath`: 0 is the baseline's cost, and 1 the lowest.
_FIRST_POSITIONS = (0.4, 0.75)
_MIN_POSITION = 0.05
_RESOLUTION = 0.05  # a student this near to a target is trained further, and not pruned
_MAX_ADVANCE = 0.25  # in one round
_RESTART_MARGIN = 0.1  # a plan that starts from the teacher in a later round gets less training
_DROP_TOLERANCE = 0.3  # points, by which a student that is on course may be projected to miss its aim
_MIN_SLOPE = 6.0  # points of mAP50-95 lost over the whole path
_MAX_SLOPE = 25.0
_ROUNDS_LOST_PER_POSITION = 5.0  # by pruning a parent


class ProgressiveStrategy:
    def __init__(self, space: Space, config: SearchConfig) -> None:
        self._space = space
        self._config = config

    def propose(self, history: History) -> Proposal | Done:
        assert history.measured
        config = self._config
        max_rounds = config.rounds if config.rounds or config.trials else _DEFAULT_ROUNDS
        round_count, trial_count = len(history.rounds), len(history.trials)
        if done := find_reached_limit(round_count, trial_count, max_rounds=max_rounds, max_trials=config.trials):
            return done
        plan_count = min(_ROUND_SIZE, config.trials - trial_count) if config.trials else _ROUND_SIZE
        path = PruningPath(self._space, config, history.measured)
        students = list_students(config, history.baseline, history.trials)
        if students:
            further_rounds = max(len(self.estimate_round_sizes()) - round_count, 1) + FINALIST_ROUNDS
            positions = _choose_positions(
                path, students, list_target_drops(config.max_drop, plan_count), further_rounds
            )
        else:
            positions = np.linspace(*_FIRST_POSITIONS, plan_count).tolist()

        excluded_plans = {Plan(), *(Plan.parse(trial.plan) for trial in history.trials if trial.error)}
        parents: dict[Plan, TrialRecord | None] = {}
        for position in positions:
            for nearby_position in _list_nearby_positions(max(position, path.min_position)):
                plan, parent = _find_plan(path, students, nearby_position)
                if plan not in excluded_plans and plan not in parents:
                    parents[plan] = parent
                    break
        if not parents:
            return Done("no plan that has not failed lowers the cost")
        return Proposal(list(parents), sources={plan: parent for plan, parent in parents.items() if parent})

    def estimate_round_sizes(self) -> list[int]:
        config = self._config
        trial_count = config.trials or _ROUND_SIZE * (config.rounds or _DEFAULT_ROUNDS)
        sizes = [min(remaining_count, _ROUND_SIZE) for remaining_count in range(trial_count, 0, -_ROUND_SIZE)]
        return sizes[: config.rounds]


def _choose_positions(
    path: PruningPath, students: Sequence[TrainedStudent], target_drops: Sequence[float], further_rounds: int
) -> list[float]:
    """Return the position at which a student is expected to end with each of `target_drops`."""
    positions = np.array([path.get_position(student.cost_ratio) for student in students])  # ascending
    drops = np.array([student.project_drop(further_rounds) for student in students])
    slope = _MIN_SLOPE
    if np.ptp(positions) > 2 * _RESOLUTION:
        slope = np.clip(np.polyfit(positions, drops, 1)[0], _MIN_SLOPE, _MAX_SLOPE)

    targets: list[float] = []
    for target_drop in target_drops:
        estimates = positions + np.minimum((target_drop - drops) / slope, _MAX_ADVANCE)
        on_course_indices = np.flatnonzero(drops <= target_drop + _DROP_TOLERANCE)
        if len(on_course_indices):
            index = on_course_indices[-1]
            target = max(estimates[index], positions[index])
            if index + 1 < len(students):  # the next cheaper student is off course, so the limit is between the two
                bracket = slice(index, index + 2)
                target = min(target, np.interp(target_drop, drops[bracket], positions[bracket]))
        elif drops.min() <= max(target_drops) or (targets and target_drop == max(target_drops)):
            target = positions[drops.argmin()]  # starting again would discard all training so far
        else:
            target = np.median(estimates) - _RESTART_MARGIN
        targets.append(target)
    return np.clip(targets, _MIN_POSITION, 1).tolist()


def _list_nearby_positions(position: float) -> list[float]:
    """Return `position`, and then alternatives for the case that its plan is taken, the nearest first."""
    distances = np.arange(2 * _RESOLUTION, 1, 2 * _RESOLUTION).tolist()
    alternatives = [position + sign * distance for distance in distances for sign in (1, -1)]
    return [position, *dict.fromkeys(min(alternative, 1) for alternative in alternatives if alternative > 0)]


def _find_plan(
    path: PruningPath, students: Sequence[TrainedStudent], position: float
) -> tuple[Plan, TrialRecord | None]:
    """Return a plan at `position`, and the trial whose weights it starts from. None stands for the teacher."""

    def get_distance(student: TrainedStudent) -> float:
        return position - path.get_position(student.cost_ratio)

    def can_be_parent(student: TrainedStudent) -> bool:
        plan = Plan.parse(student.trial.plan)
        if abs(get_distance(student)) <= _RESOLUTION and path.is_within_limits(plan):
            return True
        return get_distance(student) >= 0 and not plan.blocks  # a block is fitted to the teacher's layer

    parent = max(
        filter(can_be_parent, students),
        key=lambda student: student.trained_rounds - _ROUNDS_LOST_PER_POSITION * abs(get_distance(student)),
        default=None,
    )
    if not parent:
        plan = path.find_plan(position)
        return plan, next((student.trial for student in students if student.trial.plan == str(plan)), None)
    parent_plan = Plan.parse(parent.trial.plan)
    if get_distance(parent) <= _RESOLUTION and path.is_within_limits(parent_plan):
        return parent_plan, parent.trial
    return path.find_plan(position, parent_plan), parent.trial
