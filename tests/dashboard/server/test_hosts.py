"""A head, a server and two workers that share only the compose file's volumes, and a laptop outside their network."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pandas
import psutil
import pytest
from helpers import wait_until
from hosts import ADDRESSES, REPOSITORY_ROOT, SERVER_ADDRESS_FOR_LAPTOP, SERVICES, VirtualHosts

from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_directory import read_optional_text
from ghostgraft.workers.cluster.environment import MAX_OBJECT_STORE_BYTES

STARTUP_MESSAGES = {"head": "Ray runtime started", "server": "The token is in"}
HOLD_LOCK_SCRIPT = """
import pathlib, time
from ghostgraft.workers.inference.timers import hold_timing_lock

with hold_timing_lock():
    pathlib.Path("/srv/cache/held").touch()
    while pathlib.Path("/srv/cache/held").exists():
        time.sleep(0.1)
"""
AWAIT_LOCK_SCRIPT = """
import itertools, pathlib
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.inference.timers import hold_timing_lock

held = pathlib.Path("/srv/cache/held")
beat_counts = itertools.count(1)  # two beats take both free locks, so a third shows that this process waits
type(HEARTBEAT).record_beat = lambda self: next(beat_counts) == 3 and held.unlink()
with hold_timing_lock():
    assert not held.exists()
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, rings, teacher_pt):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    directory = tmp_path_factory.mktemp("hosts")
    shutil.copytree(rings.parent, directory / "laptop" / "my data")
    shutil.copy(teacher_pt, directory / "laptop" / "best.pt")
    hosts = VirtualHosts(directory)
    try:
        hosts.create_network()
        start_and_check_service(hosts, "head")
        start_and_check_service(hosts, "server")
        yield hosts
    finally:
        hosts.close()


def start_and_check_service(hosts, host):
    """Poll the log first, since each health check starts a process that slows down the service's startup."""

    def count_startups():
        return read_optional_text(hosts.get_log_path(host)).count(STARTUP_MESSAGES[host])

    previous_count = count_startups()
    hosts.start_service(host)
    wait_until(lambda: count_startups() > previous_count)
    wait_until(lambda: hosts.is_healthy(host))


def run_on_laptop(hosts, *arguments):
    """Run a ghostgraft command, and return its JSON output."""
    process = hosts.run_command(
        "laptop",
        ["env", "-C", "/srv/laptop", "ghostgraft", *arguments, "--json"],
        GHOSTGRAFT_SERVER=f"http://{SERVER_ADDRESS_FOR_LAPTOP}:8470",
        GHOSTGRAFT_TOKEN=(hosts.directory / "runs" / ".token").read_text(),
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def get_host(record):
    return record.worker.split(":")[0]


def suspend_during_job(worker_process):
    """Try to suspend a worker while it runs a job, and return whether that succeeded."""
    if worker_process.cpu_percent(0.2) < 20:
        return False
    worker_process.suspend()
    wait_until(lambda: worker_process.status() == psutil.STATUS_STOPPED)
    if worker_process.cmdline()[0].endswith(".train"):  # Ray's process title during an iteration
        return True
    worker_process.resume()
    return False


def test_the_laptop_reaches_only_the_server_and_ray_requires_its_token(hosts):
    def get_status_or_error(host, url):
        process = hosts.run_command(host, ["python", "-c", f"import httpx; print(httpx.get('{url}').status_code)"])
        return process.stdout.strip() or process.stderr.splitlines()[-1]

    assert get_status_or_error("laptop", f"http://{SERVER_ADDRESS_FOR_LAPTOP}:8470/api/runs") == "401"
    assert "unreachable" in get_status_or_error("laptop", f"http://{ADDRESSES['head']}:8265/api/jobs/")
    assert get_status_or_error("worker1", "http://head:8265/api/jobs/") == "401"
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["server"]


def test_two_worker_containers_do_not_measure_latency_at_once(hosts):
    held_marker = hosts.directory / "cache" / "held"
    with ThreadPoolExecutor() as executor:
        holder = executor.submit(hosts.run_command, "worker1", ["python", "-c", HOLD_LOCK_SCRIPT])
        wait_until(lambda: held_marker.exists() or holder.done())
        waiter = hosts.run_command("worker2", ["python", "-c", AWAIT_LOCK_SCRIPT])
        held_marker.unlink(missing_ok=True)
    assert (holder.result().stderr, waiter.stderr) == ("", "")


def test_only_a_limited_worker_can_be_scaled_and_shared_memory_holds_the_object_store():
    assert {"cpus", "mem_limit"} <= SERVICES["worker"].keys()
    assert "container_name" in SERVICES["gpu-worker"]
    for name in ("head", "worker", "gpu-worker"):
        assert int(SERVICES[name]["shm_size"].removesuffix("gb")) * 2**30 > MAX_OBJECT_STORE_BYTES


def test_a_search_survives_the_loss_of_a_worker_node_and_of_the_head(hosts):
    inputs = ["--data", "my data", "--model", "best.pt", "--batch", 8, "--epochs", 25]
    name = run_on_laptop(hosts, "submit", *inputs, "--space", "ghost", "--rounds", 2, "--max-drop", 5)["run"]
    run_directory = hosts.directory / "runs" / name

    def read_records():
        assert not read_optional_text(run_directory / "failure.txt")
        if not (run_directory / "run.json").exists():
            return []
        run = open_run(run_directory)
        return [*run.trials.rows, *run.auxiliary_jobs.rows]

    def wait_for_records_from(expected_hosts):
        wait_until(lambda: set(map(get_host, read_records())) == expected_hosts)

    # Workers join a search that is already waiting.
    wait_until(lambda: "Waiting for a node" in read_optional_text(run_directory / "log.txt"))
    wait_until(lambda: "Waiting for a node" in (run_on_laptop(hosts, "show", name)["progress"]["waiting"] or ""))
    hosts.start_service("worker1", "--cpus", 1)
    wait_for_records_from({"worker1"})
    worker_process = psutil.Process(int(read_records()[0].worker.split(":")[1]))
    wait_until(lambda: suspend_during_job(worker_process))  # its batch cannot complete until its host is killed
    hosts.start_service("worker2", "--cpus", 1)
    assert hosts.is_healthy("worker1")
    wait_for_records_from({"worker1", "worker2"})

    # A worker's node dies.
    hosts.kill_host("worker1")
    [lost_attempt] = wait_until(lambda: [record for record in read_records() if record.error])
    [retry] = wait_until(
        lambda: [record for record in read_records() if record.name == lost_attempt.name and not record.error]
    )
    assert (lost_attempt.kind, lost_attempt.loss_cause) == ("lost", "node_died")
    assert (get_host(lost_attempt), get_host(retry)) == ("worker1", "worker2")

    # The whole cluster dies, after the first round has been decided.
    wait_until(lambda: open_run(run_directory).rounds.rows)
    for host in ("head", "worker2", "server"):
        hosts.kill_host(host)
    records_before_restart = read_records()
    start_and_check_service(hosts, "server")
    assert run_on_laptop(hosts, "show", name)["state"] == "interrupted"
    start_and_check_service(hosts, "head")
    hosts.start_service("worker2", "--cpus", 1)
    wait_until(lambda: any((run_directory / file).exists() for file in ("result.json", "failure.txt")), timeout=300)

    assert set(records_before_restart) < set(read_records())
    assert len(open_run(run_directory).rounds.rows) == 2
    run_on_laptop(hosts, "pull", name)
    summary = run_on_laptop(hosts, "show", f"./{name}")
    assert summary["state"] == "finished"
    assert summary["best"]["params"] < summary["baseline"]["params"]
    assert pandas.read_parquet(hosts.directory / "laptop" / name / "trials")["name"].is_unique
    tokens = [(hosts.directory / file).read_text() for file in ("runs/.token", "secrets/ray-token")]
    logs = [*hosts.directory.glob("*.log"), run_directory / "log.txt"]
    assert not [log for log in logs for token in tokens if token in log.read_text()]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_docker_compose_accepts_the_file():
    def list_services(*options):
        command = ["docker-compose", *options, "config", "--services"]
        return set(subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True).split())

    assert list_services() == {"head", "server", "worker"}
    assert list_services("--profile", "gpu") == {"head", "server", "worker", "gpu-worker"}
