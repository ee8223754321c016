"""End to end: a `ghostgraft serve` process, a search on Ray, and a browser."""

import os
import re
import subprocess

import pandas
import pytest
from browsing import TOKEN, download_file, find_card, get_traces, open_view
from helpers import COMMAND, run_cli
from playwright.sync_api import expect

from ghostgraft import show

pytestmark = pytest.mark.xdist_group("pages")

SEARCH_TIMEOUT = {"timeout": 150_000}


@pytest.fixture
def server_process(tmp_path):
    environment = os.environ | {"GHOSTGRAFT_TOKEN": TOKEN}
    command = [*COMMAND, "serve", "--runs", tmp_path / "runs", "--port", "0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline().decode())[0] + "/", environment
        finally:
            process.terminate()


def test_a_search_is_watched_stopped_resumed_and_downloaded(open_page, server_process, rings, teacher_pt, tmp_path):
    url, environment = server_process
    run = tmp_path / "runs" / "rings"
    page = open_page(url)
    input_flags = ["--data", rings, "--model", teacher_pt, "--space", "ghost", "--batch", 8, "--epochs", 25]
    search_flags = ["--max-drop", 20, "--size-weight", 1, "--effort", 0.5, "--workers", 1, "--gpus-per-trial", 0]
    run_cli("submit", "--server", url, "--name", "rings", *input_flags, *search_flags, env=environment)
    page.get_by_role("link", name="rings").click()
    page.get_by_role("button", name="Stop…").click()

    # The page is never reloaded, and its dialog stays open while results come in behind it.
    expect(page.locator(".progress")).to_contain_text(re.compile(r"Round \d.* left"), **SEARCH_TIMEOUT)
    page.locator("dialog [type=submit]").click()
    expect(page.locator(".title-row .badge")).to_contain_text("Stopped", **SEARCH_TIMEOUT)
    finished_round_count = len(show(run).rounds)

    page.get_by_role("button", name="Resume…").click()
    page.get_by_label("Total rounds").fill(str(finished_round_count + 1))
    page.keyboard.press("Enter")
    expect(page.locator(".title-row .badge")).to_contain_text("Finished", **SEARCH_TIMEOUT)
    summary = show(run)
    assert len(summary.rounds) == finished_round_count + 1
    expect(page.locator(".headline")).to_contain_text(f"{1 - summary.best.params / summary.baseline.params:.1%} fewer")
    expect(
        page.locator("plot-view .subplot.x2y .point").first
    ).to_be_visible()  # the finalists are the last rows to arrive
    plotted_ids = {trial_id for trace in get_traces(page, "Score of each trial") for trial_id in trace["customdata"]}
    assert plotted_ids == set(pandas.read_parquet(run / "trials").trial_id)
    assert download_file(page, "Model").path().read_bytes() == summary.model.read_bytes()

    open_view(page, "runs/rings/detections")
    for result_page in (page, open_page((run / "report.html").as_uri())):
        expect(result_page.locator(".image-pair img")).to_have_count(12)
        expect(result_page.locator(".image-pair img").first).to_have_js_property("naturalWidth", 64)
        expect(find_card(result_page, "AP and recall by class")).to_contain_text("crack")
    for model in ("Baseline", "Best"):  # each has a detection within 20 px of over a third of the labels
        figures = page.locator("figure", has_text=model)
        is_detected = figures.evaluate_all(
            """figures => figures.flatMap(figure => [...figure.querySelectorAll(".ground-truth")].map(label =>
                [...figure.querySelectorAll(".box:not(.ground-truth)")].some(box =>
                    Math.hypot(box.offsetLeft - label.offsetLeft, box.offsetTop - label.offsetTop) < 20)))"""
        )
        assert sum(is_detected) > len(is_detected) / 3
    open_view(page, "runs/rings/log")
    expect(find_card(page, "Log")).to_contain_text("Stopped on request.")
