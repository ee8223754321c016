import json
import shutil
from pathlib import Path

import pandas
import pytest

from ghostgraft import InputError
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.orchestrator.storage.migrations import FORMAT_VERSION
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_request import read_request, write_request
from ghostgraft.orchestrator.storage.run_writer import mark_running, reopen_run

STORED = Path(__file__).parents[2] / "stored"
SEARCH_NAMES = ["format-1", "format-2/run", "format-3/run"]
RUN_NAMES = [*SEARCH_NAMES, "format-3/comparison"]


def copy_run(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / "run")


def read_stored_manifest(run_path):
    return json.loads((run_path / "run.json").read_text())


@pytest.mark.parametrize(
    ("strategy", "objective", "expected"),
    [
        ("ladder", "latency", "multi_objective"),
        ("ladder", "params", "multi_objective"),
        ("optuna", "latency", "multi_objective"),
        ("optuna", "flops", "scalarized"),  # a new run with these settings is multi-objective
        ("greedy", "latency", "greedy_front"),
        ("greedy", "params", "scalarized"),
    ],
)
def test_old_search_keeps_the_selection_policy_that_it_started_under(tmp_path, strategy, objective, expected):
    run_path = copy_run("format-3/run", tmp_path)
    manifest = read_stored_manifest(run_path)
    manifest["config"] |= {"strategy": strategy, "objective": objective}
    (run_path / "run.json").write_text(json.dumps(manifest))
    assert open_run(run_path).manifest.selection_policy == expected


@pytest.mark.parametrize("name", SEARCH_NAMES)
def test_old_evaluation_jobs_gain_the_name_of_their_trial(tmp_path, name):
    run = open_run(copy_run(name, tmp_path))
    evaluations = [job for job in run.auxiliary_jobs.rows if job.name.startswith(("check-", "speed-", "test-"))]
    assert evaluations
    assert [job for job in run.auxiliary_jobs.rows if job.trial_name] == evaluations
    assert all(run.get_trial(job.trial_name).plan == job.plan for job in evaluations)


def test_old_comparison_jobs_name_no_trial(tmp_path):
    jobs = open_run(copy_run("format-3/comparison", tmp_path)).auxiliary_jobs.rows
    assert {(job.kind, job.trial_name) for job in jobs} == {
        (kind, None) for kind in ("probe", "train", "test", "speed")
    }


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("Its node died.\nActorDiedError", "node_died"),
        ("Its worker died, from a crash or for lack of memory.\nActorDiedError", "worker_died"),
        ("Timed out: no batch ended for 600 s. It was last seen at:", "timeout"),
        ("ValueError: Timed out", None),
    ],
)
def test_old_rows_gain_a_loss_cause_from_their_error(tmp_path, error, expected):
    run_path = copy_run("format-3/run", tmp_path)
    for table in ("trials", "stages"):
        part_file = run_path / table / "part-000000.parquet"
        rows = pandas.read_parquet(part_file)
        rows.loc[1, "error"] = error
        rows.to_parquet(part_file)
    run = open_run(run_path)
    for table in (run.trials, run.auxiliary_jobs):
        assert [row.loss_cause for row in table.rows[:2]] == [None, expected]


@pytest.mark.parametrize("name", RUN_NAMES)
def test_upgrade_on_disk_changes_no_value_and_renames_no_key(tmp_path, name):
    run_path = copy_run(name, tmp_path)
    old_manifest = read_stored_manifest(run_path)
    with reopen_run(run_path) as run, mark_running(run, run.manifest.config):
        pass
    upgraded_run = open_run(run_path)
    assert upgraded_run.manifest == run.manifest
    assert upgraded_run.trials.rows == run.trials.rows
    assert upgraded_run.auxiliary_jobs.rows == run.auxiliary_jobs.rows
    assert {"trial_name", "loss_cause"} <= set(pandas.read_parquet(run_path / "stages").columns)
    manifest = read_stored_manifest(run_path)
    assert manifest["format_version"] == FORMAT_VERSION
    assert {"epoch", "training"} <= manifest["schedule"].keys()
    schedule = manifest["schedule"]
    assert not schedule.pop("balances_steps", False)
    assert schedule.items() <= old_manifest["schedule"].items()
    for owner in manifest.get("contenders", [manifest]):
        assert owner["blueprint"].pop("keeps_head_widths")
    if name in SEARCH_NAMES:
        assert manifest["blueprint"] == old_manifest["blueprint"]
        assert (manifest["config"]["precision"], manifest["input_shapes"]) == ("fp32", {})
    else:
        assert manifest["contenders"] == old_manifest["contenders"]


def test_newer_format_is_refused(tmp_path):
    run_path = copy_run("format-1", tmp_path)
    manifest = read_stored_manifest(run_path) | {"format_version": FORMAT_VERSION + 1}
    (run_path / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="needs a newer ghostgraft"):
        open_run(run_path)


def test_old_queued_comparison_equals_a_new_one(tmp_path):
    directory = RunDirectory(tmp_path)
    shutil.copy(STORED / "format-3" / "comparison-request.json", directory.request_file)
    request = read_request(directory)
    settings = {"data": "/data", "out": "/runs/queued", "model": "yolov5n", "plan": "7=ghost", "max_drop": 2}
    assert request.config == load_config(settings | {"task": "compare"})
    assert (request.allowed_directories, request.queued_at) == ((Path("/data"),), 1.0)
    write_request(directory, request)
    assert read_request(directory) == request
    assert list(json.loads(directory.request_file.read_text())) == ["config", "within", "queued"]


@pytest.mark.parametrize("name", SEARCH_NAMES)
def test_old_queued_search_is_read(tmp_path, name):
    directory = RunDirectory(tmp_path)
    stored_config = read_stored_manifest(STORED / name)["config"]
    directory.request_file.write_text(json.dumps({"config": stored_config, "within": [], "queued": 1.0}))
    config = read_request(directory).config
    assert (config.task, config.strategy, config.effort) == (
        "search",
        stored_config["strategy"],
        stored_config["effort"],
    )


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"config": 1}', '{"config": {"task": "train"}}'])
def test_damaged_request_raises_value_error(tmp_path, content):
    directory = RunDirectory(tmp_path)
    directory.request_file.write_text(content)
    with pytest.raises(ValueError):
        read_request(directory)
