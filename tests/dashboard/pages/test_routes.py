"""The API behind the pages. No browser is needed."""

import json
import os
import re
import shutil

import httpx
import pandas
import pytest
from browsing import TOKEN, ClusterPool, serve_runs, simulate_run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ghostgraft.orchestrator.storage.records import RoundRecord
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.table import Table

pytestmark = pytest.mark.xdist_group("pages")


@pytest.fixture
def client(tmp_path):
    headers = {"authorization": f"Bearer {TOKEN}"}
    with serve_runs(tmp_path) as url, httpx.Client(base_url=url, headers=headers) as client:
        yield client


def poll_detail(client, previous_detail=None):
    return client.get(
        "/api/runs/example/detail", params={"cursor": previous_detail["cursor"] if previous_detail else ""}
    )


def test_polls_return_each_row_once_and_204_if_nothing_changed(client, tmp_path):
    detail = None
    names = []
    for _ in range(5):
        run = simulate_run(tmp_path / "example", ClusterPool(crash_after=9))
        detail = poll_detail(client, detail).json()
        assert detail["tables"]["trials"]["start"] == len(names)
        names += detail["tables"]["trials"]["columns"]["name"]
        assert names == list(pandas.read_parquet(run / "trials").name)
        assert (poll_detail(client, detail).status_code, poll_detail(client, detail).content) == (204, b"")
    overview = client.get("/api/overview").json()
    assert client.get("/api/overview", params={"cursor": overview["cursor"]}).status_code == 204
    with RunDirectory(run).lock_for_writing():
        assert client.get("/api/overview", params={"cursor": overview["cursor"]}).status_code == 200
        assert poll_detail(client, detail).json()["summary"]["state"] == "running"


def test_a_change_is_seen_within_one_tick_of_the_file_systems_clock(client, tmp_path):
    run = simulate_run(tmp_path / "example", rounds=1)
    detail = None
    for number in range(2, 6):
        Table(run / "rounds", RoundRecord).append(RoundRecord(round=number))
        for path in (run, *run.rglob("*")):
            os.utime(path, (1, 1))
        detail = poll_detail(client, detail).json()
        assert detail["tables"]["rounds"]["columns"]["round"][-1] == number


def test_a_run_that_replaces_another_under_its_name_is_sent_in_full(client, tmp_path):
    simulate_run(tmp_path / "example", rounds=1)
    detail = poll_detail(client).json()
    shutil.rmtree(tmp_path / "example")
    simulate_run(tmp_path / "example", strategy="optuna", trials=24)
    assert poll_detail(client, detail).json()["tables"]["trials"]["start"] == 0


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("0123456789-.²٣a", max_size=30))
def test_an_invalid_cursor_gets_every_row(client, runs, tmp_path, cursor):
    if not (tmp_path / "example").exists():
        shutil.copytree(runs / "greedy", tmp_path / "example")
    assert {rows["start"] for rows in poll_detail(client, {"cursor": cursor}).json()["tables"].values()} == {0}


def test_a_score_that_is_not_a_number_is_null(client, tmp_path):
    Table(simulate_run(tmp_path / "example", rounds=1) / "rounds", RoundRecord).append(
        RoundRecord(round=2, score=float("nan"))
    )
    assert json.loads(poll_detail(client).text, parse_constant=str)["tables"]["rounds"]["columns"]["score"][-1] is None


def test_the_setup_names_the_options_and_omits_their_sizes(client, runs, tmp_path):
    shutil.copytree(runs / "ladder", tmp_path / "example")
    setup = poll_detail(client).json()["setup"]
    assert setup["layers"][1] == {"kind": "C3", "params": 1000}
    assert dict(setup["options"])["p3"] == ["box50", "cls50", "box50_cls50"]


DAMAGED_CONTENT_BY_FILE = {
    "run.json": b"[]",
    "result.json": b'{"best": "nobody", "reason": "", "interval": [0, 0]}',
    "stages/part-000000.parquet": None,
    "trials/part-000000.parquet": b"",
}


@pytest.mark.parametrize("file", DAMAGED_CONTENT_BY_FILE)
def test_a_damaged_run_does_not_affect_the_others(client, runs, tmp_path, file):
    for name in ("example", "intact", os.fsdecode(b"\xff")):
        shutil.copytree(runs / "greedy", tmp_path / name)
    assert poll_detail(client).status_code == 200
    path = tmp_path / "example" / file
    content = DAMAGED_CONTENT_BY_FILE[file]
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)
    is_damaged_by_name = {entry["name"]: bool(entry["damage"]) for entry in client.get("/api/overview").json()["runs"]}
    assert is_damaged_by_name == {"example": True, "intact": False, "?": True}
    assert [client.get(f"/api/runs/example{path}").status_code for path in ("", "/detail", "/report")] == [400] * 3


def test_static_files_are_public_and_run_data_needs_the_token(client):
    del client.headers["authorization"]
    page = client.get("/")
    assert "script-src 'self';" in page.headers["content-security-policy"]
    assert {client.get(f"/{file}").status_code for file in re.findall(r'"(static/[^"]+)"', page.text)} == {200}
    protected_paths = ["overview", *(f"runs/greedy/{path}" for path in ("detail", "samples", "report", "trials/000"))]
    assert {client.get(f"/api/{path}").status_code for path in protected_paths} == {401}
