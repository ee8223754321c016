"""The FastAPI application: the API under /api, and the dashboard's static pages."""

import errno
import threading
from collections.abc import Sequence
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from ghostgraft.dashboard.pages.assets import add_asset_routes
from ghostgraft.dashboard.server import page_routes, routes
from ghostgraft.dashboard.server.middleware import RequestMiddleware
from ghostgraft.dashboard.server.schemas import VERSION, VERSION_HEADER
from ghostgraft.dashboard.server.submissions import SubmissionService
from ghostgraft.dashboard.server.upload_service import UploadService
from ghostgraft.errors import Conflict, InputError, NotFound
from ghostgraft.orchestrator.reporting.run_index import RunIndex
from ghostgraft.text import replace_surrogates

_MAX_VALIDATION_ERRORS = 5  # in one response


def create_app(runs_directory: Path, token: str, allowed_directories: Sequence[Path] = ()) -> FastAPI:
    """Create the application. Its requests only read and write files: a `Supervisor` starts the runs that they queue.

    Args:
        runs_directory: Holds one subdirectory per run, and the uploads.
        token: The bearer token that API requests must have.
        allowed_directories: Where a submission may name data or a model by its path.
    """
    # The interactive API docs are disabled, because both load scripts from the internet.
    app = FastAPI(title="ghostgraft", version=VERSION, docs_url=None, redoc_url=None)
    app.state.run_index = RunIndex(runs_directory)
    app.state.uploads = UploadService(app.state.run_index)
    app.state.submissions = SubmissionService(app.state.run_index, app.state.uploads, allowed_directories)
    threading.Thread(target=app.state.run_index.list_entries, daemon=True).start()  # warms the index's cache

    app.add_middleware(RequestMiddleware, token=token)
    for error_type in (InputError, OSError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_type, _handle_expected_error)
    app.add_exception_handler(Exception, _handle_unexpected_error)

    @app.get("/healthz")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    app.include_router(routes.router)
    app.include_router(page_routes.router)
    add_asset_routes(app)
    return app


def _handle_expected_error(request: Request, error: Exception) -> JSONResponse:
    status_code, detail = _describe_error(error)
    return JSONResponse({"detail": replace_surrogates(detail)}, status_code)


def _describe_error(error: Exception) -> tuple[int, str]:
    """Return the response's status code and message."""
    match error:
        case RequestValidationError():
            problems = error.errors()[:_MAX_VALIDATION_ERRORS]
            return 422, "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return 507, "The server's disk is full."
        case OSError():
            return 500, f"On the server: {error}"
        case NotFound():
            return 404, str(error)
        case Conflict():
            return 409, str(error)
        case _:
            return 400, str(error)


def _handle_unexpected_error(request: Request, error: Exception) -> JSONResponse:
    """Starlette calls this outside the middleware, so it adds the version header itself.

    The client takes a response without that header for a proxy's.
    """
    detail = f"The server failed with {type(error).__name__}. Its output has the traceback."
    return JSONResponse({"detail": detail}, 500, {VERSION_HEADER: VERSION})
