"""What each view shows of simulated runs, whose ground truth is known."""

import csv
import json
import shutil

import pandas
import pytest
from browsing import (
    DROP_BY_SITE,
    ClusterPool,
    download_file,
    find_card,
    get_traces,
    open_view,
    simulate_run,
    wait_for_view,
)
from playwright.sync_api import expect

from ghostgraft import show
from ghostgraft.dashboard.report import write_report
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.storage.run import open_run

pytestmark = pytest.mark.xdist_group("pages")

TABS = ["", "/network", "/curves", "/trials", "/detections", "/workers", "/log"]


def filter_traces(data, name):
    return [trace for trace in data if trace["name"] == name]


def get_points(data, name):
    return [point for trace in filter_traces(data, name) for point in zip(trace["x"], trace["y"], strict=True)]


def test_list_tolerates_a_damaged_run_and_overlays_the_selected_runs(page, runs):
    open_view(page, "")
    for name, text in {"greedy": "Finished", "scratch": "Interrupted", "damaged": "part-000000.parquet"}.items():
        expect(page.get_by_role("row").filter(has=page.get_by_role("link", name=name))).to_contain_text(text)
    for name in ("greedy", "scratch"):
        page.get_by_label(f"Overlay {name}").check()
    page.get_by_role("button", name="Overlay 2 runs").click()

    expect(page.get_by_role("alert")).to_contain_text("differ in data set, image size, runtime, protocol")
    summary = show(runs / "greedy")
    gains = [0, *(winner.score - summary.baseline.score for winner in summary.rounds)]
    assert filter_traces(get_traces(page, "Change in score"), "greedy")[0]["y"] == pytest.approx(gains)


def test_the_trajectory_has_every_row_once_and_one_axis_for_each_rung(page, runs):
    open_view(page, "runs/greedy")
    summary = show(runs / "greedy")
    trials = pandas.read_parquet(runs / "greedy" / "trials")
    expect(page.locator(".headline")).to_have_text(
        "The best model has 20.0% fewer parameters than the baseline, and loses 0.4 points of mAP50-95 "
        "on 16 test images."
    )
    data = get_traces(page, "Score of each trial by round")
    panel_by_axes = {("x", "y2"): 0, ("x", "y"): 1, ("x2", "y"): 2, ("x", "y3"): "failed"}
    plotted = [
        (trial_id, panel_by_axes[trace.get("xaxis", "x"), trace.get("yaxis", "y")])
        for trace in data
        for trial_id in trace["customdata"]
        if trial_id != trials.trial_id[0]
    ]
    stored = [(row.trial_id, "failed" if row.status == "failed" else row.rung) for row in trials.itertuples()][1:]
    assert sorted(plotted, key=str) == sorted(stored, key=str)
    winners = [(winner.round, winner.score) for winner in summary.rounds]
    assert get_points(data, "Round winners") == [(0, summary.baseline.score), *winners]
    symbols = [
        filter_traces(data, name)[0]["marker"]["symbol"] for name in ("Promoted", "Stopped early", "Failed", "Best")
    ]
    assert len(set(symbols)) == 4

    page.get_by_role("radio", name="By time").check()
    page.reload()
    end_times = (trials.started + trials.seconds - 1.8e9)[trials.status == "failed"]
    assert [x for x, _ in get_points(get_traces(page, "by time"), "Failed")] == pytest.approx(list(end_times), abs=1e-3)


@pytest.mark.parametrize(("cost", "label", "rung"), [("params", "Parameters", 1), ("gflops", "GFLOPs", 0)])
def test_the_pareto_front_is_the_non_dominated_trials_of_one_rung(page, runs, cost, label, rung):
    trials = pandas.read_parquet(runs / "optuna" / "trials").query("round > 0 and rung == @rung")
    points = set(zip(trials[cost], trials.map50_95, strict=True))

    def is_dominated(point):
        return any(other != point and other[0] <= point[0] and other[1] >= point[1] for other in points)

    open_view(page, f"runs/optuna?cost={cost}&rung={rung}")
    data = get_traces(page, f"Accuracy against {label} at rung {rung}")
    assert get_points(data, "Pareto front") == sorted(point for point in points if not is_dominated(point))


def test_the_heat_map_finds_the_true_cost_of_each_layer(page):
    open_view(page, "runs/greedy/network")
    [measured] = get_traces(page, "Change in mAP50-95")
    assert measured["z"][0] == pytest.approx([-cost for cost in DROP_BY_SITE.values()])
    assert measured["z"][1][:3] == [
        pytest.approx(-DROP_BY_SITE[1]),
        pytest.approx(-DROP_BY_SITE[2]),
        None,
    ]  # the trial at site 3 failed
    expect(page.locator(".redundancy")).to_contain_text("5 of 6 layers")
    expect(page.locator(".layers .changed strong")).to_have_text(["2", "4", "5", "6"])

    open_view(page, "runs/optuna/network")
    [estimated] = get_traces(page, "Change in mAP50-95")
    assert estimated["z"][-1] == pytest.approx(
        [sign * cost for cost in DROP_BY_SITE.values() for sign in (-1, 1)], abs=0.2
    )
    expect(page.locator(".redundancy")).to_contain_text("Estimated")


def test_curves_say_where_and_why_a_trial_ended(page):
    open_view(page, "runs/greedy/curves?round=2")
    rows = find_card(page, "Learning curves").get_by_role("row")
    expect(rows.filter(has_text="ghost at 1")).to_contain_text(
        "Ranked 4 of 4 at rung 0, and only the best 2 were promoted."
    )
    expect(rows.filter(has_text="ghost at 3")).to_contain_text("OutOfMemoryError")
    assert filter_traces(get_traces(page, "The teacher's accuracy"), "mAP50")[0]["x"] == [15, 30, 40]

    open_view(page, "runs/scratch/curves?round=2")  # it was interrupted in this round, so its trials are pending
    expect(rows.filter(has_text="Pending")).to_have_count(5)


def test_workers_show_a_dead_node_and_failures_by_cause(page):
    open_view(page, "runs/greedy/workers")
    expect(page.get_by_role("img", name="Each worker's jobs")).to_contain_text("node died")
    expect(page.get_by_role("row").filter(has_text="beta:21")).to_contain_text("Node died")
    expect(page.locator(".failures li")).to_contain_text(["2 jobs failed", "1 attempt lost"])
    page.locator(".failures").get_by_role("link").first.click()
    expect(page.get_by_role("region", name="Error")).to_contain_text("GiB\ntraceback")


def test_trials_are_sorted_filtered_and_downloaded_in_table_order(page, runs):
    open_view(page, "runs/optuna/trials")
    page.get_by_role("searchbox").press_sequentially("1=ghost")
    for _ in range(2):
        page.get_by_role("button", name="Parameters").click()
    page.reload()
    with download_file(page, "CSV").path().open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    stored = pandas.read_parquet(runs / "optuna" / "trials").groupby("trial_id").last()
    expected = stored[stored.plan.str.contains("1=ghost")]
    assert {row["trial_id"]: float(row["score"]) for row in rows} == expected.score.to_dict()
    assert [int(row["params"]) for row in rows] == sorted(expected.params)
    expect(page.locator("tbody a")).to_have_text([row["trial_id"] for row in rows])

    page.locator("tbody a").first.click()
    expect(page.locator(".plan code")).to_have_text(rows[0]["plan"])
    expect(find_card(page, "AP and recall by class").locator("tbody tr")).to_contain_text(
        ["crack", "chip", "no objects"]
    )
    expect(find_card(page, "Log")).to_contain_text("loss 0.1")


def test_a_comparison_shows_its_table_and_every_seed(page, runs):
    open_view(page, "runs/compared")
    comparison = show(runs / "compared").comparison
    expect(page.locator("tbody tr").nth(1)).to_contain_text("".join(comparison.format_cells()[2][:5]))
    assert filter_traces(get_traces(page, "Test mAP50-95"), "One seed")[0]["x"] == [
        100 * value for row in comparison.rows for value in row.map50_95.values
    ]
    assert download_file(page, "CSV").path().read_bytes() == (runs / "compared" / "comparison.csv").read_bytes()


def test_every_view_fits_a_phone(open_page, url):
    page = open_page(url, viewport={"width": 360, "height": 740}, color_scheme="dark")
    views = [f"runs/{name}{tab}" for name in ("greedy", "ladder", "scratch", "training_teacher") for tab in TABS]
    for view in ["", "overlay?run=greedy", "runs/compared", "runs/compared/workers", "runs/damaged", *views]:
        open_view(page, view)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, view


def test_plots_follow_the_theme(open_page, url):
    page = open_page(url, "runs/greedy", color_scheme="dark")
    plot_background = page.locator("plot-view .main-svg").first
    expect(plot_background).to_have_css("background-color", "rgb(24, 27, 36)")
    page.get_by_label("Theme").select_option(label="Light theme")
    expect(plot_background).to_have_css("background-color", "rgb(255, 255, 255)")


def test_the_keyboard_reaches_a_trial(open_page, url):
    page = open_page(url)
    for text in ("greedy", "Trials", "004-"):
        wait_for_view(page)
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.closest('a')?.innerText ?? ''").startswith(text):
                break
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("greedy")
    expect(page.get_by_role("heading", name="Trial 004-")).to_be_visible()


def test_a_run_of_format_1_names_its_missing_data(page, run_directory):
    run = simulate_run(run_directory)
    for part in run.glob("[ts]*/part-*"):
        pandas.read_parquet(part).drop(columns=["class_ap", "log"]).to_parquet(part)
    result = json.loads((run / "result.json").read_text())
    result["delivery"]["test"]["classes"] = []
    (run / "result.json").write_text(json.dumps(result))
    open_view(page, f"runs/{run.name}/detections")
    expect(page.locator(".empty strong")).to_have_text(
        ["This run has no sample images.", "This run has no per-class metrics."]
    )
    open_view(page, f"runs/{run.name}/trials/{get_best_trial(open_run(run)).trial_id}")
    expect(find_card(page, "Log")).to_contain_text("has no log")


def test_overlapping_markers_are_downsampled_and_zooming_restores_them(page, run_directory):
    simulate_run(run_directory, ClusterPool(dict.fromkeys(range(1, 17), 0)), options=("ghost", "wide"))
    trials = run_directory / "trials" / "part-000000.parquet"
    rows = pandas.read_parquet(trials.parent)
    stopped = rows[(rows["round"] > 0) & (rows.groupby("trial_id").rung.transform("max") == 0)]
    rows = pandas.concat([rows, *(stopped.assign(trial_id=str(copy) + stopped.trial_id) for copy in range(3))])
    for start in range(0, len(rows), 256):
        rows[start : start + 256].to_parquet(trials.with_name(f"part-{start // 256:06}.parquet"), index=False)
    open_view(page, f"runs/{run_directory.name}")
    assert len(get_points(get_traces(page, "Score of each"), "Stopped early")) < 4 * len(stopped) / 2
    page.evaluate("Plotly.relayout(document.querySelector('plot-view > div'), {'xaxis.range': [0.5, 1.5]})")
    stopped_markers = page.locator("plot-view .subplot.xy2 .point[style*='fill: none']")
    expect(stopped_markers).to_have_count(4 * sum(stopped["round"] == 1))


@pytest.mark.parametrize(("name", "plot_count"), [("greedy", 5), ("ladder", 5), ("compared", 1)])
def test_the_report_renders_without_a_server_and_names_no_directory_or_host(
    open_page, runs, tmp_path, name, plot_count
):
    run = shutil.copytree(runs / name, tmp_path / name)
    write_report(open_run(run))
    page = open_page((run / "report.html").as_uri())
    expect(page.locator("plot-view[data-state=drawn]")).to_have_count(plot_count)
    content = page.locator("#run").text_content()
    assert [private_text for private_text in (str(runs), str(tmp_path), "alpha") if private_text in content] == []
