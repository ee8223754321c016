"""Multi-objective searches in the real space of a yolov5n, with simulated accuracy and latency."""

import re
import shutil
from collections import Counter
from functools import cache

import pytest
from simulation import SimulatedCrash, TablePool, create_latency_result, simulate_run

from ghostgraft import InputError, SearchError
from ghostgraft.orchestrator.objectives.front import ParetoFront
from ghostgraft.orchestrator.objectives.selection import get_best_trial, get_front_points
from ghostgraft.orchestrator.reporting.summary import summarize_run
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan, split_choice
from ghostgraft.search_spaces.space import Space
from ghostgraft.search_spaces.transforms.space_builder import build_space
from ghostgraft.workers.jobs import (
    BuildFile,
    EvaluateFile,
    JobResult,
    MeasureLatency,
    MeasureSensitivity,
    TimeFiles,
    Train,
)

SENSITIVE_LAYER = 4


@cache
def get_space():
    return build_space(load_model("yolov5n").model, 128, "full").prefer_pruning()


def compute_speedup(plan):
    return 1 / (0.1 + 0.9 * get_space().size(plan).gflops / get_space().size(Plan()).gflops)


class PruningPool(TablePool):
    """All objects are at P3. Pruning loses a third of a point, or 20 at `SENSITIVE_LAYER`. Distillation halves that.

    Args:
        get_overrides: Returns the fields to replace in a job's result.
    """

    def __init__(self, get_overrides=lambda job: {}, **options):
        super().__init__({}, **options)
        self._get_overrides = get_overrides
        self.batches = []

    def run_jobs(self, jobs):
        self.batches.append(jobs)
        return super().run_jobs(jobs)

    def compute_result(self, job):
        if self._should_fail(job):
            return JobResult(error="Boom")
        return self._compute_default_result(job).model_copy(update=self._get_overrides(job))

    def _compute_default_result(self, job):
        if isinstance(job, MeasureLatency):
            return create_latency_result(compute_speedup(job.plan))
        pruned_sites = [site for choice in job.plan for site, _ in split_choice(choice) if site != "levels"]
        lost_points = sum(20 if site == SENSITIVE_LAYER else 1 / 3 for site in pruned_sites)
        lost_points += 40 * ("p3" in get_space().get_removed_sites(job.plan))
        if isinstance(job, MeasureSensitivity):
            return JobResult(distance=lost_points)
        is_distilled = job.steps or isinstance(job, EvaluateFile | Train)
        accuracy = max(0.5 - lost_points / (200 if is_distilled else 100), 0)
        artifact = b"weights" if job.steps else None
        return JobResult(map50=accuracy, map50_95=accuracy, class_ap=(accuracy, accuracy), artifact=artifact)


def run_search(run_directory, pool=None, **settings):
    settings = {"search_space": get_space(), "space": "full", "strategy": "ladder"} | settings
    return simulate_run(run_directory, pool or PruningPool(), **settings)


@pytest.fixture(scope="module")
def default_pool():
    return PruningPool()


@pytest.fixture(scope="module")
def default_run(tmp_path_factory, default_pool):
    return run_search(tmp_path_factory.mktemp("run"), default_pool)


@pytest.fixture(scope="module")
def unverified_directory(tmp_path_factory, default_run, default_pool):
    """The default search, interrupted after its last trial."""
    job_count = [isinstance(job, BuildFile) and bool(job.plan) for job in default_pool.jobs].index(True)
    run_directory = tmp_path_factory.mktemp("unverified")
    with pytest.raises(SimulatedCrash):
        run_search(run_directory, PruningPool(crash_after=job_count))
    return run_directory


@pytest.fixture
def unverified_copy(tmp_path, unverified_directory):
    return shutil.copytree(unverified_directory, tmp_path / "run")


def test_default_search_prunes_insensitive_layers_and_recommends_the_fastest_within_max_drop(default_run):
    summary = summarize_run(default_run)
    best_plan = Plan.parse(summary.best.plan)
    assert best_plan.pruning["levels"] == "p3"
    assert SENSITIVE_LAYER not in best_plan.sites
    assert len(best_plan) > 2
    assert summary.best.speedup == max(point.speedup for point in summary.front if point.drop <= 1) > 2.5
    assert summary.best.latency_ms * summary.best.speedup == pytest.approx(summary.baseline.latency_ms) == 10
    assert {point.rejection_code for point in summary.front} == {None, "max_drop"}
    for point in summary.front:
        assert point.spread[0] < point.speedup < point.spread[1]
        assert (point.objection is None) == (point.rejection_code is None)
        assert all(path.exists() for path in default_run.get_model_weights(default_run.get_trial(point.name)))
    rung_sizes = list(Counter(trial.rung for trial in default_run.trials.rows if trial.round).values())
    assert rung_sizes[0] > rung_sizes[1] > rung_sizes[2] > rung_sizes[3] == 2


def test_cost_model_predicts_the_latency_of_every_trial(default_run):
    for trial in default_run.trials.rows[1:]:
        assert trial.speedup == pytest.approx(compute_speedup(Plan.parse(trial.plan)), rel=0.01)


def test_latency_measurements_run_one_at_a_time(default_run, default_pool):
    batches = [
        jobs for jobs in default_pool.batches if any(isinstance(job, MeasureLatency | TimeFiles) for job in jobs)
    ]
    assert len(batches) > 8
    assert {len(jobs) for jobs in batches} == {1}


def test_job_names_keep_their_stored_prefixes(default_run, default_pool):
    prefixes = {(type(job).__name__, re.sub(r"^\d+$", "ROUND", job.name.split("-")[0])) for job in default_pool.jobs}
    assert prefixes == {
        ("Train", "teacher"),
        ("MeasureLatency", "race"),
        ("Distill", "repair"),
        ("MeasureSensitivity", "measure"),
        ("Distill", "ROUND"),
        ("BuildFile", "build"),
        ("EvaluateFile", "check"),
        ("TimeFiles", "speed"),
        ("EvaluateFile", "test"),
        ("EvaluateFile", "zoom"),
    }


def test_resumed_search_replays_its_latency_measurements(tmp_path, default_run):
    first_pool = PruningPool(crash_after=len(default_run.auxiliary_jobs.rows) + 8)
    with pytest.raises(SimulatedCrash):
        run_search(tmp_path, first_pool)
    second_pool = PruningPool(shuffle_seed=1)
    resumed_run = simulate_run(tmp_path, second_pool)
    assert not {job.name for job in first_pool.jobs} & {job.name for job in second_pool.jobs}
    assert get_front_points(resumed_run) == get_front_points(default_run)


def test_level_that_a_rare_class_needs_is_kept(tmp_path):
    pool = PruningPool(lambda job: {"class_ap": (0.9, 0.0)} if "p5" in get_space().get_removed_sites(job.plan) else {})
    best_plan = Plan.parse(get_best_trial(run_search(tmp_path, pool)).plan)
    assert best_plan
    assert "p5" not in get_space().get_removed_sites(best_plan)


def test_max_params_constrains_the_delivered_model(tmp_path, default_run):
    max_params = get_best_trial(default_run).params - 1
    assert 0 < get_best_trial(run_search(tmp_path, max_params=max_params, max_drop=3)).params <= max_params


def test_unreachable_max_latency_is_refused_before_the_first_round(tmp_path):
    with pytest.raises(InputError, match=r"max_latency=0.5 is out of reach: .* takes \d\.\d+ ms"):
        run_search(tmp_path, max_latency=0.5, max_drop=50)
    assert len(open_run(tmp_path).trials.rows) == 1


def test_trial_above_max_params_dominates_no_other_trial(default_run):
    run = open_run(default_run.path)
    fast = get_best_trial(run).model_copy(update={"name": "fast", "rung": 1, "speedup": 3, "params": 2000})
    small = fast.model_copy(update={"name": "small", "speedup": 2, "params": 1000})
    assert ParetoFront(run, [fast, small]).find_candidates() == [fast]
    config = run.manifest.config.model_copy(update={"max_params": 1500})
    run.manifest = run.manifest.model_copy(update={"config": config})
    front = ParetoFront(run, [fast, small])
    assert front.find_candidates() == [fast, small]
    assert [point.name for point in front.build_points()] == ["small"]
    assert front.recommend_point().name == "small"


@pytest.mark.parametrize(
    ("prefix", "message", "follows_trials"),
    [
        ("race", "Measuring the latency of sample plans failed for every plan", False),
        ("measure", "Measuring sensitivity failed for every plan", False),
        ("build", "No candidate has a usable file: fp32 export failed", True),
        ("check", "No candidate has a usable file: fp32 evaluation failed", True),
    ],
)
def test_phase_that_fails_for_every_plan_fails_the_run_until_it_is_resumed(
    tmp_path, unverified_copy, default_run, prefix, message, follows_trials
):
    run_directory = unverified_copy if follows_trials else tmp_path / "new"
    run_phases = simulate_run if follows_trials else run_search
    with pytest.raises(SearchError, match=f"{message}: Boom"):
        run_phases(run_directory, PruningPool(should_fail=lambda job: job.name.startswith(prefix) and job.plan))
    assert get_front_points(simulate_run(run_directory, PruningPool())) == get_front_points(default_run)


def test_compound_options_are_searched_where_their_parts_are_not_offered(tmp_path):
    space = get_space().restrict_to({choice for choice in get_space().choices if choice[1] == "w50_d0"})
    run = simulate_run(tmp_path, PruningPool(), search_space=space, space="full")
    assert get_best_trial(run).plan.endswith("=w50_d0")


def test_image_size_is_not_reduced_to_save_parameters(tmp_path):
    space = Space(**get_space().model_dump() | {"smaller": (96,)})
    pool = PruningPool()
    simulate_run(tmp_path, pool, search_space=space, space="full", objective="params", trials=4)
    assert not any("imgsz" in job.plan.sites for job in pool.jobs)


@pytest.mark.parametrize(
    "settings", [{"strategy": "ladder", "protocol": "scratch"}, {"early_stopping": False}, {"max_drop": 0}], ids=str
)
def test_other_settings_find_a_faster_model_within_max_drop(tmp_path, settings):
    summary = summarize_run(run_search(tmp_path, **settings))
    assert summary.best.speedup > 1.5
    assert summary.baseline.map50_95 - summary.best.map50_95 <= summary.max_drop / 100


def test_stop_reason_of_the_ladder_holds_for_its_trials(default_run):
    assert default_run.result.reason == (
        "every faster candidate lost more than max_drop=1.0 points of mAP50-95 at the last rung, or did not reach it"
    )
    last_rung = default_run.manifest.schedule.last_rung
    fastest = max((trial for trial in default_run.trials.rows if trial.rung == last_rung), key=lambda row: row.speedup)
    assert fastest.speedup > get_best_trial(default_run).speedup
    assert default_run.baseline.map50_95 - fastest.map50_95 > 0.01


def test_further_rounds_find_a_faster_model(tmp_path):
    first_run = run_search(tmp_path, trials=4)
    longer_run = simulate_run(tmp_path, PruningPool(), trials=12)
    assert first_run.result.reason == "reached the limit of trials=4"
    assert len(longer_run.rounds.rows) > len(first_run.rounds.rows) == 1
    assert summarize_run(longer_run).best.speedup > summarize_run(first_run).best.speedup


def test_optuna_starts_from_the_ladder_and_finds_the_front(tmp_path):
    run = run_search(tmp_path, strategy="optuna", trials=24)
    assert summarize_run(run).best.speedup > 2
    assert len({trial.plan for trial in run.trials.rows}) == 25
