"""The Pareto sweep, against the definition of dominance."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ghostgraft.orchestrator.objectives.pareto import compute_front_gaps, find_pareto_front
from ghostgraft.orchestrator.storage.records import TrialRecord


def get_params(trial):
    return trial.params


def create_trial(index, params, points):
    identity = {"name": str(index), "plan": f"{index}=ghost", "trial_id": str(index), "round": 1, "rung": 0}
    return TrialRecord(**identity, status="completed", params=params, gflops=1, map50_95=points / 100)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 5)), max_size=10))
def test_front_and_gaps_match_pairwise_comparison(points):
    trials = [create_trial(index, *point) for index, point in enumerate(points)]
    expected_front = {
        (cost, accuracy)
        for cost, accuracy in points
        if not any(other != (cost, accuracy) and other[0] <= cost and other[1] >= accuracy for other in points)
    }
    front = find_pareto_front(trials, get_params)
    assert [points[trials.index(trial)] for trial in front] == sorted(expected_front)
    expected_gaps = [max(other[1] for other in points if other[0] <= cost) - accuracy for cost, accuracy in points]
    gaps = compute_front_gaps(trials, get_params)
    assert [gaps[trial] for trial in trials] == pytest.approx(expected_gaps)
