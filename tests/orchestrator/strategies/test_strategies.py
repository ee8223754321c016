"""One contract for every strategy under both protocols, and then the tests of each strategy."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import SimulatedCrash, TablePool, simulate_run

from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.reporting.summary import summarize_run
from ghostgraft.orchestrator.strategies import STRATEGIES
from ghostgraft.search_spaces.plan import Plan

COSTS = {1: 2.0, 2: 0.1, 3: 0.0, 4: 0.1, 5: 0.6}
# The progressive strategy trains a plan more than once, and has no scratch protocol. See test_progressive.py.
each_strategy = pytest.mark.parametrize("strategy", sorted(STRATEGIES.keys() - {"progressive"}))
each_scalarized_strategy = pytest.mark.parametrize("strategy", ["greedy", "optuna"])
each_protocol = pytest.mark.parametrize("protocol", ["inherit", "scratch"])


def get_stored_results(run):
    return sorted((trial.name, trial.plan, trial.score) for trial in run.trials.rows), run.rounds.rows, run.result


def estimate_trial_count(run):
    strategy = STRATEGIES[run.manifest.config.strategy](run.manifest.space, run.manifest.config)
    return sum(strategy.estimate_round_sizes())


@each_strategy
@settings(max_examples=12)
@given(st.lists(st.floats(-0.5, 3), min_size=1, max_size=5), st.floats(0, 3), st.integers(0, 9))
def test_plans_are_distinct_and_valid_and_the_best_is_within_max_drop(
    tmp_path_factory, strategy, costs, max_drop, seed
):
    pool = TablePool(dict(enumerate(costs, 1)))
    run = simulate_run(tmp_path_factory.mktemp("run"), pool, strategy=strategy, max_drop=max_drop, seed=seed, trials=16)
    plans = [trial.plan for trial in run.trials.rows if trial.rung == 0]
    assert len(plans) == len(set(plans)) > 1
    assert {choice for plan in plans for choice in Plan.parse(plan)} <= set(run.manifest.space.choices)
    assert len(plans) - 1 <= estimate_trial_count(run)
    summary = summarize_run(run)
    assert summary.best.score >= summary.baseline.score or strategy == "ladder"
    assert summary.best.map50_95 >= summary.baseline.map50_95 - max_drop / 100 - 1e-9


@each_strategy
@each_protocol
def test_completion_order_has_no_effect_even_on_ties(tmp_path, strategy, protocol):
    tied_costs = dict.fromkeys(range(1, 6), 0.1)
    first_run, second_run = (
        simulate_run(
            tmp_path / str(seed), TablePool(tied_costs, shuffle_seed=seed), strategy=strategy, protocol=protocol
        )
        for seed in (1, 2)
    )
    assert get_stored_results(first_run) == get_stored_results(second_run)


@each_strategy
@each_protocol
def test_crash_after_every_job_loses_and_repeats_no_job(tmp_path, strategy, protocol):
    run_settings = {"strategy": strategy, "protocol": protocol, "trials": 12}
    reference_pool = TablePool(COSTS)
    reference_run = simulate_run(tmp_path / "reference", reference_pool, **run_settings)
    jobs = []
    resumed_run = None
    while not resumed_run:
        pool = TablePool(COSTS, shuffle_seed=len(jobs), crash_after=1)
        try:
            resumed_run = simulate_run(tmp_path / "resumed", pool, **({} if jobs else run_settings))
        except SimulatedCrash:
            assert pool.jobs
        jobs += pool.jobs
    assert Counter(job.name for job in jobs) == Counter(job.name for job in reference_pool.jobs)
    assert get_stored_results(resumed_run) == get_stored_results(reference_run)


@each_scalarized_strategy
def test_larger_budget_adds_rounds_and_repeats_no_job(tmp_path, strategy):
    first_pool = TablePool(COSTS)
    second_pool = TablePool(COSTS)
    short_run = simulate_run(tmp_path / "run", first_pool, strategy=strategy, rounds=1)
    longer_run = simulate_run(tmp_path / "run", second_pool, rounds=3)
    reference_run = simulate_run(tmp_path / "reference", TablePool(COSTS), strategy=strategy, rounds=3)
    assert (len(short_run.rounds.rows), len(longer_run.rounds.rows)) == (1, 3)
    assert short_run.result.reason == "reached the limit of rounds=1"
    assert not {job.name for job in first_pool.jobs} & {job.name for job in second_pool.jobs}
    assert longer_run.rounds.rows == reference_run.rounds.rows


@each_strategy
def test_failed_trials_are_recorded_and_the_search_continues(tmp_path, strategy):
    pool = TablePool(COSTS, should_fail=lambda job: 5 in job.plan.sites and job.name[0].isdigit())
    run = simulate_run(tmp_path, pool, strategy=strategy)
    failed_trials = [trial for trial in run.trials.rows if trial.status == "failed"]
    assert failed_trials
    assert all(trial.score is None and trial.error.startswith("OutOfMemoryError") for trial in failed_trials)
    assert get_best_trial(run).plan == "2=ghost,3=ghost,4=ghost"


@each_strategy
def test_baseline_is_delivered_if_no_plan_is_within_max_drop(tmp_path, strategy):
    run = simulate_run(tmp_path, TablePool({1: 0.2, 2: 0.2}), strategy=strategy, max_drop=0.1)
    assert run.rounds.rows[0].score > run.baseline.score
    assert get_best_trial(run).plan == ""


def test_greedy_follows_the_rule_of_the_paper(tmp_path):
    run = simulate_run(tmp_path, TablePool(COSTS))
    winner_sites = [Plan.parse(record.plan).sites for record in run.rounds.rows]
    assert winner_sites == [(3,), (2, 3), (2, 3, 4), (2, 3, 4, 5), (1, 2, 3, 4, 5)]
    round_sizes = Counter(trial.round for trial in run.trials.rows if trial.round and trial.rung == 0)
    assert round_sizes == {1: 5, 2: 4, 3: 3, 4: 2, 5: 1}
    assert run.baseline.score == pytest.approx(0.94 * 0.5 - 0.06)
    assert run.rounds.rows[2].score == pytest.approx(0.94 * 0.498 - 0.06 * 0.85)
    assert get_best_trial(run).plan == "2=ghost,3=ghost,4=ghost"


def test_greedy_stops_at_the_first_winner_below_the_baseline(tmp_path):
    run = simulate_run(tmp_path, TablePool({1: 0.0, 2: 0.7, 3: 0.8, 4: 0.9}))
    assert run.result.reason == "the winner of round 2 scored below the baseline"
    assert len(run.rounds.rows) == 2


def test_optuna_learns_to_avoid_sensitive_sites(tmp_path):
    costs = {site: 3.0 if site % 3 == 0 else 0.0 for site in range(1, 13)}
    run = simulate_run(tmp_path, TablePool(costs), strategy="optuna")
    late_plans = [Plan.parse(trial.plan) for trial in run.trials.rows if trial.rung == 0 and trial.round > 4]
    sensitive_site_count = sum(costs[site] > 0 for plan in late_plans for site in plan.sites)
    assert sensitive_site_count / len(late_plans) < 1  # random sampling gives 2
    assert len(Plan.parse(get_best_trial(run).plan)) >= 7
    assert run.result.reason == "reached the limit of trials=64"


@each_scalarized_strategy
def test_option_that_adds_parameters_is_selected_where_it_gains_enough_accuracy(tmp_path, strategy):
    run = simulate_run(tmp_path, TablePool({1: 3, 2: 0.1, 3: 0.1}), options=("ghost", "wide"), strategy=strategy)
    assert get_best_trial(run).plan == "1=wide,2=ghost,3=ghost"
    assert sum(trial.round > 0 and trial.rung == 0 for trial in run.trials.rows) == estimate_trial_count(run)
