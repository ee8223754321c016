"""The default strategy in the real space of a yolov5n, with simulated learning curves."""

import math
from collections import Counter
from functools import cache

import pytest
from simulation import SimulatedCrash, TablePool, create_latency_result, simulate_run

from ghostgraft import InputError
from ghostgraft.orchestrator.reporting.summary import summarize_run
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.space_builder import build_space
from ghostgraft.workers.jobs import Distill, JobResult, MeasureLatency, MeasureSensitivity


@cache
def get_space():
    model = load_model("yolov5n").with_classes(("crack", "chip")).model
    return build_space(model, 128, "full", max_box_side=60).prefer_pruning()


def compute_speedup(plan):
    flops_ratio = get_space().size(plan).gflops / get_space().size(Plan()).gflops
    return 1 / (0.05 + flops_ratio * (0.65 if "activation" in plan.sites else 0.95))


class LearningPool(TablePool):
    """A student loses more at higher speed-ups, and less after more steps. Its artifact is its total step count.

    Args:
        difficulty: Points lost for each doubling of the speed, after 300 steps.
    """

    def __init__(self, difficulty, **options):
        super().__init__({}, **options)
        self._difficulty = difficulty

    def compute_result(self, job):
        if self._should_fail(job):
            return JobResult(error="Boom")
        if isinstance(job, MeasureLatency):
            return create_latency_result(compute_speedup(job.plan))
        if isinstance(job, MeasureSensitivity):
            return JobResult(distance=math.log(compute_speedup(job.plan)) ** 2)
        artifact = b"teacher" if job.steps else None
        if isinstance(job, Distill) and job.steps:
            total_steps = job.steps + sum(int(path.read_bytes()) for path in job.weights[1:])
            artifact = str(total_steps).encode()
            lost_points = self._difficulty * math.log2(compute_speedup(job.plan)) * (300 / total_steps) ** 0.7 - 1
            self.accuracies[job.plan] = 0.5 - lost_points / 100
        removes_p3 = "p3" in get_space().get_removed_sites(job.plan)
        accuracy = self.accuracies.get(job.plan, 0.1 if removes_p3 else 0.48 if job.plan else 0.5)
        return JobResult(map50=accuracy, map50_95=accuracy, class_ap=(accuracy, accuracy), artifact=artifact)


def run_search(run_directory, difficulty, accuracies=None, pool_options=(), **settings):
    pool = LearningPool(difficulty, **dict(pool_options))
    pool.accuracies = {} if accuracies is None else accuracies
    settings = {"search_space": get_space(), "space": "full", "precision": "fp32"} | settings
    if (run_directory / "run.json").exists():
        settings = {name: value for name, value in settings.items() if name == "rounds"}
    return simulate_run(run_directory, pool, **settings), pool


def get_trial_keys(run):
    return sorted((trial.name, trial.plan, trial.parent, trial.steps) for trial in run.trials.rows)


@pytest.mark.parametrize("difficulty", [0.5, 1.5, 2.5, 4])
def test_delivered_plan_has_half_the_speed_that_the_whole_budget_could_reach_with_hindsight(tmp_path, difficulty):
    run, _ = run_search(tmp_path, difficulty)
    summary = summarize_run(run)
    schedule = run.manifest.schedule
    total_steps = 3 * schedule.rung_steps[0] + schedule.finalist_steps
    limit = min(2 ** (2 / difficulty * (total_steps / 300) ** 0.7), 15)
    assert summary.best.map50_95 >= 0.49
    assert summary.best.speedup > max(0.5 * limit, 1)


def test_later_students_continue_or_prune_an_earlier_one(tmp_path):
    run, pool = run_search(tmp_path, 1)
    space = get_space()
    trials = {trial.trial_id: trial for trial in run.trials.rows if trial.rung == 0}
    jobs = {job.name: job for job in pool.jobs}
    later_trials = [trial for trial in trials.values() if trial.round > 1]
    assert len(later_trials) == 4
    assert any(jobs[trial.name].source_plan for trial in later_trials)
    for trial in later_trials:
        job, parent = jobs[trial.name], trials[trial.parent]
        assert job.weights[1].name == parent.artifact
        assert job.is_composed == (trial.plan == parent.plan) == (job.source_plan is None)
        assert job.plan.pruning["activation"] == "relu"
        layer_costs = (space.compute_layer_costs(Plan.parse(row.plan)) for row in (trial, parent))
        assert all(cost[0] <= parent_cost[0] for cost, parent_cost in zip(*layer_costs, strict=True))


def test_smaller_student_of_a_round_gets_more_steps(tmp_path):
    run, _ = run_search(tmp_path, 1, rounds=1)
    smaller, larger = sorted((row for row in run.trials.rows if row.round and not row.rung), key=lambda row: row.gflops)
    assert smaller.steps > run.manifest.schedule.rung_steps[0] > larger.steps


def test_crashes_repeat_no_job_and_change_no_trial(tmp_path):
    expected_run, expected_pool = run_search(tmp_path / "expected", 2)
    first_trial_index = next(index for index, job in enumerate(expected_pool.jobs) if job.name.startswith("001"))
    accuracies = {}
    for crash_after in (first_trial_index + 1, 2, 2, 2):
        with pytest.raises(SimulatedCrash):
            run_search(tmp_path / "run", 2, accuracies, {"crash_after": crash_after, "shuffle_seed": 1})
    run, _ = run_search(tmp_path / "run", 2, accuracies)
    assert get_trial_keys(run) == get_trial_keys(expected_run)
    assert run.result.best == expected_run.result.best


def test_more_rounds_continue_from_the_stored_students(tmp_path):
    accuracies = {}
    run_search(tmp_path, 2, accuracies, rounds=1)
    run, pool = run_search(tmp_path, 2, accuracies, rounds=3)
    assert Counter(trial.round for trial in run.trials.rows if not trial.rung) == {0: 1, 1: 2, 2: 2, 3: 2}
    assert not any(job.name.startswith("001") and job.name.endswith("-0") for job in pool.jobs)
    assert any(trial.parent.startswith("001") for trial in run.trials.rows if trial.parent)


def test_every_plan_meets_the_limits(tmp_path):
    run, _ = run_search(tmp_path, 3, max_latency=2.5, max_params=300_000, max_drop=10)
    assert all(trial.params <= 300_000 and trial.latency_ms < 2.6 for trial in run.trials.rows[1:])


def test_failed_plan_is_not_proposed_again(tmp_path):
    [expected_trial, *_] = run_search(tmp_path / "expected", 2, rounds=1)[0].trials.rows[1:]
    options = {"should_fail": lambda job: str(job.plan) == expected_trial.plan}
    run, _ = run_search(tmp_path / "run", 2, pool_options=options)
    assert [trial.plan for trial in run.trials.rows if trial.error] == [expected_trial.plan]
    assert summarize_run(run).best.speedup > 1.5


def test_scratch_protocol_is_refused(tmp_path):
    with pytest.raises(InputError, match="needs protocol=inherit"):
        run_search(tmp_path, 1, strategy="progressive", protocol="scratch")
