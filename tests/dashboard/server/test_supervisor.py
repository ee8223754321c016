"""The server's background work, and its handling of its own errors."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest
from helpers import TINY_YAML
from simulation import SimulatedCrash, TablePool, simulate_run

from ghostgraft import SearchError, Watcher
from ghostgraft.dashboard.server import upload_service
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_request import read_request
from ghostgraft.workers.data import write_rings
from ghostgraft.workers.uploads.bundle import open_dataset


def test_uploads_are_deleted_when_old_and_unreferenced_and_no_client_is_active(api, tmp_path, monkeypatch):
    def submit_run(seed):
        data = write_rings(tmp_path / str(seed), train=4, val=2, test=2, size=32, seed=seed)
        return RunDirectory(api.runs_directory / api.client.submit(data=data, model=TINY_YAML, watcher=Watcher()))

    def list_uploads():
        return set(api.runs_directory.glob(".uploads/*/*"))

    def collect_garbage_after(seconds):
        clock.now += seconds
        api.app.state.uploads.collect_garbage()
        return list_uploads()

    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now, time=time.time)
    monkeypatch.setattr(upload_service, "time", clock)
    kept_run = submit_run(0)
    referenced_uploads = list_uploads()
    shutil.rmtree(submit_run(1).path)
    all_uploads = list_uploads()
    assert collect_garbage_after(10_000) == all_uploads > referenced_uploads

    for path in all_uploads:
        os.utime(path, (0, 0), follow_symlinks=False)
    clock.now += 10_000
    api.http.post("/api/uploads/lacking", json={"files": []})
    assert collect_garbage_after(60) == all_uploads
    assert collect_garbage_after(10_000) == referenced_uploads
    assert all(sample.path.is_file() for sample in open_dataset(read_request(kept_run).config.data).samples)


@pytest.mark.parametrize(("makes_progress", "expected_state"), [(False, "failed"), (True, "interrupted")])
def test_a_run_fails_after_three_driver_deaths_without_progress(api, makes_progress, expected_state):
    directory = RunDirectory(api.runs_directory / "run")
    with pytest.raises(SimulatedCrash):
        simulate_run(directory.path, TablePool({1: 0}, crash_after=0))
    api.client.resume("run")
    directory.queue_marker.unlink()
    supervisor = api.create_supervisor(max_searches=1)
    jobs_client = SimpleNamespace(is_job_active=lambda job_id: False, get_failure_message=lambda job_id: "Killed.")
    for attempt in range(3):
        if makes_progress:  # by a job that leaves no weights
            record = AuxiliaryJobRecord(name=str(attempt), plan="", status="completed", kind="measure")
            open_run(directory.path).auxiliary_jobs.append(record)
        directory.ray_job_file.write_text("job")
        supervisor.process_queue(jobs_client)
    assert directory.state == expected_state


def test_an_unexpected_server_error_is_not_mistaken_for_a_proxy_response(api, monkeypatch):
    monkeypatch.setattr(api.app.state.run_index, "list_entries", lambda: 1 / 0)
    with pytest.raises(SearchError, match="The server failed with ZeroDivisionError"):
        api.client.list()
