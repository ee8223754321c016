import csv
import io
from collections import Counter

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from simulation import RecordingWatcher, SimulatedCrash, TablePool, simulate_run

from ghostgraft import InputError, SearchError, show
from ghostgraft.orchestrator.comparison.table_export import format_csv, format_markdown
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.workers.jobs import MeasureLatency

COSTS = {1: 2, 2: -1}
SETTINGS = {"task": "compare", "plan": ["1=ghost", "2=ghost"]}


@pytest.fixture(scope="module")
def default_pool():
    return TablePool(COSTS)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, default_pool):
    return simulate_run(tmp_path_factory.mktemp("comparison"), default_pool, **SETTINGS)


@pytest.fixture(scope="module")
def summary(finished_run):
    return show(finished_run.path)


def test_table_has_the_mean_and_standard_deviation_of_each_entry_on_the_test_split(finished_run, summary):
    assert (summary.state, summary.trials, summary.baseline, summary.selection_policy) == ("finished", 9, None, None)
    assert summary.comparison.rows[1].map50.values == pytest.approx([0.48, 0.49, 0.50])
    cells = summary.comparison.format_cells()[2]
    assert cells[:5] == ["b", "model with ghost at 1", "49.0 ±1.0", "49.0 ±1.0", "90.0 ±0.0"]
    table = pandas.read_csv(finished_run.path / "comparison.csv")
    assert list(table.map50) == pytest.approx([0.51, 0.49, 0.52])
    assert list(table.map50_sd) == pytest.approx([0.01] * 3)
    assert (list(table.params), list(table.fps), list(table.seeds)) == ([1000, 950, 950], [160] * 3, [3] * 3)


def test_best_model_is_selected_on_the_validation_split(finished_run):
    assert finished_run.result.best == "train-c-0"  # on the test split, its last seed is the best


def test_each_trained_model_is_timed_by_the_latency_job_with_no_baseline(finished_run, default_pool):
    jobs = [job for job in default_pool.jobs if isinstance(job, MeasureLatency)]
    assert {(job.runtime, job.has_baseline) for job in jobs} == {("torch", False)}
    assert {job.name: [path.stem for path in job.weights] for job in jobs} == {
        f"speed-{label}-{seed}": [f"train-{label}-{seed}"] for label in "abc" for seed in range(3)
    }


def test_weak_baseline_gives_a_warning(tmp_path, summary, monkeypatch):
    assert summary.warning is None
    monkeypatch.setattr("simulation.BASELINE_ACCURACY", 0.02)
    simulate_run(tmp_path, TablePool(COSTS), **SETTINGS, seeds=1)
    assert "detects almost nothing" in show(tmp_path).warning


def test_cost_estimate_is_reported_first(tmp_path):
    watcher = RecordingWatcher()
    simulate_run(tmp_path, TablePool(COSTS), watcher, **SETTINGS, seeds=2)
    assert watcher.messages[0].startswith("Estimated cost: 6 trainings")
    assert "about 2 min" in watcher.messages[1]  # each worker runs three trainings of 400 steps, at 10 steps a second


def test_crash_after_every_job_repeats_no_job(tmp_path, finished_run, summary):
    jobs = []
    resumed_run = None
    while not resumed_run:
        pool = TablePool(COSTS, shuffle_seed=len(jobs), crash_after=1)
        try:
            resumed_run = simulate_run(tmp_path, pool, **({} if jobs else SETTINGS))
        except SimulatedCrash:
            assert show(tmp_path).comparison.format_cells()
        jobs += pool.jobs
    assert Counter(job.name for job in jobs) == Counter(record.name for record in finished_run.auxiliary_jobs.rows)
    assert show(tmp_path).comparison == summary.comparison


def test_table_has_results_before_the_last_seeds_are_trained(tmp_path):
    with pytest.raises(SimulatedCrash):
        simulate_run(tmp_path, TablePool(COSTS, crash_after=22), **SETTINGS, seeds=5)
    assert [len(row.map50.values) for row in show(tmp_path).comparison.rows] == [3, 3, 3]


def test_resuming_with_more_seeds_trains_only_the_new_seeds(tmp_path):
    simulate_run(tmp_path, TablePool(COSTS), **SETTINGS, seeds=2, seed=5)
    pool = TablePool(COSTS)
    simulate_run(tmp_path, pool, seeds=3)
    assert [job.seed for job in pool.jobs] == [7] * 9
    with pytest.raises(InputError, match="only raise"):
        simulate_run(tmp_path, pool, seeds=2)


def test_failed_training_does_not_stop_the_others_and_is_retried_on_resume(tmp_path):
    with pytest.raises(SearchError, match="train-b-1: OutOfMemoryError"):
        simulate_run(tmp_path, TablePool(COSTS, should_fail=lambda job: job.name == "train-b-1"), **SETTINGS)
    summary = show(tmp_path)
    assert (summary.state, summary.failed_trials) == ("failed", 1)
    assert [len(row.map50.values) for row in summary.comparison.rows] == [3, 2, 3]
    pool = TablePool(COSTS)
    simulate_run(tmp_path, pool)
    assert [job.name for job in pool.jobs] == ["train-b-1", "test-b-1", "speed-b-1"]
    assert show(tmp_path).failed_trials == 0


@given(st.text("=+-@|*_`[]()<>\\&;#!~,\"' \t\r\na", min_size=1, max_size=12))
def test_model_name_is_escaped_in_csv_and_markdown(summary, name):
    row = summary.comparison.rows[0].model_copy(update={"name": name})
    comparison = summary.comparison.model_copy(update={"rows": [row]})
    [record] = csv.DictReader(io.StringIO(format_csv(comparison), newline=""))
    assert record["name"] in (name, f"'{name}")
    assert not record["name"].lstrip().startswith(tuple("=+-@"))
    cells = [token for token in MarkdownIt("js-default").parse(format_markdown(comparison)) if token.type == "inline"]
    assert {child.type for child in cells[11].children} <= {"text"}
    assert "".join(child.content for child in cells[11].children) == " ".join(name.split())
    assert cells[12].content == "51.0 ±1.0"


def test_model_list_is_split_and_equal_plans_are_merged(tmp_path):
    (tmp_path / "other.yaml").touch()
    config_path = tmp_path / "run.yaml"
    config_path.write_text("model: [yolov5n, other.yaml]\nplan:\n- 8=ghost, 7=Ghost\n- 7=ghost,8=ghost")
    config = load_config({"data": "data", "out": "run", "task": "compare"}, config_path)
    assert (config.model, config.against, config.plan) == ("yolov5n", [f"{tmp_path}/other.yaml"], ["7=ghost,8=ghost"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "search", "seeds": 2}, "seeds is for `ghostgraft compare`"),
        ({"plan": "ghost"}, "Write it like 7=ghost"),
        ({"plan": [f"{site}=ghost" for site in range(26)]}, "26 models and plans at most"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_config({"data": "data", "out": "run", "model": "yolov5n", "task": "compare"} | settings)
