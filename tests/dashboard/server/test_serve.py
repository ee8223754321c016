"""`ghostgraft serve` on one machine, with the local Ray that it starts.

Starting a driver and its workers takes most of the time, so two identical searches go through every failure. Each
fixture is one phase of that scenario, depends on the previous phase, and records what its tests assert.
"""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import pandas
import psutil
import pytest
import torch
from helpers import COMMAND, create_guarded_environment, run_cli, wait_until

from ghostgraft import Client, Watcher, show
from ghostgraft.orchestrator.storage.run import open_run

SETTINGS = {"space": "ghost", "rounds": 1, "batch": 8, "epochs": 25, "max_drop": 5, "gpus_per_trial": 0, "workers": 1}
SETTINGS |= {"precision": "fp32"}


class ServerProcess:
    def __init__(self, directory):
        self.runs_directory = directory / "runs"
        self.output_path = directory / "output.log"
        self.guard_log_path = directory / "guard.log"
        overrides = {"HOME": str(directory), "GHOSTGRAFT_TOKEN": ""}
        self._environment = create_guarded_environment(self.guard_log_path) | overrides
        self._port = "0"

    def start(self):
        """A restart uses the same port."""
        previous_length = self.output_path.stat().st_size if self.output_path.exists() else 0
        with self.output_path.open("a") as output:
            command = [*COMMAND, "serve", "--runs", self.runs_directory, "--port", self._port]
            self.process = psutil.Popen(command, env=self._environment, stdout=output, stderr=output)
        startup_message = re.compile(rb"127.0.0.1:(\d+)\n.*token")
        self._port = wait_until(lambda: startup_message.search(self.output_path.read_bytes(), previous_length))[
            1
        ].decode()
        self.token = (self.runs_directory / ".token").read_text()
        self.client = Client(f"127.0.0.1:{self._port}", self.token)

    def stop(self, signal_number):
        """Also assert that none of its descendants outlives it."""
        descendants = self.process.children(recursive=True)
        self.process.send_signal(signal_number)
        self.process.wait()
        wait_until(lambda: not any(map(is_alive, descendants)), timeout=15)

    def find_driver(self, run_name):
        expected_arguments = ["ghostgraft.driver", str(self.runs_directory / run_name)]
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                if process.cmdline()[-2:] == expected_arguments:
                    return process
        raise AssertionError(f"{run_name} has no driver")

    def list_listening_ips(self):
        ips = set()
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                ips |= {socket.laddr.ip for socket in process.net_connections("tcp") if socket.status == "LISTEN"}
        return ips

    def read_records(self, run_name):
        if not (self.runs_directory / run_name / "run.json").exists():
            return set()
        run = open_run(self.runs_directory / run_name)
        return {*run.trials.rows, *run.auxiliary_jobs.rows}

    def wait_for_new_record(self, run_name):
        previous_records = self.read_records(run_name)
        wait_until(lambda: self.read_records(run_name) != previous_records)
        assert previous_records < self.read_records(run_name)

    def wait_for_end(self, run_name):
        wait_until(lambda: self.client.show(run_name).state in ("finished", "failed"), timeout=300)
        return self.client.show(run_name)


class DirectoryCreatingPickle:
    """Creates `path` if an unpickler executes it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = ServerProcess(tmp_path_factory.mktemp("server"))
    server.runs_directory.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300m", "none", server.runs_directory])
    server.has_small_disk = mount.returncode == 0
    try:
        server.start()
        yield server
        server.stop(signal.SIGTERM)
    finally:
        if server.has_small_disk:
            subprocess.run(["umount", "--lazy", server.runs_directory], check=True)
    assert server.process.wait() == 0
    assert server.guard_log_path.read_text() == ""


@pytest.fixture(scope="module")
def submission(server, rings, teacher_pt, tmp_path_factory):
    """Submit two searches, and a third whose model is a pickle with code."""
    directory = tmp_path_factory.mktemp("pickle")
    torch.save({"model": DirectoryCreatingPickle(directory / "executed")}, directory / "best.pt")
    *search_names, pickle_run_name = (
        server.client.submit(data=rings, model=model, watcher=Watcher(), **SETTINGS)
        for model in (teacher_pt, teacher_pt, directory / "best.pt")
    )
    wait_until(lambda: "Waiting in the queue: 2 ahead" in server.client.show(pickle_run_name).progress.waiting)
    return SimpleNamespace(
        search_names=search_names, pickle_run_name=pickle_run_name, pickle_output=directory / "executed"
    )


@pytest.fixture(scope="module")
def crashes(server, submission):
    """Stop one search. Kill the other's driver, and then the server, and let that search make progress after each."""
    killed_name = wait_until(lambda: next(filter(server.read_records, submission.search_names), None))
    [stopped_name] = set(submission.search_names) - {killed_name}
    phase = SimpleNamespace(killed_name=killed_name, stopped_name=stopped_name)
    server.find_driver(killed_name).kill()
    wait_until(lambda: server.client.show(killed_name).state == "interrupted")

    wait_until(lambda: server.read_records(stopped_name))
    phase.listening_ips = server.list_listening_ips()
    phase.summary_at_stop = server.client.stop(stopped_name)
    phase.records_at_stop = server.read_records(stopped_name)
    phase.pickle_run_summary = server.wait_for_end(submission.pickle_run_name)

    server.wait_for_new_record(killed_name)
    server.stop(signal.SIGKILL)
    phase.state_without_server = show(server.runs_directory / killed_name).state
    phase.records_without_server = server.read_records(killed_name)

    server.start()
    server.wait_for_new_record(killed_name)
    phase.stopped_summary_after_restart = server.client.show(stopped_name)
    phase.stopped_records_after_restart = server.read_records(stopped_name)
    return phase


@pytest.fixture(scope="module")
def full_disk(server, crashes):
    """Fill the disk until the running search fails, and then free it. None if no small disk could be mounted."""
    if not server.has_small_disk:
        return None
    filler_path = server.runs_directory / "filler"
    with suppress(OSError), filler_path.open("wb") as filler:
        filler.write(bytes(shutil.disk_usage(server.runs_directory).free))
    phase = SimpleNamespace(
        summary=server.wait_for_end(crashes.killed_name),
        records=server.read_records(crashes.killed_name),
        trials=pandas.read_parquet(server.runs_directory / crashes.killed_name / "trials"),
    )
    filler_path.unlink()
    return phase


@pytest.fixture(scope="module")
def completion(server, crashes, full_disk):
    """Resume the searches with two workers each, so that they compete for slots, and follow one's log to its end."""
    if full_disk:
        server.client.resume(crashes.killed_name, workers=2)
    server.client.resume(crashes.stopped_name, workers=2)
    environment = os.environ | {"GHOSTGRAFT_SERVER": server.client.server, "GHOSTGRAFT_TOKEN": server.token}
    return SimpleNamespace(
        log=run_cli("logs", crashes.stopped_name, "--follow", env=environment).stdout,
        summaries=[server.wait_for_end(name) for name in (crashes.killed_name, crashes.stopped_name)],
    )


def test_a_second_server_on_the_same_runs_directory_is_rejected(server):
    process = run_cli("serve", "--runs", server.runs_directory, "--port", 0, exit_code=2, timeout=60)
    assert "already serving" in process.stderr


def test_the_server_and_its_ray_listen_only_on_loopback(crashes):
    assert crashes.listening_ips
    assert crashes.listening_ips <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_a_stopped_search_stays_stopped_across_a_restart(crashes):
    assert crashes.summary_at_stop.stopped
    assert crashes.stopped_summary_after_restart.stopped
    assert crashes.stopped_records_after_restart == crashes.records_at_stop


def test_a_killed_search_resumes_automatically_with_no_record_lost_or_repeated(server, crashes, completion):
    assert crashes.state_without_server == "interrupted"
    assert crashes.records_without_server < server.read_records(crashes.killed_name)
    assert pandas.read_parquet(server.runs_directory / crashes.killed_name / "trials")["name"].is_unique


def test_a_full_disk_is_reported_and_the_run_resumes_once_there_is_space(server, crashes, full_disk, completion):
    if not full_disk:
        pytest.skip("mounting a small disk needs root")
    assert "The disk is full" in full_disk.summary.reason
    assert len(full_disk.trials) >= 1
    assert full_disk.records < server.read_records(crashes.killed_name)


def test_searches_that_share_the_machine_finish_with_the_same_result(server, crashes, completion, tmp_path):
    first, second = completion.summaries
    assert (first.state, second.state) == ("finished", "finished")
    assert (first.best.plan, first.test) == (second.best.plan, second.test)
    assert re.search("Queued.*Baseline: .*Round 1: .*Finished", completion.log, re.S)
    assert show(server.client.pull(crashes.killed_name, tmp_path / "copy", watcher=Watcher())).model.is_file()


def test_code_in_a_pickled_model_is_not_executed(submission, crashes):
    assert crashes.pickle_run_summary.state == "failed"
    assert "restricted mode" in crashes.pickle_run_summary.reason
    assert not submission.pickle_output.exists()


def test_the_token_is_private_and_never_printed(server, completion):
    assert server.token not in server.output_path.read_text() + completion.log
    assert (server.runs_directory / ".token").stat().st_mode & 0o777 == 0o600
