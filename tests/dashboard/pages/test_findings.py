"""The dashboard claims no more than a run's results support."""

import json

import pandas
import pytest
from browsing import DROP_BY_SITE, ClusterPool, find_card, get_layout, get_traces, open_view, simulate_run
from playwright.sync_api import expect

from ghostgraft import show

pytestmark = pytest.mark.xdist_group("pages")


class FixedAccuracyPool(ClusterPool):
    """`get_accuracy` maps each job to its mAP."""

    def __init__(self, get_accuracy):
        super().__init__()
        self._get_accuracy = get_accuracy

    def compute_result(self, job):
        result = super().compute_result(job)
        accuracy = self._get_accuracy(job)
        return result.model_copy(update={"map50": accuracy, "map50_95": accuracy}) if result.map50 else result


def get_trace_names(page, label):
    return {trace["name"] for trace in get_traces(page, label)}


def get_reference_line_values(page, label):
    return [shape["y0"] for shape in get_layout(page, label).get("shapes", [])]


def test_no_layer_is_redundant_if_every_plan_loses_accuracy(page, run_directory):
    simulate_run(run_directory, FixedAccuracyPool(lambda job: 0.2 if job.plan else 0.5), strategy="optuna", trials=48)
    open_view(page, f"runs/{run_directory.name}/network")
    expect(page.locator(".redundancy")).to_contain_text("0 of 6 layers")


def test_training_from_scratch_is_compared_with_the_baseline_only_at_the_last_rung(page, run_directory):
    simulate_run(run_directory, protocol="scratch", rounds=1)
    view = f"runs/{run_directory.name}"
    open_view(page, f"{view}/network")
    expect(page.locator(".redundancy")).to_contain_text("2 of 6 layers")
    expect(page.locator(".redundancy")).to_contain_text("no result for 4 of the rest")
    open_view(page, f"{view}?rung=0")
    assert get_trace_names(page, "at rung 0") == {"Rung 0", "Pareto front"}
    assert get_reference_line_values(page, "at rung 0") == []
    open_view(page, f"{view}?rung=2")
    assert "Baseline" in get_trace_names(page, "at rung 2")

    last_rungs = pandas.read_parquet(run_directory / "trials").query("round > 0").groupby("trial_id").rung.max()
    baseline_column = find_card(page, "AP and recall by class").get_by_role("columnheader", name="Baseline AP")
    for trial_id, expected_count in ((last_rungs.idxmin(), 0), (last_rungs.idxmax(), 1)):
        open_view(page, f"{view}/trials/{trial_id}")
        expect(page.locator(".tile", has_text="points")).to_have_count(expected_count)
        expect(baseline_column).to_have_count(expected_count)


def test_sorting_by_accuracy_sorts_by_rung_first(page):
    open_view(page, "runs/optuna/trials?sort=map50_95")
    expect(page.locator("tbody tr")).to_have_count(49)
    rungs = page.locator("tbody td:nth-child(5)").all_inner_texts()
    assert rungs == sorted(rungs, reverse=True)  # Final, 1, 0


def test_a_max_drop_that_rejects_nothing_is_not_reported_as_a_passed_check(page, run_directory):
    simulate_run(run_directory, max_drop=100, deliver="last")
    open_view(page, f"runs/{run_directory.name}")
    assert get_reference_line_values(page, "Accuracy against") == [0.5]
    expect(page.get_by_role("term").filter(has_text="Allowed drop")).to_have_count(0)
    expect(page.locator(".checks li:has(.success)")).to_have_text(["✓None of the 21 trials failed."])
    expect(page.locator(".checks")).to_contain_text("an earlier one may score higher")
    open_view(page, f"runs/{run_directory.name}/network")
    redundant_count = sum(drop <= 1 for drop in DROP_BY_SITE.values())
    expect(page.locator(".redundancy")).to_contain_text(f"{redundant_count} of 6 layers")


def test_a_baseline_with_near_zero_accuracy_is_flagged_in_every_view(page, run_directory):
    simulate_run(run_directory, FixedAccuracyPool(lambda job: 0.02), rounds=1, min_baseline_map50=0)
    open_view(page, "")
    expect(page.get_by_role("row").filter(has_text=run_directory.name)).to_contain_text("see warning")
    for tab in ("", "/network"):
        open_view(page, f"runs/{run_directory.name}{tab}")
        expect(page.locator(".status")).to_contain_text(show(run_directory).warning)
        expect(page.locator(".checks .success, .redundancy")).to_have_count(0)


def test_notes_on_the_data_set_are_separate_from_the_reliability_checks(page, run_directory):
    interval_note = "With so few test images, the interval can show little."
    dataset_note = "<b>Skipped</b>"
    manifest_path = simulate_run(run_directory, rounds=1) / "run.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["data"]["notes"] = [interval_note, dataset_note]
    manifest_path.write_text(json.dumps(manifest))
    open_view(page, f"runs/{run_directory.name}")
    expect(find_card(page, "Reliability checks")).not_to_contain_text(dataset_note)
    expect(find_card(page, "Notes on the data set").locator("li")).to_have_text(
        [f"i{interval_note}", f"i{dataset_note}"]
    )


def test_a_resumed_run_warns_that_the_test_split_was_used_again(page, run_directory):
    simulate_run(run_directory, rounds=1)
    open_view(page, f"runs/{run_directory.name}")
    checks = page.locator(".checks")
    expect(checks).to_contain_text("The test split was read once.")
    simulate_run(run_directory, rounds=2)
    expect(checks).to_contain_text("The test split was read 2 times.")


def test_a_comparison_counts_its_missing_results(page, run_directory):
    simulate_run(run_directory, ClusterPool(crash_after=4), task="compare", plan=["1=ghost"], seeds=2)
    tested_count = sum(len(row.map50_95.values) for row in show(run_directory).comparison.rows if row.map50_95)
    open_view(page, f"runs/{run_directory.name}")
    headline = page.locator(".headline")
    expect(headline).to_contain_text(f"{4 - tested_count} of its 4 results missing")
    simulate_run(run_directory)
    expect(headline).to_contain_text("over 2 seeds. Row b")
