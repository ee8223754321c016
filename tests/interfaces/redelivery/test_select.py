"""`select`, locally and through a server, on a real search in this process."""

import json
import shutil
import threading
import zipfile
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from browsing import serve_app
from helpers import wait_until
from in_process import InProcessPool, invoke_cli

import ghostgraft
from ghostgraft import Client, InputError, SearchError, Watcher, driver
from ghostgraft.dashboard.server.app import create_app
from ghostgraft.dashboard.server.supervisor import Supervisor
from ghostgraft.orchestrator.launch import selection_launch
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.trust import mark_trusted
from ghostgraft.workers.jobs import EvaluateFile

pytestmark = [pytest.mark.usefixtures("without_ray"), pytest.mark.xdist_group("delivered_search")]

STORED = Path(__file__).parents[2] / "stored"
TOKEN = "sesame"


@pytest.fixture
def run(delivered_search, tmp_path):
    return shutil.copytree(delivered_search, tmp_path / "runs" / "run")


@pytest.fixture
def server(run, monkeypatch):
    """The real API over the directory of `run`. It has no supervisor, so the test calls the driver."""
    monkeypatch.setenv("GHOSTGRAFT_TOKEN", TOKEN)
    monkeypatch.chdir(run.parent)  # restores the working directory, which the driver changes
    app = create_app(run.parent, TOKEN)
    headers = {"authorization": f"Bearer {TOKEN}"}
    with serve_app(app) as url, httpx.Client(base_url=url, headers=headers, trust_env=False) as http:
        yield SimpleNamespace(app=app, url=url, http=http, client=Client(url, TOKEN), directory=RunDirectory(run))


def read_outputs(run):
    paths = [*run.glob("deployment/*"), *run.glob("samples/*"), run / "best.pt", run / "report.html"]
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in [*paths, run / "result.json"]}


def edit_config(run, **settings):
    manifest = json.loads((run / "run.json").read_text())
    manifest["config"].update(settings)
    (run / "run.json").write_text(json.dumps(manifest))


def test_a_point_replaces_every_output_and_a_new_limit_chooses_again(run, rings, tmp_path):
    point = ghostgraft.show(run).front[0]
    old_outputs = read_outputs(run)
    moved_data = shutil.copytree(rings.parent, tmp_path / "moved") / "data.yaml"

    summary = json.loads(invoke_cli("select", run, "--point", 1, "--data", moved_data, "--json").stdout)

    assert (summary["state"], summary["verdict"], summary["best"]["plan"]) == ("finished", "fail", point.plan)
    assert list(map(str, run.glob("deployment/*"))) == [summary["deployment"]["path"]]
    outputs = read_outputs(run)
    assert all(outputs[name] != old_outputs[name] for name in ("best.pt", "samples/boxes.json", "report.html"))
    assert not (run / ".staging").exists()
    assert ghostgraft.resume(run).best.plan == point.plan

    summary = ghostgraft.select(run, max_drop=0.5, confidence=0.4, watcher=Watcher())
    assert (summary.max_drop, summary.test.operating_point.confidence, summary.is_chosen) == (0.5, 0.4, False)
    assert summary.verdict != "fail"
    assert summary == ghostgraft.show(run)


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--point", 99], "has points 1 to"),
        (["--point", 1, "--max-params", 10**6], "point chooses the model"),
        (["--max-params", 1], "out of reach"),
        (["--max-drop", -1], "max_drop is -1"),
        (["--confidence", 1.5], "confidence is 1.5"),
        (["--data", "missing"], "missing"),
    ],
)
def test_invalid_input_changes_nothing(run, flags, expected_message):
    expected_outputs = read_outputs(run)
    assert expected_message in invoke_cli("select", run, *flags, exit_code=2).stderr
    assert (ghostgraft.show(run).state, read_outputs(run)) == ("finished", expected_outputs)


def test_the_api_rejects_other_settings_and_unfinished_runs(run):
    with pytest.raises(InputError, match="does not take 'rounds'"):
        ghostgraft.select(run, rounds=9)
    with pytest.raises(InputError, match="point is True"):
        ghostgraft.select(run, point=True)
    (run / "result.json").unlink()
    with pytest.raises(InputError, match="has not finished"):
        ghostgraft.select(run, point=1)


def test_an_interruption_keeps_the_earlier_model_until_the_commit_has_begun(run, monkeypatch):
    expected_summary, expected_outputs = ghostgraft.show(run), read_outputs(run)
    run_jobs, write_outputs = InProcessPool.run_jobs, selection_launch.write_outputs

    def interrupt_test_job(pool, jobs):
        if any(isinstance(job, EvaluateFile) and job.split == "test" for job in jobs):
            raise KeyboardInterrupt
        return run_jobs(pool, jobs)

    def interrupt_after_staging(*arguments):
        write_outputs(*arguments)
        raise KeyboardInterrupt

    for patch_arguments in [
        (InProcessPool, "run_jobs", interrupt_test_job),
        (selection_launch, "write_outputs", interrupt_after_staging),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(*patch_arguments)
            assert "keeps its model" in invoke_cli("select", run, "--point", 1, exit_code=1).stderr
        summary = ghostgraft.show(run)
        assert (summary.state, summary.best, summary.front) == (
            "finished",
            expected_summary.best,
            expected_summary.front,
        )
        assert read_outputs(run) == expected_outputs

    finish_run = selection_launch.finish_run

    def interrupt_commit(*arguments):
        monkeypatch.setattr(selection_launch, "finish_run", finish_run)
        raise KeyboardInterrupt

    monkeypatch.setattr(selection_launch, "finish_run", interrupt_commit)
    invoke_cli("select", run, "--point", 1)
    assert ghostgraft.show(run).deployment.path.is_file()
    assert ghostgraft.show(run).best.plan == expected_summary.front[0].plan


def test_a_server_queues_a_selection_and_serves_the_new_file(server, run, tmp_path):
    point = server.client.show("run").front[0]
    summaries = []
    client_thread = threading.Thread(
        target=lambda: summaries.append(server.client.select("run", point=1, watcher=Watcher())), daemon=True
    )
    client_thread.start()
    wait_until(lambda: server.directory.is_due)  # this is stored in files, so a restarted server sees it too
    assert server.http.post("/api/runs/run/select", json={"point": 1}).status_code == 409
    with pytest.raises(InputError, match="queued on a server"):
        ghostgraft.select(run, point=1)
    queued_selection = server.directory.queue_marker.read_bytes()

    driver.run_driver(server.directory)

    client_thread.join()
    [summary] = summaries
    assert (summary.state, summary.best.plan) == ("finished", point.plan)
    response = server.http.get("/api/runs/run/deployment")
    assert summary.deployment.path.name in response.headers["content-disposition"]
    server.client.pull("run", tmp_path / "pulled" / "run", watcher=Watcher())
    assert (tmp_path / "pulled" / summary.deployment.path).read_bytes() == response.content

    expected_result = server.directory.result_file.read_bytes()
    server.directory.queue_marker.write_bytes(queued_selection)  # as if the driver had died after its commit
    driver.run_driver(server.directory)
    assert (server.directory.state, server.directory.result_file.read_bytes()) == ("finished", expected_result)


def test_a_queued_selection_that_fails_is_stopped_or_loses_its_driver_leaves_the_run_finished(server, run):
    expected_outputs = read_outputs(run)

    def check_failure(expected_message):
        summary = server.client.show("run")
        assert (summary.state, read_outputs(run), server.directory.is_due) == ("finished", expected_outputs, False)
        assert expected_message in summary.selection_failure

    with pytest.raises(InputError, match="has points 1 to"):
        server.client.select("run", point=99)
    with pytest.raises(InputError, match="does not take the setting address"):
        server.client.select("run", address="auto")

    server.client.select("run", point=1, wait=False)
    server.client.stop("run")
    check_failure("stopped on request")

    assert server.client.select("run", point=1, wait=False).selection_failure is None
    state = server.app.state
    supervisor = Supervisor(state.run_index, state.submissions, state.uploads, max_searches=1)
    jobs_client = SimpleNamespace(is_job_active=lambda job_id: False, get_failure_message=lambda job_id: "Killed.")
    for _ in range(3):
        assert server.directory.is_due
        server.directory.ray_job_file.write_text("job")
        supervisor.process_queue(jobs_client)
    check_failure("driver died 3 times")

    edit_config(run, data=str(run / "missing"))
    driver_thread = threading.Thread(
        target=lambda: wait_until(lambda: server.directory.is_due) and driver.run_driver(server.directory)
    )
    driver_thread.start()
    with pytest.raises(SearchError, match=r"keeps its model: .*missing"):
        server.client.select("run", point=1, watcher=Watcher())
    driver_thread.join()
    check_failure("missing")


def test_a_server_never_runs_a_benchmark_command(server, run, tmp_path):
    command = f"touch {tmp_path / 'executed'} {{model}}"
    for settings in ({"runtime": "COMMAND"}, {"benchmark_command": command}):
        body = {"data": {"path": "/data"}, "model": {"name": "yolov5n"}, "settings": settings}
        assert "A server does not take" in server.http.post("/api/runs", json=body).json()["detail"]

    mark_trusted(command)
    server.client.select("run", point=1, wait=False)
    edit_config(run, runtime="command", benchmark_command=command)
    driver.run_driver(server.directory)
    assert "runtime=command" in server.client.show("run").selection_failure
    with pytest.raises(InputError, match="runtime=command"):
        server.client.select("run", point=1)
    with pytest.raises(InputError, match="runtime=command"):
        server.client.resume("run", trials=9)
    assert not (tmp_path / "executed").exists()


def test_a_deployment_directory_is_served_as_an_archive_without_its_symlinks(server, run):
    path = ghostgraft.show(run).deployment.path
    path.unlink()
    assert server.http.get("/api/runs/run/deployment").status_code == 404
    path.mkdir()
    (path / "model.xml").write_text("graph")
    (path / "link").symlink_to(run / "run.json")
    response = server.http.get("/api/runs/run/deployment")
    assert response.headers["content-disposition"] == f'attachment; filename="{path.name}.zip"'
    assert zipfile.ZipFile(BytesIO(response.content)).namelist() == [f"{path.name}/model.xml"]


@pytest.mark.parametrize(("name", "settings"), [("format-2/run", {"max_drop": 2}), ("format-3/run", {"point": 1})])
def test_a_run_of_an_earlier_release_is_selected_and_fine_tuned(name, settings, tmp_path):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    options = {"data": STORED / "format-2" / "data", "watcher": Watcher()}
    assert ghostgraft.finetune(run, out=tmp_path / "tuned", epochs=1, **options).deployment.path.is_file()
    summary = ghostgraft.select(run, **settings, **options)
    assert summary.verdict
    assert summary.deployment.path.is_file()
    assert summary == ghostgraft.show(run)
