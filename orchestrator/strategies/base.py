"""A strategy reads the history and proposes the next round. It runs no jobs and keeps no state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Protocol, Self

from ghostgraft.orchestrator.objectives.cost_model import CostModel
from ghostgraft.orchestrator.storage.records import RoundRecord, TrialRecord
from ghostgraft.search_spaces.plan import Choice, Plan


@dataclass(frozen=True)
class Measurements:
    """What a multi-objective search measures before its first round.

    Attributes:
        cost_model: Gives a plan's cost relative to the baseline's.
        base_plans: Choices of head levels and image size to build plans on, the most conservative first.
        sensitivity: How far each atomic choice, alone, moves the model's outputs from the teacher's.
    """

    cost_model: CostModel
    base_plans: list[Plan]
    sensitivity: dict[Choice, float]


@dataclass(frozen=True)
class Round:
    """A complete round.

    Attributes:
        trials: The highest rung that each plan reached, sorted by plan text.
        winner: None if every trial failed.
        first_rung_trials: Rung 0 of each plan.
    """

    trials: list[TrialRecord]
    winner: TrialRecord | None
    first_rung_trials: list[TrialRecord]

    @classmethod
    def from_records(cls, record: RoundRecord, sorted_trials: Sequence[TrialRecord]) -> Self:
        """Join the `record` of a round with its `sorted_trials`, which are sorted by plan and then by rung."""
        highest_rungs = {trial.trial_id: trial for trial in sorted_trials}
        winner = highest_rungs[record.trial_id] if record.trial_id else None
        return cls(list(highest_rungs.values()), winner, [trial for trial in sorted_trials if trial.rung == 0])


@dataclass(frozen=True)
class History:
    """The complete rounds. An incomplete one is omitted, so that after a crash it is proposed again unchanged."""

    baseline: TrialRecord
    rounds: list[Round]
    measured: Measurements | None  # only if the selection policy measures sensitivity

    @classmethod
    def from_records(
        cls,
        trials: Sequence[TrialRecord],
        rounds: Sequence[RoundRecord],
        last_rung: int,
        measured: Measurements | None = None,
    ) -> Self:
        """Build the history from the store.

        Args:
            trials: All rows of trials/.
            rounds: All rows of rounds/.
            last_rung: The last rung of a round. The finalists' rows, which are above it, are omitted.
            measured: The measurements, if the policy takes any.
        """
        trials_by_round: dict[int, list[TrialRecord]] = {}
        for trial in sorted(trials, key=lambda trial: (trial.plan, trial.rung)):
            if trial.rung <= last_rung:
                trials_by_round.setdefault(trial.round, []).append(trial)
        # If every trial of the first round failed, the search failed. Resuming proposes that round again.
        counted_records = dropwhile(lambda record: not record.plan, rounds)
        complete_rounds = [Round.from_records(record, trials_by_round[record.round]) for record in counted_records]
        return cls(trials_by_round[0][0], complete_rounds, measured)

    @property
    def trials(self) -> list[TrialRecord]:
        return [trial for complete_round in self.rounds for trial in complete_round.trials]


@dataclass(frozen=True)
class Proposal:
    """The plans of the next round. By default they start from the teacher's weights.

    Attributes:
        plans: They are distinct.
        parent: The trial whose replacement blocks all of them inherit.
        sources: For some plans, the student to start from. It has the same plan, or one with less pruning.
    """

    plans: list[Plan]
    parent: TrialRecord | None = None
    sources: Mapping[Plan, TrialRecord] = field(default_factory=dict)


@dataclass(frozen=True)
class Done:
    """The end of the rounds. The `reason` is for display only, after "Stopped: "."""

    reason: str


class Strategy(Protocol):
    def propose(self, history: History) -> Proposal | Done:
        """Return plans from the space: untried ones, or those of `sources`.

        The same `history` must always give the same result.
        """

    def estimate_round_sizes(self) -> list[int]:
        """Return the number of plans in each round of the longest search that the budget allows."""


def find_reached_limit(
    round_count: int, trial_count: int, *, max_rounds: int | None, max_trials: int | None
) -> Done | None:
    """Return a `Done` that names the limit, if `round_count` has reached `max_rounds` or `trial_count` `max_trials`.

    A maximum of None means no limit.
    """
    if max_rounds is not None and round_count >= max_rounds:
        return Done(f"reached the limit of rounds={max_rounds}")
    if max_trials is not None and trial_count >= max_trials:
        return Done(f"reached the limit of trials={max_trials}")
    return None
