"""The report.html of a finished run."""

from ghostgraft.atomic_write import write_atomically
from ghostgraft.orchestrator.reporting.summary import summarize_run
from ghostgraft.orchestrator.storage.run import Run


def write_report(run: Run) -> None:
    from ghostgraft.dashboard.pages.report_html import render_report  # imports FastAPI, which slows start-up

    write_atomically(run.path / "report.html", render_report(run, summarize_run(run)).encode())
