"""The verdict, the deployment file, and `select` from the page."""

import json
import shutil
from pathlib import Path

import pytest
from browsing import download_file, find_card, get_traces, open_view
from playwright.sync_api import expect

from ghostgraft import show
from ghostgraft.dashboard.pages.report_html import render_report
from ghostgraft.orchestrator.storage.run import open_run

pytestmark = pytest.mark.xdist_group("pages")


def test_the_verdict_leads_to_the_file_and_its_evidence(page, runs):
    summary = show(runs / "ladder")
    open_view(page, "runs/ladder")
    verdict = page.locator(".status > :first-child")
    expect(verdict).to_contain_text("Verdict: pass")
    expect(verdict).to_contain_text(f"deployment/{summary.deployment.path.name}")
    expect(verdict).to_contain_text("ONNX Runtime, 1 thread, input 64x64, on alpha (Simulated CPU)")
    assert download_file(page, "Deployment file").path().read_bytes() == summary.deployment.path.read_bytes()
    expect(page.locator(".tile", has_text="reference")).to_contain_text(f"{summary.best.speedup / 1.25:.2f}")
    expect(find_card(page, "Operating point").locator("tbody tr")).to_contain_text(
        ["Misses20 → 20", "False alarms2 → 2", "Escapes", "False rejects", "crack10110 → 10"]
    )
    expect(find_card(page, "Object sizes").locator("tbody tr")).to_contain_text(["0.67", "1", "1.5"])
    [reference] = [trace for trace in get_traces(page, "The Pareto front") if trace.get("name") == "Reference"]
    assert reference["x"] == [1.25]
    stopped_count = sum(point.stopped_early for point in summary.front)
    expect(page.locator(".front-table").get_by_text("Stopped early")).to_have_count(stopped_count)


def test_select_sends_the_limits_or_the_point_and_shows_a_refusal(page):
    open_view(page, "runs/ladder")
    dialog = page.get_by_role("dialog")
    page.get_by_role("button", name="Select…").click()
    dialog.get_by_label("Maximum parameters").fill("5")
    dialog.get_by_label("Allowed drop").fill("1.5")
    with page.expect_request("**/select?*") as request_info:
        dialog.get_by_role("button", name="Select").click()
    assert request_info.value.post_data_json == {"max_drop": 1.5, "max_params": 5}
    expect(dialog.get_by_role("alert")).to_contain_text("out of reach")
    dialog.get_by_label("Maximum parameters").fill("")
    expect(dialog.get_by_role("alert")).to_have_count(0)
    dialog.get_by_role("button", name="Cancel").click()

    page.route("**/select?*", lambda route: route.fulfill(json={}), times=1)  # the shared queue must stay empty
    page.get_by_role("button", name="Deliver point 1").click()
    with page.expect_request("**/select?*") as request_info:
        dialog.get_by_role("button", name="Deliver").click()
    assert request_info.value.post_data_json == {"point": 1}
    expect(dialog).to_have_count(0)


def test_a_run_of_format_3_renders_without_a_verdict(page, run_directory):
    shutil.copytree(Path(__file__).parents[2] / "stored" / "format-3" / "run", run_directory)
    open_view(page, f"runs/{run_directory.name}")
    expect(page.locator(".tile", has_text="Test mAP50-95")).to_contain_text("95% interval")
    expect(page.locator(".verdict")).to_have_count(0)


def test_a_fine_tuning_has_no_views_of_a_search(page, runs, run_directory):
    manifest_path = shutil.copytree(runs / "greedy", run_directory) / "run.json"
    manifest = json.loads(manifest_path.read_text())
    policy_key = next(key for key, value in manifest.items() if value == "scalarized")
    manifest_path.write_text(json.dumps(manifest | {policy_key: "finetune"}))
    open_view(page, f"runs/{run_directory.name}")
    expect(page.locator(".headline")).to_contain_text("Against the starting model, the fine-tuned one")
    expect(page.locator(".tabs a")).to_have_text(["Overview", "Detections", "Workers", "Log"])
    expect(page.get_by_role("button", name="Select…")).to_have_count(0)


def test_the_report_names_the_hardware_but_not_the_host_or_the_benchmark_command(runs, tmp_path):
    manifest_path = shutil.copytree(runs / "ladder", tmp_path / "run") / "run.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["config"] |= {"runtime": "command", "benchmark_command": "timer-on-line-7 {model}"}
    manifest_path.write_text(json.dumps(manifest))
    report = render_report(open_run(manifest_path.parent), show(manifest_path.parent))
    assert "on Simulated CPU." in report
    assert "alpha (" not in report
    assert "timer-on-line-7" not in report
