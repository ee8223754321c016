"""Time the client's commands, an upload, and the delay from `submit` to a search's first job.

    python benchmarks/submit_speed.py DIRECTORY [--files 50000] [--megabytes 2000]

The upload is of synthetic noise images over loopback, and is compared with `cp -r` of the same directory. Keep the
machine otherwise idle.
"""

import os
import re
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from common import GHOSTGRAFT_COMMAND, create_parser
from PIL import Image

from ghostgraft import Client, Watcher
from ghostgraft.client.connection import Connection
from ghostgraft.client.submission import prepare_submission
from ghostgraft.client.upload import upload_files
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.workers.data import write_rings

RUN_NAMES = ("cold", "warm-1", "warm-2", "warm-3")  # the first is submitted while the server's Ray is starting
COMMAND_REPETITION_COUNT = 7
WORKER_EXIT_SECONDS = 3


def write_noise_dataset(directory: Path, image_count: int, total_megabytes: int) -> None:
    side = int((total_megabytes * 1e6 / image_count / 3) ** 0.5)
    rng = np.random.default_rng(0)
    (directory / "images").mkdir(parents=True)
    (directory / "labels").mkdir()
    for index in range(image_count):
        pixels = rng.integers(256, size=(side, side, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / "images" / f"{index}.bmp")
        (directory / "labels" / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (directory / "data.yaml").write_text("train: images\nnames: [part]\n")


@contextmanager
def start_server(runs_directory: Path, *flags: str) -> Iterator[psutil.Popen]:
    """Run `ghostgraft serve`, and point GHOSTGRAFT_SERVER at it."""
    command = [*GHOSTGRAFT_COMMAND, "serve", "--runs", runs_directory, "--port", "0", *flags]
    server = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        os.environ["GHOSTGRAFT_SERVER"] = re.findall(r"http://\S+", server.stderr.readline())[0]
        Client().list()
        yield server
    finally:
        server.terminate()
        server.wait()


@contextmanager
def start_server_without_ray(runs_directory: Path) -> Iterator[psutil.Popen]:
    """Run a server whose Ray address refuses connections, so that no search starts during a measurement."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with start_server(runs_directory, "--address", address) as server:
            yield server


def measure_command(*command: object) -> tuple[float, float]:
    """Return the command's wall time in seconds, and its peak memory in MB."""
    os.sync()
    start_time = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} ended with wait status {status}"
    return time.perf_counter() - start_time, usage.ru_maxrss / 1e3


def read_peak_megabytes(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1e3


def measure_upload(data_directory: Path) -> float:
    """Return the seconds of the upload alone, without reading and checking the data set."""
    config = load_config({"data": data_directory, "model": "yolov5n", "out": "unused"}, local=True)
    connection = Connection(server=None, token=None)
    with prepare_submission(config, None, Watcher()) as (_, files):
        os.sync()
        start_time = time.perf_counter()
        upload_files(connection, files, Watcher())
        return time.perf_counter() - start_time


def report_upload(work_directory: Path, data_directory: Path) -> None:
    submit_command = (*GHOSTGRAFT_COMMAND, "submit", "--data", data_directory, "--model", "yolov5n")
    copy_seconds, _ = measure_command("cp", "-r", data_directory, work_directory / "copy")
    with start_server_without_ray(work_directory / "submit") as server:
        first_seconds, first_megabytes = measure_command(*submit_command)
        second_seconds, second_megabytes = measure_command(*submit_command)
        client_megabytes = max(first_megabytes, second_megabytes)
        print(f"Peak memory: client {client_megabytes:.0f} MB, server {read_peak_megabytes(server):.0f} MB")
    with start_server_without_ray(work_directory / "upload"):
        upload_seconds = measure_upload(data_directory)
    print(f"cp -r: {copy_seconds:.1f} s")
    durations = {
        "The upload alone": upload_seconds,
        "A first submit": first_seconds,
        "A second submit": second_seconds,
    }
    for title, seconds in durations.items():
        print(f"{title}: {seconds:.1f} s, {copy_seconds / seconds:.2f}x the speed of cp -r")


def measure_first_job_delay(run_directory: Path, data_yaml: Path) -> float:
    """Submit a search, and return the seconds until its first job started. The search is then stopped."""
    flags = ("--model", "yolov5n", "--imgsz", 64, "--epochs", 1, "--min-baseline-map50", 0)
    submit_time = time.time()
    measure_command(*GHOSTGRAFT_COMMAND, "submit", "--data", data_yaml, *flags, "--name", run_directory.name)
    while not ((run_directory / "stages").exists() and open_run(run_directory).auxiliary_jobs.rows):
        time.sleep(0.5)
    first_job = open_run(run_directory).auxiliary_jobs.rows[0]
    Client().stop(run_directory.name)
    time.sleep(WORKER_EXIT_SECONDS)
    return first_job.started - submit_time


def report_commands(work_directory: Path) -> None:
    data_yaml = write_rings(work_directory / "rings", train=400, val=100, test=100, size=96, seed=0)
    runs_directory = work_directory / "runs"
    with start_server(runs_directory):
        for name in RUN_NAMES:
            delay = measure_first_job_delay(runs_directory / name, data_yaml)
            print(f"From submit to the first job, {name}: {delay:.1f} s")
        name = RUN_NAMES[-1]
        pull_command = ("pull", name, "--out", work_directory / name)
        for command in [("list",), ("show", name), ("logs", name), ("stop", name), pull_command]:
            durations = [measure_command(*GHOSTGRAFT_COMMAND, *command)[0] for _ in range(COMMAND_REPETITION_COUNT)]
            print(f"{command[0]}: {statistics.median(durations):.2f} s")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, help="Keeps the data set for reuse. Its work/ is deleted first.")
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--only", choices=["upload", "start"])
    arguments = parser.parse_args()
    data_directory = arguments.directory / f"noise-{arguments.files}-{arguments.megabytes}"
    work_directory = arguments.directory / "work"
    shutil.rmtree(work_directory, ignore_errors=True)
    work_directory.mkdir(parents=True)
    os.environ.update(
        GHOSTGRAFT_TOKEN="benchmark", RAY_AUTH_TOKEN="unused", GHOSTGRAFT_CACHE=str(work_directory / "cache")
    )
    if arguments.only != "start":
        if not data_directory.exists():
            write_noise_dataset(data_directory, arguments.files, arguments.megabytes)
        report_upload(work_directory, data_directory)
    if arguments.only != "upload":
        report_commands(work_directory)


if __name__ == "__main__":
    main()
