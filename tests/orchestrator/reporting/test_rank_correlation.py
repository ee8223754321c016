import pytest

from ghostgraft.orchestrator.reporting.rank_correlation import compute_rank_correlations
from ghostgraft.orchestrator.storage.records import TrialRecord


def test_correlation_counts_the_pairs_of_one_round_that_reached_the_last_rung():
    accuracy_by_rung = {
        (1, "a"): (1, 1, 1),
        (1, "b"): (3, 2, 2),
        (1, "c"): (2, 3, 3),
        (1, "stopped"): (9,),
        (2, "alone"): (0, 0, 9),
    }
    common_fields = {"name": "", "plan": "", "status": "completed", "params": 1, "gflops": 1}
    trials = [
        TrialRecord(**common_fields, round=round_number, trial_id=trial_id, rung=rung, map50_95=accuracy)
        for (round_number, trial_id), accuracies in accuracy_by_rung.items()
        for rung, accuracy in enumerate(accuracies)
    ]
    correlations = compute_rank_correlations(trials, last_rung=2)
    assert [(correlation.pairs, correlation.tau) for correlation in correlations] == [(3, pytest.approx(1 / 3)), (3, 1)]
