"""Sends authenticated requests to a server, and maps its error responses to exceptions."""

import ipaddress
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx

from ghostgraft.dashboard.server.schemas import VERSION, VERSION_HEADER, describe_version_mismatch
from ghostgraft.errors import InputError, NotFound, SearchError

_MAX_RETRIES = 120
_RETRY_DELAY_SECONDS = 1


class Disconnected(SearchError):
    """The server did not respond. A retry may succeed."""


class Connection:
    """An HTTP session with the API of one server.

    Args:
        server: The server's URL, whose scheme defaults to https, and to http on loopback. Default: GHOSTGRAFT_SERVER.
        token: The server's token. Default: GHOSTGRAFT_TOKEN.
    """

    def __init__(self, server: str | None, token: str | None) -> None:
        url = _parse_server_url(server or os.environ.get("GHOSTGRAFT_SERVER", ""))
        self.url = str(url).rstrip("/")
        self._token = (token or os.environ.get("GHOSTGRAFT_TOKEN", "")).strip()
        self._http = httpx.Client(
            base_url=f"{self.url}/api/",
            timeout=httpx.Timeout(120, connect=10),
            verify=url.scheme == "https",  # loading certificates is slow, and redirects are never followed
            trust_env=not _is_loopback(url.host),  # an SSH tunnel must not go through HTTP_PROXY
        )

    def send_request(self, method: str, path: str, *, retry: bool = False, **options: Any) -> bytes:
        """Return the body of a successful response.

        Args:
            method: The HTTP method.
            path: Relative to /api/.
            retry: Whether to wait, for about two minutes, for a server that does not respond.
            **options: Passed to httpx.
        """
        for _ in range(_MAX_RETRIES if retry else 0):
            with suppress(Disconnected):
                return self.send_request(method, path, **options)
            time.sleep(_RETRY_DELAY_SECONDS)
        with self.open_stream(method, path, **options) as response:
            return response.read()

    @contextmanager
    def open_stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Yield a successful response whose body has not been read. The arguments are those of `send_request`."""
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise InputError("Set GHOSTGRAFT_TOKEN to the server's token. The server prints its location at startup.")
        headers = {"authorization": f"Bearer {self._token}", VERSION_HEADER: VERSION} | options.pop("headers", {})
        try:
            with self._http.stream(method, path, headers=headers, **options) as response:
                self._raise_for_status(response)
                yield response
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            if "SSL" in cause and "CERTIFICATE" not in cause:  # the reply to the handshake was not TLS
                cause += ". If it serves plain HTTP, which exposes the token to the network, start its URL with http://"
            raise Disconnected(f"No answer from the server at {self.url}: {cause}.") from error

    def _raise_for_status(self, response: httpx.Response) -> None:
        status = f"{response.status_code} {response.reason_phrase}"
        if VERSION_HEADER not in response.headers:
            message = f"The response from {self.url} is not a ghostgraft server's: {status}."
            if response.is_server_error:  # from a proxy whose upstream server is down
                raise Disconnected(message)
            raise InputError(message)
        if mismatch := describe_version_mismatch(VERSION, response.headers[VERSION_HEADER]):
            raise InputError(mismatch)
        if response.is_success:
            return
        response.read()
        detail = response.json()["detail"] if response.is_error else status
        if response.status_code == 404:
            raise NotFound(detail)
        if response.is_server_error:
            raise SearchError(detail)
        raise InputError(detail)


def build_run_url(run_name: str, *segments: str) -> str:
    """Return the URL of the run `run_name`, followed by `segments`, quoted and relative to /api/."""
    if not run_name or run_name.startswith(".") or "/" in run_name:
        raise InputError(f"{run_name!r} is not the name of a run. `ghostgraft list` shows the names.")
    return "/".join(["runs", *(quote(segment, errors="replace") for segment in (run_name, *segments))])


def _parse_server_url(server: str) -> httpx.URL:
    server = server.strip()
    if not server:
        raise InputError("Name the server, with --server URL or GHOSTGRAFT_SERVER.")
    try:
        if "://" not in server:  # plain HTTP would send the token across the network unencrypted
            scheme = "http" if _is_loopback(httpx.URL(f"http://{server}").host) else "https"
            server = f"{scheme}://{server}"
        url = httpx.URL(server).copy_with(fragment=None, query=None)
        if url.scheme not in ("http", "https") or not url.host or url.userinfo or (url.port or 0) > 65535:
            raise httpx.InvalidURL("it should be like http://127.0.0.1:8470")
    except httpx.InvalidURL as error:
        raise InputError(f"The server's URL cannot be used: {error}.") from None
    return url


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
