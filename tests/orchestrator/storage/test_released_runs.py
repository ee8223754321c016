"""Each directory in tests/stored was written by a release of its format.

Format 1 ran over a simulated pool. The others are real runs on the synthetic rings in format-2: the paper's search in
format 2, and the default search and a comparison in format 3. Their paths were made relative, and their reports and
exported models were removed. outputs.npy holds a search's model's outputs for `IMAGE`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from simulation import TablePool, simulate_run

from ghostgraft import Watcher, export, resume, show
from ghostgraft.orchestrator.config.schema import SEARCH_SETTINGS
from ghostgraft.orchestrator.storage.records import TrialRecord
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.cluster.connection import connect_to_ray

STORED = Path(__file__).parents[2] / "stored"
DATA = STORED / "format-2" / "data"
IMAGE = (torch.arange(3 * 32 * 32) % 251 / 251).reshape(1, 3, 32, 32)
FORMAT_1_COSTS = {1: 0, 2: 0.1, 3: 0.2}


@pytest.fixture(scope="module")
def _shared_ray():
    with connect_to_ray(None):
        yield


def copy_run(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / "run")


def resume_and_get_new_rows(run_path, **settings):
    """Resume a run, check that it finishes with its old rows intact, and return the rows added to each table."""
    old_tables = {table: pandas.read_parquet(run_path / table) for table in ("trials", "stages")}
    summary = resume(run_path, data=DATA, watcher=Watcher(), **settings)
    assert summary.state == "finished"
    assert summary.model.is_file()
    new_rows = {}
    for table, old_rows in old_tables.items():
        rows = pandas.read_parquet(run_path / table)
        assert rows["name"].is_unique
        pandas.testing.assert_frame_equal(rows[old_rows.columns][: len(old_rows)], old_rows)
        new_rows[table] = rows[len(old_rows) :]
    return new_rows


def compute_outputs(model_file):
    return torch.load(model_file, weights_only=False)["model"].float()(IMAGE)[0].numpy()


def test_format_1_opens(tmp_path):
    summary = show(copy_run("format-1", tmp_path))
    assert (summary.state, summary.trials, summary.best.plan, summary.best.params) == ("finished", 3, "1=ghost", 950)
    assert summary.test.baseline.map50 == 0.5


def test_format_1_resumes_without_repeating_a_job_and_gains_the_current_columns(tmp_path):
    run_path = copy_run("format-1", tmp_path)
    old_rows = pandas.read_parquet(run_path / "trials")
    pool = TablePool(FORMAT_1_COSTS)
    resumed_run = simulate_run(run_path, pool, rounds=2)
    rows = pandas.read_parquet(run_path / "trials")
    assert not {job.name for job in pool.jobs} & set(old_rows["name"])
    assert list(rows.columns) == list(TrialRecord.model_fields)
    pandas.testing.assert_frame_equal(rows[old_rows.columns][: len(old_rows)], old_rows)
    assert (resumed_run.delivery.deployment.precision, resumed_run.delivery.test.reads) == ("fp32", 2)
    assert resumed_run.rounds.rows == simulate_run(tmp_path / "new", TablePool(FORMAT_1_COSTS), rounds=2).rounds.rows


def test_format_2_opens_and_exports_the_same_model_as_its_release(tmp_path):
    run_path = copy_run("format-2/run", tmp_path)
    summary = show(run_path)
    assert (summary.state, summary.trials, summary.best.plan, summary.best.params) == ("finished", 3, "2=ghost", 58122)

    def compute_max_error(plan):
        outputs = compute_outputs(export(run_path, tmp_path / f"{plan}.pt", plan=plan))
        return abs(outputs - np.load(STORED / "format-2" / "outputs.npy")).max()

    assert compute_max_error(None) < 0.01 < compute_max_error("1=ghost")


@pytest.mark.usefixtures("_shared_ray")
def test_format_2_resumes_under_its_own_method(tmp_path):
    run_path = copy_run("format-2/run", tmp_path)
    resume_and_get_new_rows(run_path, rounds=2)
    assert [record.plan.count("=ghost") for record in show(run_path).rounds] == [1, 2]


def test_format_3_opens_with_its_front_and_exports_the_same_model_as_its_release(tmp_path):
    run_path = copy_run("format-3/run", tmp_path)
    summary = show(run_path)
    [point] = summary.front
    assert (summary.state, point.plan, point.params, point.rung) == ("finished", "2=d0,p3=box25", 16220, 3)
    assert (point.speedup, point.rejection_code) == (pytest.approx(1.068, abs=1e-3), "no_gain")
    assert (point.number, point.precision, summary.baseline.input_shape) == (1, "fp32", (32, 32))
    assert point.spread[0] < point.speedup < point.spread[1]
    assert (summary.verdict, summary.deployment, summary.reference) == (None, None, None)
    assert (summary.test.reads, summary.test.operating_point) == (1, None)
    outputs = compute_outputs(export(run_path, tmp_path / "pruned.pt", plan=point.plan))
    np.testing.assert_allclose(outputs, np.load(STORED / "format-3" / "outputs.npy"), atol=0.01)


def test_format_3_front_ignores_a_trial_that_a_failed_select_added(tmp_path):
    run_path = copy_run("format-3/run", tmp_path)
    [point] = show(run_path).front
    run = open_run(run_path)
    run.trials.append(run.get_trial(point.name).model_copy(update={"name": "completed", "rung": point.rung + 1}))
    assert show(run_path).front == [point]


@pytest.mark.usefixtures("_shared_ray")
def test_interrupted_format_3_run_resumes_without_repeating_a_job(tmp_path):
    run_path = copy_run("format-3/interrupted", tmp_path)
    old_plans = set(pandas.read_parquet(run_path / "trials")["plan"])
    assert show(run_path).state == "interrupted"

    new_rows = resume_and_get_new_rows(run_path)

    # A job that was repeated under a new name would add a row for an earlier rung or of another kind.
    assert list(new_rows["trials"]["rung"]).count(1) == 1
    assert new_rows["trials"]["rung"].min() == 1
    assert set(new_rows["stages"]["kind"]) == {"build", "check", "speed", "test", "zoom"}
    assert set(new_rows["stages"]["plan"]) <= old_plans
    summary = show(run_path)
    assert (summary.deployment.precision, summary.deployment.input_shape) == ("fp32", (32, 32))
    assert summary.deployment.path.is_file()
    assert "Multi-objective search" in (run_path / "log.txt").read_text()


@pytest.mark.usefixtures("_shared_ray")
def test_format_3_comparison_opens_exports_and_resumes_with_another_seed(tmp_path):
    run_path = copy_run("format-3/comparison", tmp_path)
    rows = show(run_path).comparison.rows
    assert [(row.plan, row.params, round(row.fps.mean)) for row in rows] == [("", 63580, 269), ("1=ghost", 62828, 229)]
    exported_model = load_model(str(export(run_path, tmp_path / "ghost.pt", plan="1=ghost"))).model
    assert sum(parameter.numel() for parameter in exported_model.parameters()) == 62828

    new_rows = resume_and_get_new_rows(run_path, seeds=2)

    expected_names = {f"{kind}-{label}-1" for kind in ("train", "test", "speed") for label in "ab"}
    assert set(new_rows["stages"]["name"]) == expected_names
    assert [len(row.fps.values) for row in show(run_path).comparison.rows] == [2, 2]
    manifest = json.loads((run_path / "run.json").read_text())
    assert not manifest["config"].keys() & set(SEARCH_SETTINGS)
    assert not manifest.keys() & {"space", "blueprint", "teacher_cpus", "holds_out", "selection_policy"}


@pytest.mark.parametrize("name", ["anchor-head", "ghostv2", "dcn", "user-block"])
def test_export_of_release_0_3_2_loads_with_the_same_outputs(name):
    file = STORED / "format-3" / "exports" / f"{name}.pt"
    expected = np.load(file.with_name("outputs.npz"))[name]
    block = Path(__file__).parents[3] / "examples" / "separable.py" if name == "user-block" else None
    read_as_data = load_model(str(file), block).model
    from ultralytics import YOLO

    for model in (read_as_data, YOLO(file).model):
        np.testing.assert_allclose(model(IMAGE)[0].detach().numpy(), expected, atol=1e-3)
