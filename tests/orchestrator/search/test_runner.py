import re
from types import SimpleNamespace

import pytest
from simulation import SimulatedCrash, TablePool, simulate_run

from ghostgraft import InputError, SearchError, Watcher, show
from ghostgraft.orchestrator import progress
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.storage.run_writer import reopen_run
from ghostgraft.workers.jobs import EvaluateFile, Train

NINE_COSTS = {site: site / 20 for site in range(1, 10)}


def count_first_round_trials(run):
    """Return the number of trials in each rung."""
    rungs = range(len(run.manifest.schedule.rung_steps))
    return [sum(trial.round == 1 and trial.rung == rung for trial in run.trials.rows) for rung in rungs]


@pytest.mark.parametrize(
    ("protocol", "early_stopping", "expected_counts"),
    [
        ("inherit", True, [9, 2]),
        ("inherit", False, [9, 9]),
        ("scratch", True, [9, 3, 2]),
        ("scratch", False, [9, 9, 9]),
    ],
)
def test_early_stopping_promotes_only_the_best(tmp_path, protocol, early_stopping, expected_counts):
    run = simulate_run(tmp_path, TablePool(NINE_COSTS), protocol=protocol, early_stopping=early_stopping, rounds=1)
    assert count_first_round_trials(run) == expected_counts
    assert run.rounds.rows[0].plan == "1=ghost"


def test_no_trial_is_stopped_before_any_has_learned(tmp_path):
    class SlowStartPool(TablePool):
        def compute_result(self, job):
            result = super().compute_result(job)
            is_first_rung = job.plan and isinstance(job, Train) and not job.completed_steps
            return result.model_copy(update={"map50": 0.0, "map50_95": 0.0}) if is_first_rung else result

    run = simulate_run(tmp_path, SlowStartPool(NINE_COSTS), protocol="scratch", rounds=1)
    assert count_first_round_trials(run) == [9, 9, 3]


def test_scratch_gives_the_winner_a_whole_training_and_no_teacher_weights(tmp_path):
    pool = TablePool({1: 0.05, 2: 0.1, 3: 0.15})
    run = simulate_run(tmp_path, pool, protocol="scratch", rounds=2)
    winner_jobs = [job for job in pool.jobs if job.name.startswith(run.rounds.rows[1].trial_id)]
    intervals = [(job.completed_steps, job.steps, len(job.weights)) for job in winner_jobs]
    assert intervals == [(0, 100, 0), (100, 100, 1), (200, 200, 1)]


def test_greedy_round_inherits_the_distilled_weights_of_the_previous_winner(tmp_path):
    pool = TablePool({1: 0.05, 2: 0.1, 3: 0.15})
    run = simulate_run(tmp_path, pool, rounds=2)
    inherited_files = {job.weights[-1].name for job in pool.jobs if job.name.startswith("002") and job.name[-1] in "01"}
    assert inherited_files == {f"{run.rounds.rows[0].trial_id}-1.safetensors"}


def test_aggressive_finalist_is_delivered_if_it_recovers_to_within_max_drop(tmp_path):
    class RecoveringPool(TablePool):
        def compute_result(self, job):
            result = super().compute_result(job)
            is_aggressive_finalist = re.search(r"-2($|-)", job.name) and len(job.plan) == 2
            return result.model_copy(update={"map50": 0.499, "map50_95": 0.499}) if is_aggressive_finalist else result

    costs = {1: 0.0, 2: 0.3}
    unrecovered_run = simulate_run(tmp_path / "unrecovered", TablePool(costs), max_drop=0.2)
    recovered_run = simulate_run(tmp_path / "recovered", RecoveringPool(costs), max_drop=0.2)
    assert get_best_trial(unrecovered_run).plan == "1=ghost"
    assert get_best_trial(recovered_run).plan == "1=ghost,2=ghost"


def test_test_split_is_read_for_two_files_only_and_followed_only_by_the_zoom_report(tmp_path):
    pool = TablePool({1: 0.05, 2: 0.1, 3: 0.5})
    run = simulate_run(tmp_path, pool)
    is_test = [isinstance(job, EvaluateFile) and job.split == "test" for job in pool.jobs]
    assert is_test == [False] * (len(pool.jobs) - 6) + [True] * 2 + [False] * 4
    assert {job.zoom for job in pool.jobs[-4:]} == {0.67, 1.5}
    test_records = [record for record in run.auxiliary_jobs.rows if record.kind == "test"]
    assert {record.trial_name for record in test_records} == {run.baseline.name, get_best_trial(run).name}


def test_score_uses_the_configured_weights_and_objective(tmp_path):
    run = simulate_run(tmp_path, TablePool({1: 1.0}), accuracy_weight=0.5, size_weight=0.2, objective="flops")
    assert run.rounds.rows[0].score == pytest.approx(0.5 * 0.49 - 0.2 * 1.5 / 2)


def test_block_that_cannot_be_fitted_is_excluded(tmp_path):
    run = simulate_run(tmp_path, TablePool({1: 0, 2: 0}, should_fail=lambda job: job.name == "graft-1-ghost"))
    assert {trial.plan for trial in run.trials.rows} == {"", "2=ghost"}


@pytest.mark.parametrize("prefix", ["teacher-300", "000", "graft", "build", "check", "speed", "test"])
def test_failure_of_a_required_job_fails_the_run_and_resume_retries_it(tmp_path, prefix):
    with pytest.raises(SearchError, match="OutOfMemoryError"):
        simulate_run(tmp_path, TablePool({1: 0, 2: 0}, should_fail=lambda job: job.name.startswith(prefix)))
    summary = show(tmp_path)
    assert summary.state == "failed"
    assert "OutOfMemoryError" in summary.reason
    assert get_best_trial(simulate_run(tmp_path, TablePool({1: 0, 2: 0}))).plan == "1=ghost,2=ghost"
    assert show(tmp_path).state == "finished"


def test_search_fails_if_every_candidate_fails(tmp_path):
    with pytest.raises(SearchError, match=r"Every candidate failed.*OutOfMemoryError"):
        simulate_run(tmp_path, TablePool({1: 0, 2: 0}, should_fail=lambda job: job.name.startswith("001")))
    summary = show(tmp_path)
    assert (summary.state, summary.failed_trials) == ("failed", 2)
    assert get_best_trial(simulate_run(tmp_path, TablePool({1: 0, 2: 0}), rounds=1)).plan == "1=ghost"


def test_remaining_time_reaches_zero_with_the_last_job(tmp_path):
    estimates = []

    class EtaWatcher(Watcher):
        def progress(self, progress):
            estimates.append(progress.seconds_left)

    simulate_run(tmp_path, TablePool(dict.fromkeys(NINE_COSTS, 0)), EtaWatcher())
    assert estimates[0] is None
    assert estimates[1] > estimates[len(estimates) // 2] > estimates[-1] == pytest.approx(0, abs=1e-6)


def test_latency_measurements_do_not_lower_the_estimated_throughput(monkeypatch):
    eta = progress.EtaEstimator()
    fake_time = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(progress, "time", fake_time)
    eta.remaining_work = 25
    eta.record_work(2, seconds=4)
    fake_time.monotonic = lambda: 150
    eta.exclude_work(3, seconds=50)
    assert eta.seconds_left == 40


def test_run_has_one_writer_and_is_running_only_while_it_has_one(tmp_path):
    with pytest.raises(SimulatedCrash):
        simulate_run(tmp_path, TablePool(NINE_COSTS, crash_after=1))
    assert (show(tmp_path).state, show(tmp_path).baseline) == ("interrupted", None)
    with reopen_run(tmp_path):
        assert show(tmp_path).state == "running"
        with pytest.raises(InputError, match="still running"):
            simulate_run(tmp_path, TablePool(NINE_COSTS))


def test_run_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer ghostgraft"):
        show(tmp_path)
