"""The views of a multi-objective search, and of a search space with pruning."""

import math
import shlex

import pandas
import pytest
from browsing import PruningPool, find_card, get_layout, get_traces, open_view, simulate_pruning_run
from playwright.sync_api import expect

from ghostgraft import show
from ghostgraft.dashboard.messages import build_messages
from ghostgraft.search_spaces.plan import Plan

pytestmark = pytest.mark.xdist_group("pages")

TIMES = "\N{MULTIPLICATION SIGN}"


def get_heatmap_cells(page, label):
    """Map `site=option` to the text of each non-empty cell."""
    [heatmap] = get_traces(page, label)
    layout = get_layout(page, label)
    sites = [tick.removeprefix("<b>").partition("<")[0] for tick in layout["xaxis"]["ticktext"]]
    rows = zip(layout["yaxis"]["ticktext"], heatmap["text"], strict=True)
    return {f"{site}={option}": text for option, row in rows for site, text in zip(sites, row, strict=True) if text}


def get_plotted_front(page):
    """Map each point's number to its trace's name and its speed-up, drop, and the two ends of its error bar."""
    points = {}
    for trace in get_traces(page, "The Pareto front"):
        for index, number in enumerate(trace.get("customdata", [])):
            speedup = trace["x"][index]
            drop = -math.sinh(trace["y"][index])
            low = speedup - trace["error_x"]["arrayminus"][index]
            high = speedup + trace["error_x"]["array"][index]
            points[number] = (trace["name"], [speedup, drop, low, high])
    return points


def test_pareto_front_has_error_bars_and_any_point_can_be_exported(page, runs):
    open_view(page, "runs/ladder")
    summary = show(runs / "ladder")
    expect(page.locator(".headline")).to_contain_text(f"is {summary.best.speedup:.2f}{TIMES} as fast as the baseline")
    plotted = get_plotted_front(page)
    assert {name for name, _ in plotted.values()} == {"Recommended", "Meets the budgets", "Rejected"}
    for number, point in enumerate(summary.front, start=1):
        name, values = plotted[number]
        assert values == pytest.approx([point.speedup, point.drop, *point.spread])
        assert (name == "Recommended") == (point.plan == summary.best.plan)
        assert (name == "Rejected") == (point.drop > 1)

    command = page.locator(".command")
    [best_point] = [point for point in summary.front if point.plan == summary.best.plan]
    assert shlex.split(command.inner_text())[-2:] == ["--point", str(best_point.number)]
    page.get_by_role("radio", name="1", exact=True).check()
    page.reload()
    expect(command).to_have_text("ghostgraft export ./ladder --format onnx --out point-1.onnx --point 1")
    page.get_by_role("img", name="The Pareto front").locator(".trace").last.locator(".point").nth(1).click(force=True)
    expect(command).to_contain_text("--point 2")


def test_finished_run_shows_holdout_accuracy_rank_correlation_and_recall(page, runs):
    open_view(page, "runs/ladder")
    summary = show(runs / "ladder")
    messages = build_messages(summary)
    [best_point] = [point for point in summary.front if point.plan == summary.best.plan]
    expect(page.locator(".tile", has_text="Held-out")).to_contain_text(f"0.500 → {best_point.map50_95:.3f}")
    expect(page.locator(".checks li:has(.success)", has_text="8 held-out")).to_contain_text(messages.holdout)
    expect(page.locator(".checks li", has_text=f"{summary.agreement[0].pairs} pairs")).to_contain_text(
        messages.rank_correlation
    )
    expect(page.get_by_text("Score")).to_have_count(0)

    open_view(page, "runs/ladder/curves")
    rows = find_card(page, "How well early rungs predict the last").locator("tbody tr")
    expect(rows).to_contain_text([f"{correlation.tau:.2f}{correlation.pairs}" for correlation in summary.agreement])

    open_view(page, "runs/ladder/detections")
    chip_row = find_card(page, "AP and recall by class").get_by_role("row").filter(has_text="chip")
    expect(chip_row).to_contain_text("{:.3f}{:.3f}".format(*summary.test.classes[1].recall))


def test_unfinished_run_marks_estimates_and_the_pending_holdout_check(page, runs):
    open_view(page, "runs/unfinished_ladder")
    expect(page.locator(".headline")).to_contain_text("so far is about")
    expect(page.locator(".front-table tbody tr").first).to_contain_text("≈")
    holdout_message = build_messages(show(runs / "unfinished_ladder")).holdout
    expect(page.locator(".checks li:has(.info)", has_text="At the end")).to_contain_text([holdout_message])


def test_list_and_overlay_show_the_speedup(page, runs):
    summary = show(runs / "ladder")
    open_view(page, "")
    ladder_row = page.get_by_role("row").filter(has=page.get_by_role("link", name="ladder", exact=True))
    expect(ladder_row).to_contain_text(f"{summary.best.speedup:.2f}{TIMES}{summary.best.latency_ms:.2f} ms")
    open_view(page, "overlay?run=ladder&run=greedy")
    ladder_trace, greedy_trace = get_traces(page, "Each run's accuracy, by Parameters")
    assert ladder_trace["x"] == sorted(point.params for point in summary.front)
    assert show(runs / "greedy").best.params in greedy_trace["x"]
    [trajectory] = get_traces(page, "Change in score")
    assert ladder_trace["line"]["color"] != greedy_trace["line"]["color"] == trajectory["line"]["color"]
    page.get_by_role("radio", name="Speed-up").check()
    assert get_traces(page, "Each run's accuracy, by Speed-up")[0]["x"] == sorted(
        point.speedup for point in summary.front
    )


def test_network_shows_sensitivities_removed_layers_and_named_sites(page, runs):
    open_view(page, "runs/ladder/network")
    pool = PruningPool()
    choices = [(site, option) for site in (1, 2) for option in ("d0", "w75", "w50")]
    choices += [("p3", "box50"), ("p3", "cls50")]
    expected = {f"{site}={option}": f"{1000 * pool.costs[site]:,.0f}" for site, option in choices}
    assert get_heatmap_cells(page, "Sensitivity") == expected
    expect(find_card(page, "Changes to the whole model").locator("tbody tr")).to_contain_text(["levels p3"])

    summary = show(runs / "ladder")
    cheapest = summary.front[0]
    open_view(page, f"runs/ladder/trials/{cheapest.name.rpartition('-')[0]}")
    assert cheapest.objection
    expect(page.locator(".subtitle")).to_contain_text(
        f"Number 1 on the Pareto front. {build_messages(summary).point_statuses[0]}"
    )
    expect(page.locator(".layers .removed strong")).to_have_text(["3"])
    expect(page.locator(".sites li")).to_contain_text(["Head at p3box50", "Head at p4removed", "levelsp3"])
    bar_heights = page.locator(".plan-bar").evaluate_all("bars => bars.map(bar => parseFloat(bar.style.height))")
    layers = pool.space.inspect_plan(Plan.parse(cheapest.plan)).layers
    assert bar_heights == pytest.approx([layer.params / 20 for layer in layers])


def test_a_progressive_search_counts_the_training_of_earlier_students(page, run_directory):
    simulate_pruning_run(run_directory, strategy="progressive")
    trials = pandas.read_parquet(run_directory / "trials").query("rung == 0").set_index("trial_id")
    child = trials.query("round == 2").dropna(subset="parent").iloc[0]
    for tab in ("", "/network", "/curves", f"/trials/{child.name}"):
        open_view(page, f"runs/{run_directory.name}{tab}")
    expect(find_card(page, "Rungs")).to_contain_text(f"{child.steps + trials.steps[child.parent]:,} distillation steps")


def test_headline_says_why_the_baseline_was_delivered(page, run_directory):
    simulate_pruning_run(run_directory, max_drop=0.01, objective="params", rounds=1)
    open_view(page, f"runs/{run_directory.name}")
    reason = build_messages(show(run_directory)).no_recommendation
    expect(page.locator(".headline")).to_have_text(f"The delivered model is the baseline. {reason}")
    assert "Recommended" not in {trace.get("name") for trace in get_traces(page, "The Pareto front, by Parameters")}


def test_heat_map_of_a_large_space_is_by_option_and_site(page, run_directory):
    pool = PruningPool(15)
    simulate_pruning_run(run_directory, pool, strategy="greedy", rounds=1)
    open_view(page, f"runs/{run_directory.name}/network")
    cells = get_heatmap_cells(page, "by option and site")
    assert cells.keys() == set(pandas.read_parquet(run_directory / "trials").query("round == 1").plan)
    assert cells["p3=box50_cls50"] == f"\N{MINUS SIGN}{pool.costs['p3']:.1f}"
