import shutil
from types import SimpleNamespace

import httpx
import pytest
from browsing import serve_app

from ghostgraft import Client
from ghostgraft.dashboard.server.app import create_app
from ghostgraft.dashboard.server.supervisor import Supervisor

TOKEN = "sesame"


@pytest.fixture(scope="module")
def _api_server(tmp_path_factory):
    runs_directory = tmp_path_factory.mktemp("runs")
    allowed_directory = tmp_path_factory.mktemp("allowed")
    app = create_app(runs_directory, TOKEN, [allowed_directory])

    def create_supervisor(max_searches):
        return Supervisor(app.state.run_index, app.state.submissions, app.state.uploads, max_searches)

    headers = {"authorization": f"Bearer {TOKEN}"}
    with serve_app(app) as url, httpx.Client(base_url=url, headers=headers, trust_env=False) as http:
        yield SimpleNamespace(
            app=app,
            url=url.rstrip("/"),
            http=http,
            client=Client(url, TOKEN),
            runs_directory=runs_directory,
            allowed_directory=allowed_directory,
            create_supervisor=create_supervisor,
        )


@pytest.fixture
def api(_api_server, monkeypatch):
    """The real API on loopback, with empty directories. It has no supervisor, so a submitted run stays queued."""
    monkeypatch.setenv("GHOSTGRAFT_TOKEN", TOKEN)
    for directory in (_api_server.runs_directory, _api_server.allowed_directory):
        shutil.rmtree(directory)
        directory.mkdir()
    return _api_server
