"""Signing in, actions on a run, live updates, and empty and error states."""

import shutil
from urllib.parse import urlsplit

import pytest
from browsing import TOKEN, ClusterPool, download_file, find_card, open_view, serve_runs, simulate_run
from playwright.sync_api import expect

from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_request import read_request

pytestmark = pytest.mark.xdist_group("pages")


def test_token_is_requested_once_and_survives_a_reload(open_page, url):
    page = open_page(url, "runs/greedy/network")
    page.get_by_role("button", name="Sign out").click()
    page.reload()
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    expect(page.get_by_label("Token")).to_be_focused()
    page.get_by_label("Token").fill(f" {TOKEN} ")
    page.keyboard.press("Enter")
    expect(page.locator(".layers")).to_be_visible()
    page.reload()
    expect(page.locator(".layers")).to_be_visible()


def test_empty_missing_damaged_and_disconnected_states(open_page, runs, tmp_path):
    with serve_runs(tmp_path) as url:
        page = open_page(url)
        expect(page.locator("main")).to_contain_text("no runs in this directory yet")
        expected_by_view = {"nowhere": "no such page", "runs/100%": "There is no run named '100%'"}
        for view, expected in expected_by_view.items():
            open_view(page, view)
            expect(page.locator("main")).to_contain_text(expected)
        open_view(page, "runs/example")
        shutil.copytree(runs / "damaged", tmp_path / "example")
        expect(page.get_by_role("alert")).to_contain_text("The store is damaged")
        shutil.copytree(runs / "greedy", tmp_path / "example", dirs_exist_ok=True)
        expect(page.locator(".headline")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect(page.locator(".headline")).to_be_visible()
    with serve_runs(tmp_path, urlsplit(url).port):
        expect(page.get_by_role("alert")).to_have_count(0)


def test_failed_run_shows_its_cause_and_its_report_omits_the_traceback(page, run_directory):
    simulate_run(run_directory, ClusterPool(crash_after=0))
    RunDirectory(run_directory).record_end("It broke\nFile /home/ann/block.py")
    open_view(page, f"runs/{run_directory.name}")
    expect(page.get_by_role("alert")).to_have_text("✕The run failed. It broke.")
    page.get_by_text("Details").click()
    expect(page.get_by_role("region", name="Details")).to_have_text("File /home/ann/block.py")
    report = download_file(page, "Report").path().read_text()
    assert "It broke" in report
    assert "/home/ann" not in report


def test_stop_works_during_a_download_and_is_enabled_again_if_the_run_continues(open_page, url, run_directory):
    directory = RunDirectory(simulate_run(run_directory, ClusterPool(crash_after=0)))
    with directory.lock_for_writing():
        page = open_page(url, f"runs/{run_directory.name}")
        page.clock.install()
        pending_requests = []
        page.route("**/report?*", lambda route: pending_requests.append(route))
        page.get_by_role("button", name="Download Report").click()
        page.get_by_role("button", name="Stop…").click()
        page.locator("dialog [type=submit]").click()
        expect(page.get_by_role("button", name="Stopping…")).to_be_visible()
        directory.stop_marker.unlink()  # as if the run stopped and was resumed between two polls
        page.clock.fast_forward(16_000)
        expect(page.get_by_role("button", name="Stop…")).to_be_enabled()
        pending_requests.pop().abort()


def test_logs_are_reloaded_when_another_run_takes_the_same_name(page, open_page, url, run_directory, tmp_path):
    start_time_by_log = {"the first run's log": 1.8e9, "the next": 1.9e9}
    for log, start_time in start_time_by_log.items():
        run = simulate_run(tmp_path / log, ClusterPool(log=log, start_time=start_time), rounds=1)
        (run / "log.txt").write_text(log)
    run_directory.symlink_to(tmp_path / "the first run's log")
    open_view(page, f"runs/{run_directory.name}/log")
    trial_page = open_page(url, f"runs/{run_directory.name}/trials/{get_best_trial(open_run(run_directory)).trial_id}")
    temporary_link = run_directory.with_name(".link")
    for log in start_time_by_log:
        temporary_link.symlink_to(tmp_path / log)
        temporary_link.replace(run_directory)  # atomically, so that no poll finds the run missing
        for log_page in (page, trial_page):
            expect(find_card(log_page, "Log").locator("pre").first).to_have_text(log)


def test_resuming_needs_a_larger_budget_and_a_queued_run_can_be_stopped(open_page, tmp_path):
    directory = RunDirectory(simulate_run(tmp_path / "example", rounds=2))
    with serve_runs(tmp_path) as url:  # not the shared server, whose queue must stay empty
        page = open_page(url, "runs/example")
        dialog = page.get_by_role("dialog")

        def submit_rounds(rounds):
            dialog.get_by_label("Total rounds").fill(rounds)
            dialog.get_by_role("button", name="Resume").click()

        page.get_by_role("button", name="Resume…").click()
        submit_rounds("")
        expect(dialog.get_by_role("alert")).to_contain_text("Enter a larger one")
        submit_rounds("1")
        expect(dialog.get_by_role("alert")).to_contain_text("can only raise it")
        submit_rounds("4")
        expect(page.locator(".status")).to_contain_text("Queued")
        assert read_request(directory).config.rounds == 4

        directory.manifest_file.unlink()  # a submitted run has none until it starts
        expect(page.locator("main")).to_contain_text("No job has finished yet")
        directory.result_file.unlink()
        page.get_by_role("button", name="Stop…").click()
        dialog.get_by_role("button", name="Stop").click()
        expect(page.locator(".title-row .badge")).to_contain_text("Stopped")


def test_updates_preserve_typed_text_and_focus(page, run_directory):
    simulate_run(run_directory, rounds=1)
    open_view(page, f"runs/{run_directory.name}/trials")
    page.get_by_role("searchbox").press_sequentially("gho")
    expect(page.locator(".pager")).to_have_text("6 rows")
    simulate_run(run_directory, rounds=2)
    expect(page.locator(".pager")).to_have_text("11 rows")
    page.keyboard.type("st")
    expect(page.get_by_role("searchbox")).to_have_value("ghost")
