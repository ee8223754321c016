"""The API routes that the dashboard's pages use. A poll whose cursor is current gets 204 No Content."""

from typing import Annotated, Any

from fastapi import Query, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from ghostgraft.dashboard.pages.report_html import render_report
from ghostgraft.dashboard.pages.run_detail import (
    PlanNetwork,
    RunDetail,
    build_plan_network,
    build_run_detail,
    is_cursor_current,
    trim_summary,
)
from ghostgraft.dashboard.pages.sample_images import SampleImage, read_sample_images
from ghostgraft.dashboard.server.routes import RunIndexDependency, create_api_router
from ghostgraft.errors import NotFound
from ghostgraft.orchestrator.reporting.run_index import RunEntry, compute_digest
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun

Cursor = Annotated[str, Query(max_length=200, description="The cursor of the previous response.")]

_POLL_RESPONSES: dict[int | str, dict[str, Any]] = {204: {"description": "Nothing has changed since the cursor."}}

router = create_api_router()


class Overview(BaseModel):
    cursor: str
    runs: list[RunEntry]  # without their rounds, Pareto fronts and per-class metrics


class TrialHistory(BaseModel):
    rungs: list[TrialRecord]
    lost: list[AuxiliaryJobRecord]  # attempts at those rungs whose worker died or timed out
    network: PlanNetwork


@router.get("/overview", response_model=Overview, responses=_POLL_RESPONSES)
def get_overview(run_index: RunIndexDependency, cursor: Cursor = "") -> Any:
    """List every run, the most recently changed first."""
    entries = run_index.list_entries()
    current_cursor = compute_digest([(entry.name, entry.version, entry.damage) for entry in entries])
    if cursor == current_cursor:
        return Response(status_code=204)
    return Overview(cursor=current_cursor, runs=[_trim_entry(entry) for entry in entries])


@router.get("/runs/{name}/detail", response_model=RunDetail, responses=_POLL_RESPONSES)
def get_run_detail(name: str, run_index: RunIndexDependency, cursor: Cursor = "") -> Any:
    """Return the run's summary and setup, and the rows that were added to its tables after the cursor."""
    entry = run_index.get_entry(name)
    if entry.summary and is_cursor_current(cursor, entry.version):
        return Response(status_code=204)
    summary = entry.summary or run_index.get_summary(name)
    if not run_index.get_directory(name).manifest_file.exists():
        return RunDetail(cursor=entry.version, summary=summary)
    return build_run_detail(run_index.open_run(name), summary, entry.version, cursor)


@router.get("/runs/{name}/trials/{trial_id}")
def get_trial_history(name: str, trial_id: str, run_index: RunIndexDependency) -> TrialHistory:
    """Return every rung of one trial, with its per-class AP and recall, log and error."""
    run = run_index.open_run(name)
    rungs = [row for row in run.trials.rows if row.trial_id == trial_id]
    if not rungs or not isinstance(run, SearchRun):
        raise NotFound(f"{name} has no trial {trial_id!r}.")
    job_names = {row.name for row in rungs}
    lost_attempts = [row for row in run.auxiliary_jobs.rows if row.kind == "lost" and row.name in job_names]
    return TrialHistory(rungs=rungs, lost=lost_attempts, network=build_plan_network(run, rungs[0]))


@router.get("/runs/{name}/samples")
def get_sample_images(name: str, run_index: RunIndexDependency) -> list[SampleImage]:
    """Return a few test images of a finished run, with the detections of the baseline and of the best model."""
    return read_sample_images(run_index.open_run(name))


@router.get("/runs/{name}/report", response_class=Response, responses={200: {"content": {"text/html": {}}}})
def get_report(name: str, run_index: RunIndexDependency) -> Any:
    """Return the run's current state as a self-contained HTML file."""
    report = render_report(run_index.open_run(name), run_index.get_summary(name))
    return HTMLResponse(report, headers={"content-disposition": "attachment"})


def _trim_entry(entry: RunEntry) -> RunEntry:
    if entry.summary is None:
        return entry
    return entry.model_copy(update={"summary": trim_summary(entry.summary).model_copy(update={"front": []})})
