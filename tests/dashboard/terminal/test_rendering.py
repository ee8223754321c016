"""What `show`, `list` and `inspect` print."""

import re
import shlex

import pytest
from browsing import build_pruning_space, simulate_pruning_run, simulate_run
from rich.console import Console

from ghostgraft import show
from ghostgraft.dashboard.messages import build_messages, get_recommended_point
from ghostgraft.dashboard.terminal.glossary import explain_plans
from ghostgraft.dashboard.terminal.inspection import render_inspection
from ghostgraft.dashboard.terminal.run_list import render_run_list
from ghostgraft.dashboard.terminal.summary import render_summary
from ghostgraft.orchestrator.reporting.run_index import RunIndex
from ghostgraft.orchestrator.storage.delivery import ClassMetrics
from ghostgraft.search_spaces.plan import Plan


def capture_lines(renderable, width=80):
    """Return the printed lines, with each run of spaces collapsed to one."""
    console = Console(width=width, markup=False)
    with console.capture() as capture:
        console.print(renderable, crop=False)
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def get_defined_codes(lines):
    return [match[1] for line in lines if (match := re.match(r" *([a-z][a-z0-9_=]+): ", line))]


def test_show_lists_the_front_with_speedup_ranges_and_statuses(runs):
    summary = show(runs / "ladder")
    lines = capture_lines(render_summary(summary))
    for number, point in enumerate(summary.front, start=1):
        [row] = [line for line in lines if line.startswith(f"{'*' * point.stopped_early}{number} ")]
        assert (
            f"{point.speedup:.2f}x ({point.spread[0]:.2f}-{point.spread[1]:.2f}) {point.latency_ms:.2f} ms int8" in row
        )
        assert ("Recommended" in row) == (point.plan == summary.best.plan)
        assert (f"Loses {point.drop:.2f}" in row) == (point.drop > 1)
    assert f"Latency 10.00 ms 8.00 ms {summary.best.latency_ms:.2f} ms {summary.best.speedup:.2f}x as fast" in lines
    assert "The Pareto front was evaluated on 8 held-out validation images, which were not used to rank plans." in lines
    assert not any("Score" in line for line in lines)


def test_plans_and_the_export_command_are_not_wrapped_in_a_narrow_terminal(runs, tmp_path):
    summary = show(runs / "ladder").model_copy(update={"run": tmp_path / "my run; ls"})
    lines = capture_lines(render_summary(summary), width=30)
    assert all(f"{number}: {point.plan}" in lines for number, point in enumerate(summary.front, start=1))
    [command] = [shlex.split(line) for line in lines if line.startswith("ghostgraft export")]
    assert (command[2], command[-2:]) == (str(summary.run), ["--point", str(get_recommended_point(summary).number)])


def test_a_scalarized_search_shows_its_rounds_and_score(runs):
    lines = capture_lines(render_summary(show(runs / "greedy")))
    assert "Round Score Winner" in lines
    assert any(line.startswith("Score 0.4100") for line in lines)
    assert not any("front" in line for line in lines)


def test_the_score_formula_has_the_weights_and_objective_of_the_run(tmp_path):
    run = simulate_run(tmp_path / "run", accuracy_weight=0.8, size_weight=0.3, objective="flops", rounds=1)
    expected = "Score = 0.8 * mean(mAP50, mAP50-95) - 0.3 * FLOPs / baseline FLOPs. Higher is better."
    assert expected in capture_lines(render_summary(show(run)))


@pytest.mark.parametrize(("name", "expected_codes"), [("greedy", ["ghost"]), ("training_teacher", [])])
def test_show_defines_only_the_codes_that_it_prints(runs, name, expected_codes):
    assert get_defined_codes(capture_lines(render_summary(show(runs / name)))) == expected_codes


@pytest.mark.parametrize(("name", "code"), [("ladder", "levels=p3"), ("compared", "ghost")])
def test_the_codes_of_a_front_and_a_comparison_are_defined(runs, name, code):
    assert code in get_defined_codes(capture_lines(render_summary(show(runs / name))))


def test_each_kind_of_built_in_code_is_defined_once():
    expected_by_code = {
        "w50": "50% of the layer's channels",
        "d1": "keeps 1 of the layer's bottlenecks",
        "k3": "stem",
        "box25": "25% of the channels in that level's box branch",
        "cls50": "50% of the channels in that level's class branch",
        "w50_d1": "both",
        "levels=p4_p5": "only at P4, P5 (",
        "levels=p3_via_p4": "only at P3, from features that still pass through P4",
        "imgsz=512": "512 px",
        "activation=relu": "with relu",
        "reg_max=4": "bins",
        "ghost": "GhostConv",
        "ghostv2": "GhostNetV2",
        "dcn": "deformable",
    }
    plans = [
        "6=w50_d1,p3=box25_cls50,levels=p3_via_p4",
        "0=w50_k3,activation=relu,reg_max=4",
        "levels=p4_p5,imgsz=512,1=ghost,2=ghostv2,4=dcn,5=custom2,7=w25,8=combined",
    ]
    _, *definitions = explain_plans(plans)
    assert get_defined_codes(definitions) == list(expected_by_code)
    for definition, expected in zip(definitions, expected_by_code.values(), strict=True):
        assert expected in definition


def test_an_unfinished_front_is_marked_as_estimated(runs):
    summary = show(runs / "unfinished_ladder")
    text = "\n".join(capture_lines(render_summary(summary)))
    assert all(f"≈{point.speedup:.2f}x" in text for point in summary.front)
    assert f"--plan {summary.best.plan}" in text  # the numbers may still change
    assert "At the end, the Pareto front is evaluated on 8 held-out" in text


def test_max_drop_is_named_if_it_rejects_every_point(tmp_path):
    summary = show(simulate_pruning_run(tmp_path / "run", max_drop=0.01))
    min_drop = min(point.drop for point in summary.front)
    [line] = [line for line in capture_lines(render_summary(summary)) if "No model met every budget" in line]
    assert f"loses {min_drop:.2f} points of mAP50-95, and --max-drop is 0.01" in line
    assert "too small to hold images out" in build_messages(summary).holdout


def test_a_limit_that_shaped_the_plans_is_named(tmp_path):
    messages = build_messages(show(simulate_pruning_run(tmp_path / "run", max_params=1000)))
    assert "Of the plans generated for --max-params 1000, even the most accurate" in messages.no_recommendation


def test_points_with_the_same_rejection_code_are_reported_once(tmp_path):
    summary = show(simulate_pruning_run(tmp_path / "run", max_drop=50, max_params=10))
    [cheapest, *_] = summary.front
    assert "more than max_params=10" in cheapest.objection
    slower = cheapest.model_copy(update={"objection": "9,999 parameters, more than max_params=10"})
    message = build_messages(summary.model_copy(update={"front": [cheapest, slower]})).no_recommendation
    assert message.endswith(f"Those within --max-drop are rejected for other reasons. Number 1: {cheapest.objection}.")


def test_the_classes_with_the_largest_loss_are_shown_with_escaped_names(runs):
    summary = show(runs / "ladder")
    classes = [ClassMetrics(name=f"\x1b{index}", ap=(0.5, 0.5 - index / 100), recall=(0.9, 0.8)) for index in range(30)]
    test = summary.test.model_copy(update={"classes": classes, "operating_point": None})
    lines = capture_lines(render_summary(summary.model_copy(update={"test": test, "zoom": []})))
    rows = [line for line in lines if "→" in line]
    assert rows[0] == r"\x1b29 0.500 → 0.210 -29.0 0.900 → 0.800 -10.0"
    assert f"and {30 - len(rows)} more in --json" in lines


def test_the_list_has_latency_columns_only_if_a_run_measures_latency(runs):
    entry_by_name = {entry.name: entry for entry in RunIndex(runs).list_entries()}
    best = entry_by_name["ladder"].summary.best
    lines = capture_lines(render_run_list(list(entry_by_name.values())))
    points = 100 * entry_by_name["ladder"].summary.test.difference
    expected_row = rf"ladder finished {best.speedup:.2f}x {best.latency_ms:.2f} ms .* {points:+.1f} test pass"
    assert any(re.match(expected_row, line) for line in lines)
    assert "damaged damaged" in lines
    assert "Run State Trials Parameters mAP50-95 Now" in capture_lines(render_run_list([entry_by_name["scratch"]]))


def test_inspect_prints_one_line_for_each_site_with_its_atomic_options():
    inspection = build_pruning_space().inspect_plan(Plan.parse("1=w50_d0,levels=p3,p3=box50"))
    lines = capture_lines(render_inspection(inspection))
    assert lines[4:7] == ["1 C3 300 3.000 w50_d0 d0 w75 w50", "2 C3 840 8.400 d0 w75 w50", "3 C3 0 0.000 removed"]
    assert lines[8:11] == ["p3 box50 box50 cls50", "p4 box50 cls50", "levels p3 p3"]
    assert get_defined_codes(lines) == ["w50", "d0", "box50", "cls50", "w50_d0", "levels=p3"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, True),
        ({"stopped": True, "reason": "stopped on request"}, True),
        ({"resumes_automatically": True}, False),
    ],
)
def test_resuming_is_suggested_unless_the_server_will_do_it(runs, fields, expected):
    lines = capture_lines(render_summary(show(runs / "unfinished_ladder").model_copy(update=fields)))
    assert lines[-1].startswith("Resume with: ghostgraft resume") == expected
