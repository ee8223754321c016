"""The API's validation and authentication, and the client against it."""

import hashlib
import io
import json
import os
import re
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from simulation import SimulatedCrash, TablePool, simulate_run
from typer.testing import CliRunner

from ghostgraft import Client, InputError, SearchError, Watcher, cli
from ghostgraft.dashboard.server import submissions
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_request import read_request
from ghostgraft.workers.cluster.jobs_client import RayJobsClient
from ghostgraft.workers.data import read_dataset
from ghostgraft.workers.uploads.blob_store import CHUNK_HEADER, MAX_BATCH_BYTES
from ghostgraft.workers.uploads.bundle import open_dataset

RUN_NAME = "done é"
DROP_BY_SITE = {1: 0, 2: 0.1, 3: 0.2}


@pytest.fixture
def finished_run(api):
    return simulate_run(api.runs_directory / RUN_NAME, TablePool(DROP_BY_SITE), rounds=1)


@pytest.fixture
def closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def invoke_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.stderr
    return result


def upload_blob(api, content):
    digest = hashlib.sha256(content)
    api.http.post("/api/uploads", content=CHUNK_HEADER.pack(digest.digest(), len(content), 0, len(content)) + content)
    return digest.hexdigest()


def post_submission(api, **overrides):
    submission = {"data": {"path": str(api.allowed_directory)}, "model": {"name": "yolov5n"}} | overrides
    return api.http.post("/api/runs", json=submission)


def upload_bundle(api, header_overrides, image_overrides):
    """Upload a bundle with three images, and return it as a submission's `data`."""
    header = {"classes": ["a"], "notes": [], "fingerprint": "0" * 64, "counts": [1, 1, 1]} | header_overrides
    image = {"digest": upload_blob(api, b"pixels"), "width": 9, "height": 9, "boxes": [[0, 0, 1, 1]], "classes": [0]}
    lines = map(json.dumps, [header, *[image | image_overrides] * 3])
    return {"digest": upload_blob(api, "\n".join(lines).encode())}


def read_run_request(api, run_name):
    return read_request(RunDirectory(api.runs_directory / run_name))


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame".encode()])
def test_every_api_route_requires_the_token(api, authorization):
    paths = api.app.openapi()["paths"]
    routes = [(method, re.sub(r"{.*?}", "x", path)) for path in paths if path != "/healthz" for method in paths[path]]
    assert len(routes) >= 10
    headers = {"authorization": authorization}
    for method, path in [*routes, ("get", "/openapi.json")]:
        assert api.http.request(method, path, headers=headers).status_code == 401, path
    assert api.http.get("/healthz", headers=headers).status_code == 200


def test_a_wrong_token_a_wrong_version_and_a_missing_server_are_explained(api, closed_port):
    with pytest.raises(InputError, match="token is missing or wrong"):
        Client(api.url, "guess").list()
    response = api.http.get("/api/runs", headers={"ghostgraft-version": "9.0.0"})
    assert re.search(r"ghostgraft 9\.0\.0, and the server runs \d.*Install", response.json()["detail"])
    with pytest.raises(SearchError, match="No answer from the server"):
        Client(f"127.0.0.1:{closed_port}").list()


def test_an_oversized_request_is_rejected_before_its_body_is_sent(api):
    with socket.create_connection(("127.0.0.1", api.http.base_url.port)) as connection:
        lines = ["POST /api/uploads HTTP/1.1", "host: x", "authorization: Bearer sesame"]
        connection.sendall("\r\n".join([*lines, f"content-length: {MAX_BATCH_BYTES + 1}", "", ""]).encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert api.http.post("/api/runs", content=iter([b"{}"])).status_code == 411


def test_the_server_receives_the_same_dataset_model_and_settings(api, rings, teacher_pt):
    name = api.client.submit(data=rings, model=teacher_pt, max_drop=0.5, early_stopping=False, watcher=Watcher())
    request = read_run_request(api, name)
    assert (request.config.max_drop, request.config.early_stopping) == (0.5, False)
    assert Path(request.config.model).read_bytes() == teacher_pt.read_bytes()
    local = read_dataset(rings)
    uploaded = open_dataset(request.config.data, request.allowed_directories)
    assert (uploaded.classes, uploaded.fingerprint, uploaded.notes) == (local.classes, local.fingerprint, local.notes)
    for split in ("train", "val", "test"):
        for expected, actual in zip(getattr(local, split), getattr(uploaded, split), strict=True):
            assert actual.path.read_bytes() == expected.path.read_bytes()
            assert actual.boxes.tolist() == expected.boxes.tolist()
            assert actual.classes.tolist() == expected.classes.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "yolov5q"], "Did you mean"),
        (["--model", "gone.pt"], "does not exist"),
        (["--model", "yolov5n", "--max-drop", -1], "max_drop"),
        (["--model", "yolov5n", "--name", "../up"], "must be letters"),
        (["--model", "yolov5n", "--data", "nowhere"], "no such file"),
    ],
)
def test_invalid_input_is_rejected_before_any_upload(api, rings, arguments, message):
    assert message in invoke_cli("submit", "--server", api.url, "--data", rings, *arguments, exit_code=2).stderr
    assert not list(api.runs_directory.iterdir())


def test_cluster_paths_must_be_in_an_allowed_directory(api):
    allowed = api.allowed_directory
    (allowed / "parts").mkdir()
    (allowed / "link").symlink_to(allowed.parent)
    name = api.client.submit(data=f"cluster:{allowed}/parts", model="yolov5n", watcher=Watcher())
    assert read_run_request(api, name).config.data == allowed / "parts"

    (allowed / "model.yaml").symlink_to("parts")
    name = post_submission(api, model={"path": str(allowed / "model.yaml")}).json()["run"]
    assert read_run_request(api, name).config.model == str(allowed / "model.yaml")

    assert "does not exist on the server" in post_submission(api, data={"path": f"{allowed}/typo"}).text
    for path in (allowed.parent, f"{allowed}/..", allowed / "link", allowed.name, f"{allowed}/\0", api.runs_directory):
        for field in ("data", "model"):
            assert (
                "not in a directory that the server allows" in post_submission(api, **{field: {"path": str(path)}}).text
            )


@pytest.mark.parametrize(
    "overrides",
    [
        {"name": "../up"},
        {"name": ".uploads"},
        {"model": {"name": "../best.pt"}},
        {"model": {"name": "https://127.0.0.1/best.pt"}},
        {"model": {"digest": "0" * 64, "kind": "pt"}},
        {"data": {"digest": "../" * 21 + "x"}},
        {"settings": {"out": "elsewhere"}},
        {"settings": {"address": "127.0.0.1:1"}},
        {"settings": {"strategy": "os.system"}},
        {"settings": {"download": "touch file"}},
    ],
)
def test_a_submission_cannot_name_a_file_host_or_code(api, overrides):
    assert post_submission(api, **overrides).status_code in (400, 422)
    assert api.client.list() == []


def test_a_zip_bomb_is_rejected_without_being_unpacked(api, monkeypatch):
    monkeypatch.setattr(submissions, "MAX_FILE_BYTES", 10**6)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("best/data/0", bytes(10**7))
    response = post_submission(api, model={"digest": upload_blob(api, buffer.getvalue()), "kind": "pt"})
    assert "10,000,000 bytes unpacked" in response.text


@pytest.mark.parametrize(
    ("header_overrides", "image_overrides", "message"),
    [
        ({"counts": [10**6, 1, 1]}, {}, "200,000 images at most"),
        ({}, {"digest": "1" * 64}, "has not been uploaded"),
        ({}, {"digest": "../../../etc"}, "pattern"),
        ({}, {"classes": [7]}, "do not match"),
        ({"counts": [5, 1, 1]}, {}, "not valid"),
    ],
)
def test_an_invalid_bundle_is_rejected(api, header_overrides, image_overrides, message):
    assert message in post_submission(api, data=upload_bundle(api, header_overrides, image_overrides)).text


@pytest.mark.parametrize(
    ("notes", "expected"),
    [([], True), (["A model that was already trained on this folder has seen them all."], False)],
)
def test_a_bundle_of_release_0_3_2_has_a_held_out_split_unless_its_notes_say_otherwise(api, notes, expected):
    name = post_submission(api, data=upload_bundle(api, {"notes": notes}, {})).json()["run"]
    assert open_dataset(read_run_request(api, name).config.data).has_held_out_split is expected


def test_the_queue_is_bounded_and_names_are_unique(api, monkeypatch):
    monkeypatch.setattr(submissions, "MAX_QUEUED_RUNS", 2)
    assert post_submission(api).json() == {"run": "run-1"}
    assert "already has a run" in post_submission(api, name="run-1").text
    assert post_submission(api).json() == {"run": "run-2"}
    assert "2 searches are already waiting" in post_submission(api).text


def test_a_queued_run_can_be_stopped_and_resumed(api):
    name = post_submission(api, settings={"rounds": 2}).json()["run"]
    summary = api.client.show(name)
    assert (summary.state, summary.progress.waiting) == ("running", "Waiting to start.")
    with pytest.raises(InputError, match="still running"):
        api.client.resume(name)

    summary = api.client.stop(name)
    assert (summary.state, summary.stopped) == ("interrupted", True)
    assert not RunDirectory(api.runs_directory / name).is_due

    with pytest.raises(InputError, match="can only raise"):
        api.client.resume(name, rounds=1)
    assert api.client.resume(name, rounds=3).state == "running"
    assert read_run_request(api, name).config.rounds == 3


def test_no_path_escapes_the_run_directory(api, finished_run, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (finished_run.path / "link").symlink_to(tmp_path / "secret")
    (finished_run.path / "up").symlink_to(tmp_path)
    files_url = f"/api/runs/{RUN_NAME}/files"
    traversal = os.path.relpath(tmp_path / "secret", finished_run.path).replace(".", "%2e")
    assert api.http.get(f"{files_url}/run.json").json()["imgsz"] == 64
    for path in ("link", "up/secret", traversal, f"/{tmp_path}/secret", ".lock", "%00", "x" * 300):
        assert api.http.get(f"{files_url}/{path}").status_code == 404, path
    assert not {"link", ".lock"} & {file["path"] for file in api.http.get(files_url).json()}
    for name in ("%2e%2e", "%2e", "%00", "x" * 300):
        assert api.http.get(f"/api/runs/{name}").status_code == 404


def test_pull_copies_a_whole_run_and_replaces_only_an_unmodified_copy(api, finished_run, tmp_path, monkeypatch):
    def read_files(directory):
        return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    invoke_cli("pull", RUN_NAME, "--server", api.url)
    copy = tmp_path / RUN_NAME
    assert read_files(copy) == read_files(finished_run.path)

    simulate_run(finished_run.path, TablePool(DROP_BY_SITE), rounds=2)
    api.client.pull(RUN_NAME, copy, watcher=Watcher())
    assert read_files(copy) == read_files(finished_run.path)

    (copy / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not an unchanged copy"):
        api.client.pull(RUN_NAME, copy, watcher=Watcher())
    assert (copy / "notes.txt").read_text() == "mine"


def test_pull_keeps_the_copy_of_an_earlier_run_with_the_same_name(api, finished_run, tmp_path):
    finished_run.directory.log_file.write_text("Monday: queued\n")
    copy = api.client.pull(RUN_NAME, tmp_path / "copy", watcher=Watcher())
    finished_run.directory.log_file.write_text("Friday: queued\n")
    with pytest.raises(InputError, match="an earlier run of that name"):
        api.client.pull(RUN_NAME, copy, watcher=Watcher())
    assert (copy / "log.txt").read_text().startswith("Monday")


def test_a_run_pulled_before_its_first_weights_resumes_locally(api, tmp_path):
    with pytest.raises(SimulatedCrash):
        simulate_run(api.runs_directory / "early", TablePool({1: 0}, crash_after=0))
    copy = api.client.pull("early", tmp_path / "copy", watcher=Watcher())
    assert simulate_run(copy, TablePool({1: 0})).result


def test_a_damaged_run_does_not_break_the_list(api, finished_run):
    (api.runs_directory / "broken").mkdir()
    (api.runs_directory / "broken" / "run.json").write_text("{")
    table = invoke_cli("list", "--server", api.url).stdout
    assert re.search(r"broken +damaged", table)
    assert re.search(rf"{RUN_NAME} +finished +1.05x +9.50 ms +-5.0%", table)


def test_client_commands_import_neither_torch_nor_ray(api, finished_run, rings, tmp_path):
    commands = [
        ["list"],
        *([command, RUN_NAME] for command in ("show", "logs", "stop", "resume", "pull")),
        ["submit", "--data", str(rings), "--model", "yolov5n"],
    ]
    script = f"""
import sys
from ghostgraft.cli import main

for sys.argv[1:] in {commands!r}:
    try:
        main()
    except SystemExit as exit:
        assert not exit.code, sys.argv
    assert "httpx" in sys.modules
    forbidden = {{"torch", "ray", "ultralytics", "fastapi", "pyarrow"}} & sys.modules.keys()
    assert not forbidden, (sys.argv, forbidden)
"""
    environment = os.environ | {"GHOSTGRAFT_SERVER": api.url}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)
    assert {entry.name for entry in api.client.list()} == {RUN_NAME, "run-1"}


def test_the_api_conforms_to_its_openapi_schema(api, finished_run, tmp_path):
    (tmp_path / "schemathesis.toml").write_text("[generation]\ndatabase = 'none'\n")
    checks = (
        "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"
    )
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/openapi.json", "--checks", checks]
    options = ["--header", "Authorization: Bearer sesame", "--seed", "0", "--max-examples", "20"]
    process = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert re.search(r"Tested: \d\d", process.stdout)


def test_a_resume_that_fails_before_it_starts_hides_the_previous_result(api, finished_run):
    with pytest.raises(InputError, match="trial_timeout"):
        api.client.resume(RUN_NAME, trial_timeout=float("inf"))
    api.client.resume(RUN_NAME, rounds=2)
    finished_run.directory.record_end("The data has changed.")
    summary = api.client.show(RUN_NAME)
    assert (summary.state, summary.reason) == ("failed", "The data has changed.")


def test_queued_and_interrupted_runs_report_that_they_wait_for_ray(api, finished_run, closed_port):
    queued_name = post_submission(api).json()["run"]
    RunDirectory(api.runs_directory / queued_name).ray_job_file.write_text("a job of a head that has died")
    api.client.resume(RUN_NAME, rounds=2)
    finished_run.directory.record_start()
    api.create_supervisor(max_searches=2).process_queue(RayJobsClient(f"http://127.0.0.1:{closed_port}", "token"))
    assert "Waiting for Ray" in api.client.show(queued_name).progress.waiting
    summary = api.client.show(RUN_NAME)
    assert summary.state == "interrupted"
    assert re.match("its server resumes it.*Waiting for Ray", summary.reason)
