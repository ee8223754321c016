import json
import shutil
import subprocess
import sys

import pandas
import pytest
from helpers import SITES, TINY_YAML
from in_process import invoke_cli
from typer.main import get_command

from ghostgraft.cli import app
from ghostgraft.orchestrator.config.schema import DERIVED_FIELDS, SETTING_FIELDS, ComparisonConfig


def test_a_search_delivers_a_smaller_model_within_max_drop(finished_search):
    summary = finished_search.summary
    baseline, best, test = (summary[key] for key in ("baseline", "best", "test"))
    assert summary["state"] == "finished"
    assert baseline["map50"] > 0.8
    assert best["params"] < baseline["params"]
    assert best["gflops"] < baseline["gflops"]
    assert best["map50_95"] >= baseline["map50_95"] - 0.05
    assert test["interval"][0] < test["difference"] < test["interval"][1]
    assert min(summary["cost"].values()) > 0


def test_pandas_reads_every_rung_with_the_papers_score(finished_search):
    trials = pandas.read_parquet(finished_search.run / "trials")
    assert not trials.duplicated(["trial_id", "rung"]).any()
    assert set(trials.query("round == 1").plan) == {f"{site}=ghost" for site in SITES}
    expected = 0.94 * (trials.map50 + trials.map50_95) / 2 - 0.06 * trials.params / trials.params[0]
    assert trials.score.tolist() == pytest.approx(expected.tolist())
    assert trials.worker.nunique() <= len(SITES)


def test_a_search_neither_uses_the_network_nor_changes_the_data(finished_search):
    assert finished_search.network_attempts == ""
    assert finished_search.is_data_unchanged


def test_progress_reports_the_time_left_and_each_winner(finished_search):
    assert " left\n" in finished_search.progress
    assert "Round 2: score" in finished_search.progress
    assert "Traceback" not in finished_search.progress


def test_show_repeats_the_result(finished_search):
    assert json.loads(invoke_cli("show", finished_search.run, "--json").stdout) == finished_search.summary
    text = invoke_cli("show", finished_search.run).stdout
    assert f"{finished_search.summary['best']['params']:,}" in text
    assert text.startswith("Verdict:")


def test_reading_a_run_imports_neither_torch_nor_ray(finished_search):
    command = [sys.executable, "-X", "importtime", "-m", "ghostgraft", "show", finished_search.run]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "pyarrow" in imported_modules
    assert not imported_modules & {"torch", "ray", "optuna"}


def test_inspect_agrees_with_the_search(finished_search):
    best = finished_search.summary["best"]
    flags = ["--classes", 4, "--imgsz", 64, "--plan", best["plan"], "--json"]
    inspection = json.loads(invoke_cli("inspect", TINY_YAML, *flags).stdout)
    assert (inspection["params"], inspection["gflops"]) == (best["params"], best["gflops"])
    assert inspection["baseline_params"] == finished_search.summary["baseline"]["params"]
    assert f"{best['params']:,} parameters" in invoke_cli("inspect", finished_search.run / "best.pt").stdout


def test_inspect_counts_a_line_scan_at_its_own_shape():
    def count_gflops(*flags):
        return json.loads(invoke_cli("inspect", TINY_YAML, "--json", *flags).stdout)["gflops"]

    square_gflops = count_gflops("--imgsz", 256)
    assert count_gflops("--imgsz", "32,256") == pytest.approx(square_gflops / 8)
    assert count_gflops("--imgsz", "32,256", "--plan", "imgsz=128") == pytest.approx(square_gflops / 16)


@pytest.mark.parametrize("command", ["demo", "search", "resume", "show", "inspect", "export"])
def test_every_command_has_help(command):
    assert f" {command} [OPTIONS]" in invoke_cli(command, "--help").stdout


def test_search_help_lists_every_setting_and_data_format():
    text = " ".join(invoke_cli("search", "--help").stdout.split())
    assert [name for name in SETTING_FIELDS if f"--{name.replace('_', '-')}" not in text] == []
    data_formats = ("YOLO", "COCO", "VOC", "LabelMe", "CVAT", "Label Studio", "Darknet", "NDJSON")
    assert [name for name in data_formats if name not in text] == []


def test_compare_has_a_flag_for_each_comparison_setting_and_no_other():
    parameters = {parameter.name for parameter in get_command(app).commands["compare"].params}
    settings = ComparisonConfig.model_fields.keys() - DERIVED_FIELDS
    assert parameters - {"config", "json"} == settings - {"task", "against"}


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--data", "absent"], "no such file"),
        (["--model", "yolov99"], "Unknown model"),
        (["--imgsz", 100], "multiple of 16"),
        (["--imgsz", "72,128"], "such as 80,128"),
        (["--imgsz", "128x64"], "Give HEIGHT,WIDTH"),
        (["--max-drop", -1], "max_drop"),
        (["--address", "127.0.0.1:9"], "Cannot join"),
    ],
)
def test_invalid_input_is_rejected_and_leaves_no_run(search_flags, tmp_path, flags, expected_message):
    result = invoke_cli("search", *search_flags, "--out", tmp_path / "run", *flags, exit_code=2)
    assert expected_message in result.stderr
    assert not (tmp_path / "run").exists()


def test_more_cpus_than_any_node_has_are_rejected_and_leave_no_run(without_ray, search_flags, tmp_path):
    result = invoke_cli("search", *search_flags, "--out", tmp_path / "run", "--cpus-per-trial", 4096, exit_code=2)
    assert "no node has that" in result.stderr
    assert not (tmp_path / "run").exists()


def test_data_with_no_boxes_is_rejected(rings, search_flags, tmp_path):
    data = shutil.copytree(rings.parent, tmp_path / "data")
    for label_file in data.rglob("*.txt"):
        label_file.write_text("")
    result = invoke_cli("search", *search_flags, "--data", data, "--out", tmp_path / "run", exit_code=2)
    assert "boxes" in result.stderr
    assert "Traceback" not in result.stderr


def test_out_must_be_new_and_outside_the_data(finished_search, search_flags, rings, tmp_path):
    (tmp_path / "notes.txt").touch()
    for output_directory, expected_message in [
        (finished_search.run, "already holds a run"),
        (tmp_path, "not an empty"),
        (rings.parent / "run", "inside"),
    ]:
        assert expected_message in invoke_cli("search", *search_flags, "--out", output_directory, exit_code=2).stderr


def test_a_directory_without_a_run_is_rejected_and_left_unchanged(tmp_path):
    for command in ("show", "resume"):
        assert "holds no run" in invoke_cli(command, tmp_path, exit_code=2).stderr
    assert not list(tmp_path.iterdir())
