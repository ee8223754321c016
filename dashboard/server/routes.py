"""The API routes for uploads and runs."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer

from ghostgraft.dashboard.server import run_files
from ghostgraft.dashboard.server.schemas import (
    ErrorResponse,
    LogPage,
    RunFile,
    Settings,
    Submission,
    SubmissionResponse,
)
from ghostgraft.dashboard.server.submissions import SubmissionService
from ghostgraft.dashboard.server.upload_service import UploadService
from ghostgraft.errors import NotFound
from ghostgraft.orchestrator.config.selection import Selection
from ghostgraft.orchestrator.reporting.run_index import RunEntry, RunIndex
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.workers.uploads.blob_store import BlobQuery

_BINARY_CONTENT = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


async def _get_run_index(request: Request) -> RunIndex:
    return request.app.state.run_index


async def _get_upload_service(request: Request) -> UploadService:
    return request.app.state.uploads


async def _get_submission_service(request: Request) -> SubmissionService:
    return request.app.state.submissions


RunIndexDependency = Annotated[RunIndex, Depends(_get_run_index)]
UploadsDependency = Annotated[UploadService, Depends(_get_upload_service)]
SubmissionsDependency = Annotated[SubmissionService, Depends(_get_submission_service)]


def create_api_router() -> APIRouter:
    """`RequestMiddleware` checks the token. HTTPBearer is declared here so that the OpenAPI schema shows it."""
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorResponse}, 507: {"model": ErrorResponse}}
    return APIRouter(prefix="/api", dependencies=[Depends(HTTPBearer())], responses=errors)


router = create_api_router()


@router.post("/uploads/lacking")
def find_missing_files(query: BlobQuery, uploads: UploadsDependency) -> dict[str, int]:
    """Map the digest of each of these files that the server lacks to the number of its bytes received so far."""
    return uploads.find_missing(query.files)


@router.post("/uploads", status_code=204, openapi_extra={"requestBody": _BINARY_CONTENT})
async def upload_batch(request: Request, uploads: UploadsDependency) -> None:
    """Store chunks, each after a big-endian header: SHA-256 (32 bytes), file size (8), offset (8), length (4)."""
    await run_in_threadpool(uploads.store_batch, await request.body())


@router.post("/runs", status_code=201)
def submit_run(submission: Submission, submissions: SubmissionsDependency) -> SubmissionResponse:
    """Queue a search."""
    return SubmissionResponse(run=submissions.submit_run(submission))


@router.get("/runs")
def list_runs(run_index: RunIndexDependency) -> list[RunEntry]:
    """List every run, the most recently changed first."""
    return run_index.list_entries()


@router.get("/runs/{name}")
def get_summary(name: str, run_index: RunIndexDependency) -> Summary:
    return run_index.get_summary(name)


@router.post("/runs/{name}/stop")
def stop_run(name: str, run_index: RunIndexDependency, submissions: SubmissionsDependency) -> Summary:
    """Request a stop. The run stops within seconds, and is not resumed automatically."""
    submissions.stop_run(name)
    return run_index.get_summary(name)


@router.post("/runs/{name}/resume")
def resume_run(
    name: str,
    run_index: RunIndexDependency,
    submissions: SubmissionsDependency,
    settings: Annotated[Settings | None, Body()] = None,
) -> Summary:
    """Queue a run again, optionally with more `rounds` or `trials`."""
    submissions.resume_run(name, settings or {})
    return run_index.get_summary(name)


@router.post("/runs/{name}/select")
def select_model(
    name: str, selection: Selection, run_index: RunIndexDependency, submissions: SubmissionsDependency
) -> Summary:
    """Queue another delivery of a finished search. If it fails, the summary's `selection_failure` says why."""
    submissions.select_model(name, selection)
    return run_index.get_summary(name)


@router.get("/runs/{name}/deployment", response_class=FileResponse, responses={200: _BINARY_CONTENT})
def download_deployment(name: str, run_index: RunIndexDependency) -> Any:
    """Return the verified file as an attachment. An OpenVINO model is a directory, and comes as a ZIP archive."""
    directory = run_index.get_directory(name)
    deployment = run_index.get_summary(name).deployment
    if not deployment:
        raise NotFound(f"{name} has no verified file.")
    return run_files.create_attachment(directory, deployment.path.relative_to(directory.path).as_posix())


@router.get("/runs/{name}/log")
def get_log_page(
    name: str, run_index: RunIndexDependency, offset: Annotated[int, Query(ge=0, lt=2**40)] = 0
) -> LogPage:
    """Return whole lines of the run's log, from the byte `offset`."""
    return run_files.read_log_page(run_index.get_directory(name), offset)


@router.get("/runs/{name}/files")
def list_files(name: str, run_index: RunIndexDependency) -> list[RunFile]:
    return run_files.list_files(run_index.get_directory(name))


@router.get("/runs/{name}/files/{path:path}", response_class=FileResponse, responses={200: _BINARY_CONTENT})
def download_file(name: str, path: str, run_index: RunIndexDependency) -> Any:
    return run_files.stream_file(run_index.get_directory(name), path)
