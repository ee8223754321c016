"""Names, logs and errors are never interpreted as markup or formulas, and cross-site requests are rejected."""

import csv
import http.server
import io
import threading
from urllib.parse import quote

import pytest
from browsing import ClusterPool, download_file, find_card, open_view, serve_runs, simulate_run
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from ghostgraft.orchestrator.storage.run_directory import RunDirectory

pytestmark = pytest.mark.xdist_group("pages")

RUN_NAME = "<b id=x>50% #1?&amp;é"
MARKUP = '=1+1 <a href="x">y</a></script><img id=x src=x>'


def test_markup_in_a_run_stays_text_in_the_page_the_plots_the_csv_and_the_report(open_page, tmp_path):
    pool = ClusterPool(error=MARKUP, log=MARKUP, should_fail=lambda job: job.plan.sites == (1, 6))
    run = simulate_run(tmp_path / RUN_NAME, pool, classes=[MARKUP, "b", "c"], rounds=2)
    (run / "log.txt").write_text(MARKUP)
    with serve_runs(tmp_path) as url:
        page = open_page(url)
        view = f"runs/{quote(RUN_NAME)}"
        page.get_by_role("link", name=RUN_NAME).click()
        expect(page.locator("h1")).to_have_text(RUN_NAME)
        page.locator("plot-view .subplot.xy3 .point").hover(force=True)
        expect(page.locator(".hoverlayer .hovertext")).to_contain_text(MARKUP)
        for tab in ("detections", "workers", "log", "curves?round=2"):
            open_view(page, f"{view}/{tab}")
            expect(page.locator("main")).to_contain_text(MARKUP)
            expect(page.locator("#x, svg a")).to_have_count(0)
        open_view(page, f"overlay?run={quote(RUN_NAME)}")
        expect(page.locator(".legendtext")).to_have_text([RUN_NAME] * 2)

        open_view(page, f"{view}/trials?outcome=failed")
        [row] = csv.DictReader(io.StringIO(download_file(page, "CSV").path().read_text("utf-8-sig")))
        assert row["error"] == f"'{MARKUP}"
        page.locator("tbody a").click()
        expect(find_card(page, "Log").locator("pre")).to_have_text(MARKUP)
        report = tmp_path / "report.html"
        download_file(page, "Report").save_as(report)
    page = open_page(report.as_uri())
    expect(page).to_have_title(f"{RUN_NAME} · ghostgraft report")
    expect(find_card(page, "AP and recall by class")).to_contain_text(MARKUP)
    expect(page.locator("#x")).to_have_count(0)


def format_csv(page, rows):
    script = "async rows => (await import(new URL('core/format.js', plotly.src))).formatCsv(rows)"
    return page.evaluate(script, rows)


CELL_TEXTS = st.text(st.sampled_from("=+-@\t\r\n \",;'a1é%/?#&"), max_size=6)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@example(["=1", " +1", "-1", "@a", "\t1", "a=1"])
@given(st.lists(CELL_TEXTS, min_size=2, max_size=4))
def test_csv_preserves_text_and_escapes_formulas(page, cells):
    [parsed_cells] = csv.reader(io.StringIO(format_csv(page, [[*cells, -1.5]]), newline=""))
    assert parsed_cells.pop() == "-1.5"
    for original, parsed in zip(cells, parsed_cells, strict=True):
        is_formula = original.startswith(("\t", "\r")) or original.lstrip().startswith(tuple("=+-@"))
        assert parsed == ("'" + original if is_formula else original)


def test_another_origin_can_neither_stop_a_run_nor_frame_the_page(open_page, url, run_directory):
    directory = RunDirectory(simulate_run(run_directory, ClusterPool(crash_after=5)))
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other_server:
        threading.Thread(target=other_server.serve_forever, daemon=True).start()
        page = open_page(url).context.new_page()  # in the context that has the token
        page.goto(f"http://127.0.0.1:{other_server.server_port}/")
        with page.expect_response("**/stop") as response_info:
            options = {"method": "POST", "mode": "no-cors", "credentials": "include"}
            page.evaluate(
                "([url, options]) => { fetch(url, options); }", [f"{url}api/runs/{run_directory.name}/stop", options]
            )
        assert response_info.value.status == 401
        assert not directory.stop_marker.exists()
        with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
            page.set_content(f'<iframe src="{url}"></iframe>')
        other_server.shutdown()
