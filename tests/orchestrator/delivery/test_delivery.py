"""Delivery and `select` over a simulated pool.

A greedy search changes one more site in each round. A plan of N sites is 1 / (1 - 0.05 N) times as fast as the teacher.
"""

import json
import shutil
from itertools import pairwise

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation import (
    SCORE_OFFSETS,
    RecordingWatcher,
    SimulatedCrash,
    TablePool,
    create_matches,
    read_file_description,
    simulate_run,
    simulate_selection,
)

from ghostgraft import InputError, SearchError, show
from ghostgraft.orchestrator.objectives.front import arrange_front
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.workers.jobs import BuildFile, Distill, EvaluateFile, TimeFiles

COSTS = {1: 0.1, 2: 0.2, 3: 0.3, 4: 0.8, 5: 3.0}
BEST_PLAN = "1=ghost,2=ghost,3=ghost"


class OverridingPool(TablePool):
    """`get_overrides` returns the fields to replace in the result of an `EvaluateFile`."""

    def __init__(self, get_overrides, costs=COSTS, **options):
        super().__init__(costs, **options)
        self._get_overrides = get_overrides

    def compute_result(self, job):
        result = super().compute_result(job)
        return result.model_copy(update=self._get_overrides(job) or {}) if isinstance(job, EvaluateFile) else result


def run_search(run_directory, pool=None, **settings):
    simulate_run(run_directory, pool or TablePool(COSTS), **{"objective": "latency", "size_weight": 1} | settings)
    return show(run_directory)


def select_again(run_directory, pool=None, **settings):
    simulate_selection(run_directory, pool or TablePool(COSTS), **settings)
    return show(run_directory)


def list_builds(pool):
    return [(str(job.plan), job.precision, job.float_level) for job in pool.jobs if isinstance(job, BuildFile)]


def read_deployed_file(summary):
    assert list(summary.deployment.path.parent.iterdir()) == [summary.deployment.path]
    return json.loads(summary.deployment.path.read_bytes())


def lose_on_test_split(is_affected):
    return lambda job: job.split == "test" and is_affected(job) and {"map50_95": 0.47}


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    return run_search(tmp_path_factory.mktemp("finished")).run


@pytest.fixture
def run_copy(tmp_path, finished_directory):
    return shutil.copytree(finished_directory, tmp_path / "run")


def test_fastest_accepted_file_is_delivered_and_the_run_can_be_moved(run_copy):
    summary = show(run_copy)
    assert (summary.verdict, summary.best.plan, summary.test.reads) == ("pass", BEST_PLAN, 1)
    assert summary.deployment.path.is_relative_to(run_copy)
    assert summary.model_validate_json(summary.model_dump_json()) == summary
    assert read_deployed_file(summary)["plan"] == BEST_PLAN
    assert (summary.deployment.threads, summary.deployment.host) == (1, "alpha (Simulated CPU)")
    assert [result.zoom for result in summary.zoom] == [0.67, 1, 1.5]
    assert dict(summary.test.operating_point.best) == {
        "misses": 20,
        "false_alarms": 2,
        "escapes": 0,
        "false_rejects": 0,
    }
    run = open_run(run_copy)
    assert (run.get_score_offsets(run.get_trial(run.result.best)), run.get_score_offsets(run.baseline)) == (
        SCORE_OFFSETS,
        (),
    )
    assert len(pandas.read_parquet(run_copy / "stages")["timings"].dropna()) == 2


def test_all_rows_come_from_one_timing_job(tmp_path):
    pool = TablePool(COSTS, int8_speedup=1.5)
    summary = run_search(tmp_path, pool)
    assert sum(isinstance(job, TimeFiles) for job in pool.jobs) == 2  # the teacher's files, and then all
    for row in (summary.baseline, summary.reference, summary.best, *summary.front):
        assert row.latency_ms * row.speedup == pytest.approx(10)
    assert (summary.reference.precision, summary.reference.speedup, summary.best.precision) == ("int8", 1.5, "int8")
    assert summary.best.speedup_over_reference == pytest.approx(summary.best.speedup / 1.5)
    assert [point.number for point in summary.front] == list(range(1, len(summary.front) + 1))


def test_points_far_beyond_the_budget_are_built_in_one_precision(tmp_path):
    pool = TablePool(COSTS, int8_speedup=1.5)
    summary = run_search(tmp_path, pool)
    assert summary.front[0].drop > 4
    assert [build[1:] for build in list_builds(pool) if build[0] == summary.front[0].plan] == [("int8", 0)]
    assert {build[1:] for build in list_builds(pool) if build[0] == BEST_PLAN} == {("int8", 0), ("fp32", 0)}


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_inaccurate_int8_is_retried_with_float_layers(tmp_path, precision):
    pool = TablePool(COSTS, int8_speedup=1.5, int8_losses=(3, 0, 0))
    summary = run_search(tmp_path, pool, precision=precision)
    assert read_deployed_file(summary) == {"plan": BEST_PLAN, "precision": "int8", "float_level": 1}
    assert summary.reference.precision == "int8"
    assert not any(level == 2 for plan, _, level in list_builds(pool) if plan in ("", BEST_PLAN))
    if precision == "int8":
        assert [plan for plan, precision, _ in list_builds(pool) if precision == "fp32"] == [""]


@pytest.mark.parametrize(("precision", "expected_plan"), [("auto", BEST_PLAN), ("int8", "")])
def test_fp32_is_delivered_if_no_int8_file_passes(tmp_path, precision, expected_plan):
    summary = run_search(tmp_path, TablePool(COSTS, int8_speedup=1.5, int8_losses=(3, 3, 3)), precision=precision)
    assert (summary.best.plan, summary.best.precision, summary.reference.precision) == (expected_plan, "fp32", "fp32")


def test_failed_quantization_leaves_the_float_files(tmp_path):
    pool = TablePool(COSTS, int8_speedup=1.5, should_fail=lambda job: "-int8" in job.name)
    summary = run_search(tmp_path, pool)
    assert (summary.best.plan, summary.deployment.precision) == (BEST_PLAN, "fp32")


def test_reference_is_delivered_if_no_plan_is_faster(tmp_path):
    def lose_in_int8(job):
        return job.plan and read_file_description(job.weights[0])["precision"] == "int8" and {"map50_95": 0.4}

    summary = run_search(tmp_path, OverridingPool(lose_in_int8, int8_speedup=1.5))
    assert (summary.verdict, summary.best.plan, summary.best.precision) == ("pass", "", "int8")
    assert (summary.best.speedup, summary.best.speedup_over_reference) == (1.5, 1)
    [point] = [point for point in summary.front if point.plan == BEST_PLAN]
    assert point.rejection_code == "no_gain"
    assert point.objection == "0.78x the reference's speed, 95% interval 0.77x to 0.80x: not faster"


@pytest.mark.parametrize(("costs", "expected_plan"), [({1: 0.1}, "1=ghost"), ({1: 5}, "")])
def test_scalarized_search_has_a_reference_too(tmp_path, costs, expected_plan):
    simulate_run(tmp_path, TablePool(costs, int8_speedup=1.5))
    summary = show(tmp_path)
    assert (summary.selection_policy, summary.front, summary.reference.speedup) == ("scalarized", [], 1.5)
    assert (summary.best.plan, summary.best.precision) == (expected_plan, "int8")


@pytest.mark.parametrize(
    ("overrides", "code"),
    [
        ({"class_ap": (0.55, 0.44)}, "lost_class"),
        ({"artifact": create_matches((0.494, 0.494), recall=0.8).to_bytes()}, "recall"),
    ],
)
def test_accuracy_of_the_file_decides(tmp_path, overrides, code):
    summary = run_search(tmp_path, OverridingPool(lambda job: str(job.plan) == BEST_PLAN and overrides))
    assert summary.best.plan == "1=ghost,2=ghost"
    assert [point.rejection_code for point in summary.front if point.plan == BEST_PLAN] == [code]


def test_vetoed_file_falls_back_along_the_front(tmp_path):
    summary = run_search(tmp_path, OverridingPool(lose_on_test_split(lambda job: str(job.plan) == BEST_PLAN)))
    assert (summary.verdict, summary.best.plan, summary.test.reads) == ("pass", "1=ghost,2=ghost", 2)
    assert [veto.plan for veto in summary.test.vetoes] == [BEST_PLAN]
    assert [point.plan for point in summary.front if point.rejection_code == "vetoed"] == [BEST_PLAN]


def test_fallback_order_ends_at_the_reference_and_then_the_fp32_teacher(tmp_path):
    def is_not_baseline(job):
        return job.plan or read_file_description(job.weights[0])["precision"] == "int8"

    summary = run_search(tmp_path, OverridingPool(lose_on_test_split(is_not_baseline), int8_speedup=1.5))
    assert [veto.plan for veto in summary.test.vetoes] == [BEST_PLAN, "1=ghost,2=ghost", "1=ghost", ""]
    assert (summary.verdict, summary.best.plan, summary.best.precision, summary.test.reads) == ("pass", "", "fp32", 4)
    assert "the baseline is delivered unchanged" in summary.verdict_reason


def test_verdict_is_inconclusive_if_the_interval_exceeds_the_budget(tmp_path):
    def spread_over_images(job):
        class_ap = (0.492, 0.492) if job.plan else (0.5, 0.5)
        return job.split == "test" and {"artifact": create_matches(class_ap, image_count=101).to_bytes()}

    summary = run_search(tmp_path, OverridingPool(spread_over_images))
    assert (summary.verdict, summary.best.plan) == ("inconclusive", BEST_PLAN)
    assert summary.test.interval[0] < -0.01 < summary.test.difference


def test_max_latency_applies_to_the_latency_of_the_file(tmp_path):
    summary = run_search(tmp_path, TablePool(COSTS, int8_speedup=1.5), max_latency=5.5)
    assert [point.rejection_code for point in summary.front if point.plan == BEST_PLAN] == ["max_latency"]
    assert (summary.verdict, summary.best.plan, summary.best.precision) == ("inconclusive", "", "int8")
    assert "6.667 ms, more than max_latency=5.5" in summary.verdict_reason


def test_weak_classes_of_the_baseline_are_named(tmp_path):
    assert run_search(tmp_path, OverridingPool(lambda job: {"class_ap": (0.9, 0.01)})).weak_classes == ["chip"]


def test_crash_after_any_job_of_delivery_changes_nothing(tmp_path):
    def create_pool(**options):
        get_overrides = lose_on_test_split(lambda job: len(job.plan) == 2)
        return OverridingPool(get_overrides, {1: 0.1, 2: 0.2}, int8_speedup=1.5, int8_losses=(3, 0, 0), **options)

    expected_pool = create_pool()
    run_search(tmp_path / "expected", expected_pool)
    settings = {"objective": "latency", "size_weight": 1}
    job_names = []
    for shuffle_seed in range(len(expected_pool.jobs) - 1):
        pool = create_pool(crash_after=1, shuffle_seed=shuffle_seed)
        with pytest.raises(SimulatedCrash):
            simulate_run(tmp_path / "crashed", pool, **({} if shuffle_seed else settings))
        job_names += [job.name for job in pool.jobs]
    run = simulate_run(tmp_path / "crashed", create_pool())
    assert len(set(job_names)) == len(job_names)
    assert run.result == open_run(tmp_path / "expected").result


def test_resumed_run_keeps_its_model_until_it_finishes_again(tmp_path):
    old_summary = run_search(tmp_path, rounds=1)
    with pytest.raises(SimulatedCrash):
        simulate_run(tmp_path, TablePool(COSTS, crash_after=12), rounds=3)
    summary = show(tmp_path)
    assert (summary.state, summary.best, summary.deployment) == (
        "interrupted",
        old_summary.best,
        old_summary.deployment,
    )
    assert read_deployed_file(summary)["plan"] == "1=ghost"
    simulate_run(tmp_path, TablePool(COSTS))
    summary = show(tmp_path)
    assert (read_deployed_file(summary)["plan"], summary.test.reads) == (BEST_PLAN, 2)


def test_select_times_again_and_trains_a_stopped_point_to_the_end(run_copy):
    old_point = show(run_copy).front[0]
    pool = TablePool(COSTS)
    summary = select_again(run_copy, pool, max_drop=5)
    schedule = open_run(run_copy).manifest.schedule
    assert [job.steps for job in pool.jobs if isinstance(job, Distill)] == [schedule.finalist_steps]
    assert (old_point.stopped_early, summary.front[0].stopped_early) == (True, False)
    assert sum(isinstance(job, TimeFiles) for job in pool.jobs) == 2  # the teacher's files, and then all
    assert (summary.max_drop, summary.verdict, summary.test.reads) == (5, "pass", 2)
    assert read_deployed_file(summary)["plan"] == summary.best.plan == old_point.plan


def test_chosen_point_is_delivered_with_the_verdict_fail_until_the_next_select(run_copy):
    old_point = show(run_copy).front[0]
    summary = select_again(run_copy, point=1)
    assert (summary.verdict, summary.is_chosen, summary.best.plan) == ("fail", True, old_point.plan)
    assert "more than max_drop=1.0" in summary.verdict_reason
    summary = select_again(run_copy)
    assert (summary.verdict, summary.is_chosen, summary.best.plan, summary.test.reads) == ("pass", False, BEST_PLAN, 3)


@pytest.mark.parametrize("settings", [{"max_drop": 0.35}, {"max_drop": 5, "confidence": 0.5}, {"point": 1}], ids=str)
def test_resume_keeps_a_selection_and_repeats_no_job(run_copy, settings):
    expected_summary = select_again(run_copy, **settings)
    assert expected_summary.best.plan != BEST_PLAN
    pool, watcher = TablePool(COSTS), RecordingWatcher()
    simulate_run(run_copy, pool, watcher)
    assert (pool.jobs, show(run_copy)) == ([], expected_summary)
    assert any("`ghostgraft select`" in message for message in watcher.messages)


def test_another_confidence_calibrates_only_the_students_again(run_copy):
    pool = TablePool(COSTS)
    summary = select_again(run_copy, pool, confidence=0.95)
    assert BEST_PLAN in {build[0] for build in list_builds(pool)}
    assert "" not in {build[0] for build in list_builds(pool)}
    assert (summary.test.operating_point.confidence, summary.test.operating_point.baseline.misses) == (0.95, 202)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_latency": 1}, r"max_latency=1 is out of reach.*fastest model takes 8\.5 ms.*fastest takes 7\.5 ms"),
        ({"max_params": 5}, "max_params=5 is out of reach: the smallest model of this run has 750"),
        ({"point": 0}, r"point is 0: .* has points 1 to \d"),
    ],
)
def test_refused_selection_leaves_the_result_unchanged(run_copy, settings, message):
    expected_result = open_run(run_copy).result
    with pytest.raises(InputError, match=message):
        select_again(run_copy, **settings)
    assert open_run(run_copy).result == expected_result


def test_select_does_not_reuse_the_timings_of_a_refused_selection(run_copy):
    with pytest.raises(InputError, match="out of reach"):
        select_again(run_copy, max_latency=6)
    summary = select_again(run_copy, TablePool(COSTS, int8_speedup=1.5), max_latency=6)
    assert (summary.verdict, summary.best.plan, summary.reference.precision) == ("pass", BEST_PLAN, "int8")


def test_select_completes_a_stopped_point_that_replaces_a_rejected_one(run_copy):
    def lose_recall(job):
        return len(job.plan) > 1 and {"artifact": create_matches((0.5, 0.5), recall=0.5).to_bytes()}

    assert [point.stopped_early for point in show(run_copy).front if point.plan == "1=ghost"] == [True]
    summary = select_again(run_copy, OverridingPool(lose_recall), confidence=0.5)
    [point] = [point for point in summary.front if point.plan == summary.best.plan]
    assert (point.plan, point.stopped_early, summary.test.reads) == ("1=ghost", False, 2)


def test_chosen_point_whose_file_fails_is_an_error_with_the_cause(run_copy):
    plan = show(run_copy).front[0].plan
    pool = TablePool(COSTS, should_fail=lambda job: isinstance(job, BuildFile) and str(job.plan) == plan)
    with pytest.raises(SearchError, match="chosen point has no usable file: fp32 export failed: OutOfMemoryError"):
        select_again(run_copy, pool, point=1)


def test_select_completes_a_trial_that_trains_from_scratch(tmp_path):
    front = run_search(tmp_path, protocol="scratch", strategy="ladder", early_stopping=True).front
    point = next(point for point in front if point.stopped_early)
    pool = TablePool(COSTS)
    select_again(tmp_path, pool, point=point.number)
    job = pool.jobs[0]
    assert 0 < job.completed_steps < job.completed_steps + job.steps == job.total_steps


def test_stored_deployment_path_cannot_leave_the_run(run_copy):
    result = json.loads((run_copy / "result.json").read_text())
    result["delivery"]["deployment"]["path"] = "deployment/../../secret"
    (run_copy / "result.json").write_text(json.dumps(result))
    with pytest.raises(InputError, match="must name an entry of deployment/"):
        show(run_copy)


def test_front_has_no_dominated_point_and_keeps_the_fastest_accepted_speed(finished_directory):
    run = open_run(finished_directory)

    @given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6), st.sampled_from([None, "recall"])), min_size=1))
    def check_front(rows):
        points = [
            run.delivery.front[0].model_copy(update={"speedup": speedup, "map50_95": accuracy, "rejection_code": code})
            for speedup, accuracy, code in rows
        ]
        front = arrange_front(points, run)
        assert front
        assert all(a.speedup > b.speedup and a.map50_95 < b.map50_95 for a, b in pairwise(front))
        accepted_speedups = [[row.speedup for row in group if not row.rejection_code] for group in (points, front)]
        assert max(accepted_speedups[0], default=0) == max(accepted_speedups[1], default=0)

    check_front()
