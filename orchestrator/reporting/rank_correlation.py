"""How well the early rungs predicted the ranking at the last one, which early stopping relies on."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from pydantic import BaseModel

from ghostgraft.orchestrator.storage.records import TrialRecord


class RankCorrelation(BaseModel, frozen=True):
    """Between one early rung and the last."""

    rung: int
    pairs: int  # of trials of the same round, which both reached the last rung
    tau: float  # Kendall's, of their mAP50-95: 1 if every pair kept its order, and -1 if every pair reversed it


def compute_rank_correlations(trials: Sequence[TrialRecord], last_rung: int) -> list[RankCorrelation]:
    """Return the correlation of each rung before `last_rung`, or nothing if no round has two `trials` at that rung."""
    accuracies = {(trial.trial_id, trial.rung): trial.map50_95 for trial in trials if trial.map50_95 is not None}
    trial_ids_by_round = defaultdict(list)
    for trial in trials:
        if trial.round and trial.rung == last_rung and trial.map50_95 is not None:
            trial_ids_by_round[trial.round].append(trial.trial_id)
    pairs = [pair for trial_ids in trial_ids_by_round.values() for pair in combinations(trial_ids, 2)]
    if not pairs:
        return []

    def compare_pair(pair: tuple[str, str], rung: int) -> int:
        first, second = (accuracies[trial_id, rung] for trial_id in pair)
        return (first > second) - (first < second)

    def compute_tau(rung: int) -> float:
        return sum(compare_pair(pair, rung) * compare_pair(pair, last_rung) for pair in pairs) / len(pairs)

    return [RankCorrelation(rung=rung, pairs=len(pairs), tau=compute_tau(rung)) for rung in range(last_rung)]
