"""The scheme of a server that is named without one."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ghostgraft.client.connection import Connection, Disconnected


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ("search.example.com", "https://search.example.com"),
        ("10.0.0.1:8470/team", "https://10.0.0.1:8470/team"),
        ("localhost.example.com", "https://localhost.example.com"),
        ("http://10.0.0.1:8470", "http://10.0.0.1:8470"),
        ("LOCALHOST:8470", "http://localhost:8470"),
        ("127.0.0.2:8470", "http://127.0.0.2:8470"),
        ("[::1]:8470", "http://[::1]:8470"),
    ],
)
def test_the_default_scheme_is_https_except_on_loopback(server, expected):
    assert Connection(server, "token").url == expected


def test_https_to_a_plain_server_suggests_http():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(Disconnected, match="start its URL with http://"):
            Connection(f"https://127.0.0.1:{server.server_port}", "token").send_request("GET", "runs")
