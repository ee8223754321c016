"""Several tabs, filters, stale errors, partial damage and phones."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from browsing import ClusterPool, download_file, get_traces, open_view, simulate_run, wait_for_view
from playwright.sync_api import expect

from ghostgraft import show
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_log import make_queued_progress, write_progress

pytestmark = pytest.mark.xdist_group("pages")


def test_a_hung_server_is_noticed_and_signing_out_signs_out_every_tab(open_page, url):
    page = open_page(url)
    wait_for_view(page)
    pending_requests = []
    with page.expect_request("**/overview?*"):
        page.route("**/overview?*", lambda route: pending_requests.append(route))
    expect(page.get_by_role("alert")).to_contain_text("The server is not responding")
    pending_requests.pop().continue_()
    page.unroute("**/overview?*")
    expect(page.get_by_role("alert")).to_have_count(0)

    other_tab = page.context.new_page()
    other_tab.goto(url)
    other_tab.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_the_trial_filter_matches_whole_sites_and_the_phrases_of_the_table(page):
    plans = ["3=ghost", "13=ghost", "7=ghost,23=ghost", "3=ghostv2", "3=w50_d1,levels=p3", "levels=p3_p4"]
    expected_by_query = {
        "3=ghost": [0],
        "3=gho": [0, 3],
        "ghost at 23": [2],
        "Ghost at 7, 23": [2],
        "3=d1": [4],
        "w50_d1 at 3; levels p3": [4],
        "levels=p3": [4],
        "ghostv2": [3],
    }
    script = """async ([plans, queries]) => {
        const { createTrialFilter } = await import(new URL("run/trial_filter.js", plotly.src));
        const run = { choices: [...plans.flatMap(plan => plan.split(",")), "3=d1"] };
        const rows = plans.map((plan, index) => ({ plan, index, trial_id: "id" }));
        return queries.map(query => rows.filter(createTrialFilter(run, query)).map(row => row.index));
    }"""
    assert page.evaluate(script, [plans, list(expected_by_query)]) == list(expected_by_query.values())


def test_round_winners_include_finalists_and_the_csv_marks_estimates(page, runs):
    open_view(page, "runs/greedy/trials?outcome=won&sort=round&order=up")
    expect(page.locator("tbody a")).to_have_text([winner.trial_id for winner in show(runs / "greedy").rounds])
    open_view(page, "runs/ladder/trials")
    with download_file(page, "CSV").path().open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert all(row["estimated_speedup"] and "speedup" not in row for row in rows)
    measured = {row["plan"]: float(row["measured_speedup"]) for row in rows if row["measured_speedup"]}
    assert measured == {point.plan: point.speedup for point in show(runs / "ladder").front}


def test_a_click_on_the_star_opens_the_best_trial(page, runs):
    open_view(page, "runs/greedy")
    page.get_by_role("img", name="Accuracy against").locator(".trace").last.locator(".point").click(force=True)
    expect(
        page.get_by_role("heading", name=f"Trial {get_best_trial(open_run(runs / 'greedy')).trial_id}")
    ).to_be_visible()
    expect(page.locator(".subtitle")).to_contain_text("Scores of different rungs are not compared.")


def test_a_queued_run_is_found_and_an_automatic_resume_can_be_stopped(page, run_directory):
    directory = RunDirectory(simulate_run(run_directory, ClusterPool(crash_after=0)))
    with directory.lock_for_writing():
        write_progress(directory, make_queued_progress("Waiting to start."))
        open_view(page, "?q=queued")
        expect(page.locator("tbody a")).to_have_text([run_directory.name])
        directory.request_file.write_text("{}")
    open_view(page, f"runs/{run_directory.name}")
    expect(page.locator(".status")).to_contain_text("the server will resume it")
    page.get_by_role("button", name="Stop…").click()
    page.get_by_role("dialog").get_by_role("button", name="Stop").click()
    expect(page.locator(".title-row .badge")).to_contain_text("Stopped")


def test_a_missing_sample_hides_only_itself_and_an_error_clears_with_its_cause(page, run_directory):
    samples = shutil.copytree(Path(__file__).parents[2] / "stored" / "format-3" / "run", run_directory) / "samples"
    (samples / "1.jpg").unlink()
    boxes = (samples / "boxes.json").read_text()
    (samples / "boxes.json").write_text("[{}]")
    open_view(page, f"runs/{run_directory.name}/detections")
    expect(page.get_by_role("alert").last).to_have_text(
        "✕Cannot show the images. The run's samples/boxes.json is damaged."
    )
    (samples / "boxes.json").write_text(boxes)
    expect(page.locator(".image-pair")).to_have_count(len(json.loads(boxes)) - 1)
    expect(page.locator(".samples")).to_contain_text("samples/1.jpg is missing")


def test_long_names_stay_distinct_in_an_overlay(page, runs, run_directory):
    paths = [run_directory.with_name(f"{'x' * 45}{index}{'y' * 45}") for index in range(2)]
    for path in paths:
        path.symlink_to(runs / "greedy")
    try:
        open_view(page, f"overlay?run={paths[0].name}&run={paths[1].name}")
        names = [trace["name"].replace("<br>", "") for trace in get_traces(page, "Each run's accuracy")]
    finally:
        for path in paths:
            path.unlink()
    assert names == [path.name for path in paths]


def test_on_a_phone_the_toolbar_is_hidden_and_a_trial_opens_at_the_top(open_page, url):
    page = open_page(url, "runs/greedy", viewport={"width": 390, "height": 700})
    wait_for_view(page)
    expect(page.locator(".modebar").first).to_be_hidden()
    expect(page.locator(".scroll-region").first).not_to_have_css("background-image", "none")
    page.evaluate("document.querySelector('main').focus(); scrollTo(0, 900)")  # as after a tap on a marker
    open_view(page, "runs/greedy/trials/" + get_traces(page, "Accuracy against")[-1]["customdata"][0])
    assert page.evaluate("scrollY") == 0
