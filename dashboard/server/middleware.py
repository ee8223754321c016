"""Checks each request's token, client version and size, before its body is read."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ghostgraft.dashboard.server.schemas import VERSION, VERSION_HEADER, describe_version_mismatch
from ghostgraft.workers.uploads.blob_store import MAX_BATCH_BYTES

_MAX_JSON_BYTES = 2**20
_PROTECTED_PREFIXES = ("/api", "/openapi")  # the static pages and /healthz contain no data
_RESPONSE_HEADERS = {VERSION_HEADER: VERSION, "x-content-type-options": "nosniff"}


class RequestMiddleware:
    """ASGI middleware that rejects invalid requests, and adds the server's version to every response.

    The token is accepted only in the Authorization header, never in a cookie, which rules out cross-site request
    forgery.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        rejection = self._check_request(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        handler = rejection or self._app
        await handler(scope, receive, send_with_headers)

    def _check_request(self, path: str, headers: Headers) -> JSONResponse | None:
        """Return the error response, or None if the request is accepted."""
        if path.startswith(_PROTECTED_PREFIXES) and not self._has_valid_token(headers):
            detail = "The token is missing or wrong. Set GHOSTGRAFT_TOKEN to the server's."
            return JSONResponse({"detail": detail}, 401, {"www-authenticate": "Bearer"})
        if mismatch := describe_version_mismatch(headers.get(VERSION_HEADER, VERSION), VERSION):
            return JSONResponse({"detail": mismatch}, 400)
        if "transfer-encoding" in headers:
            return JSONResponse({"detail": "A request must have Content-Length, not Transfer-Encoding."}, 411)
        max_bytes = MAX_BATCH_BYTES if path == "/api/uploads" else _MAX_JSON_BYTES
        if int(headers.get("content-length", 0)) > max_bytes:
            return JSONResponse({"detail": f"This request may have {max_bytes:,} bytes at most."}, 413)
        return None

    def _has_valid_token(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and secrets.compare_digest(token.strip(), self._token)
