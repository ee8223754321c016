"""Kill the driver, a worker or the server at random moments of tiny searches, and check that no result is affected.

    python benchmarks/soak.py DIRECTORY [--kills 50] [--seed 0]

The seed determines which process is killed each time, and after how many finished jobs. DIRECTORY keeps the synthetic
data, the teacher, and the runs and logs of each seed. Ray's head is never killed, which makes each kill cheap.
"""

import os
import random
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pandas
import psutil
from common import GHOSTGRAFT_COMMAND, TESTS_DIRECTORY, create_parser

from ghostgraft import Client, SearchError, Watcher, show
from ghostgraft.orchestrator.objectives.selection import get_kept_trials
from ghostgraft.orchestrator.storage.records import JobRecord
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.workers.cluster.node import find_free_port
from ghostgraft.workers.data import write_rings

# A substring of each role's command line, whose arguments are joined by NUL characters.
COMMAND_LINE_BY_ROLE = {"driver": "\0ghostgraft.driver\0", "worker": "ray::WorkerTrainable", "server": "\0serve\0"}
SHELL_PREFIXES = ("/bin/", "sh\0", "bash\0")  # Ray starts a driver through a shell with the same arguments
EXPECTED_FAILURES = ("Its driver died", "Its worker died")  # after repeated kills a run fails, and can be resumed
TEMPORARY_FILE_PATTERNS = ("**/*.draft", "**/*.checkpoint.*", ".spare")
MAX_JOBS_BETWEEN_KILLS = 12


def wait_until(condition: Callable[[], object], description: str, timeout: float = 300) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s, waiting for {description}"
        time.sleep(0.2)


class LocalCluster:
    """A Ray head with one CPU, and a server. Their processes are identified by the TMPDIR that they inherit."""

    def __init__(self, directory: Path) -> None:
        self.runs_directory = directory / "runs"
        self._log_file = (directory / "output.log").open("w")
        self._temporary_directory = Path(tempfile.mkdtemp(prefix="s"))  # short, for the paths of Ray's sockets
        token = secrets.token_hex(16)
        self._environment = os.environ | {
            "TMPDIR": str(self._temporary_directory),
            "GHOSTGRAFT_TOKEN": token,
            "GHOSTGRAFT_CACHE": str(directory / "cache"),
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        self._server_port = find_free_port()
        self._jobs_port = find_free_port()
        self.client = Client(f"127.0.0.1:{self._server_port}", token)
        self._head = self._start_command(
            "node", "--cpus", 1, "--port", find_free_port(), "--jobs-port", self._jobs_port
        )

    def start_server(self) -> None:
        address = f"http://127.0.0.1:{self._jobs_port}"
        self._server = self._start_command(
            "serve", "--runs", self.runs_directory, "--port", self._server_port, "--address", address
        )
        wait_until(self._is_server_ready, "the server")

    def kill_process(self, role: str) -> bool:
        """Kill one process with `role`, and return whether there was one. A killed server is restarted."""
        for process in self._list_processes():
            with suppress(psutil.NoSuchProcess):
                command_line = "\0".join(process.cmdline())
                if COMMAND_LINE_BY_ROLE[role] in command_line and not command_line.startswith(SHELL_PREFIXES):
                    process.kill()
                    if role == "server":
                        self._server.wait()
                        self.start_server()
                    return True
        return False

    def kill_and_check_cleanup(self) -> None:
        """Kill the server and the head, and check that no process or temporary file remains."""
        for process in (self._server, self._head):
            process.kill()
            process.wait()
        wait_until(lambda: not self._list_processes(), "every process to exit", timeout=30)
        assert not any(self._temporary_directory.iterdir()), f"files remain in {self._temporary_directory}"
        self._temporary_directory.rmdir()

    def _is_server_ready(self) -> bool:
        try:
            self.client.list()
        except SearchError:
            return False
        return True

    def _start_command(self, *arguments: object) -> subprocess.Popen[bytes]:
        command = [*GHOSTGRAFT_COMMAND, *map(str, arguments)]
        return subprocess.Popen(command, env=self._environment, stdout=self._log_file, stderr=self._log_file)

    def _list_processes(self) -> list[psutil.Process]:
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TMPDIR", "").startswith(str(self._temporary_directory))
        ]


class RunMonitor:
    """Checks that the tables of one run are only ever appended to."""

    def __init__(self, cluster: LocalCluster, run_name: str) -> None:
        self.resume_count = 0
        self._client = cluster.client
        self._path = cluster.runs_directory / run_name
        self._records_by_table: dict[str, list[JobRecord]] = {"trials": [], "stages": []}

    @property
    def completed_job_count(self) -> int:
        return sum(not record.error for records in self._records_by_table.values() for record in records)

    def poll_run(self) -> bool:
        """Check the tables, resume the run if kills have failed it, and return whether it has finished."""
        directory = RunDirectory(self._path)
        state = directory.state
        if directory.manifest_file.exists():
            run = open_run(self._path)
            for name, table in {"trials": run.trials, "stages": run.auxiliary_jobs}.items():
                previous = self._records_by_table[name]
                current = list(table.rows)
                assert current[: len(previous)] == previous, f"{self._path / name} lost or changed a row"
                self._records_by_table[name] = current
        if state == "failed":
            failure = directory.failure_file.read_text()
            assert any(cause in failure for cause in EXPECTED_FAILURES), failure
            self._client.resume(self._path.name)
            self.resume_count += 1
        return state == "finished"

    def check_finished_run(self) -> None:
        """Wait for the run, and check its files. The tables are read with pandas, as a user would read them."""
        wait_until(self.poll_run, f"{self._path} to finish")
        wait_until(lambda: not RunDirectory(self._path).has_writer(), "the driver to release its lock")
        tables = {name: pandas.read_parquet(self._path / name) for name in ("trials", "stages", "rounds")}
        for name, records in self._records_by_table.items():
            assert len(tables[name]) == len(records), f"pandas reads {len(tables[name])} of {len(records)} {name}"
            unexpected_errors = [record.error for record in records if record.error and not record.loss_cause]
            assert not unexpected_errors, unexpected_errors
        assert tables["trials"]["name"].is_unique, "a trial is recorded twice"
        assert tables["rounds"]["round"].is_unique, "a round is recorded twice"
        assert tables["stages"].query("status == 'completed'")["name"].is_unique, "a completed job ran again"
        run = open_run(self._path)
        for trial in get_kept_trials(run):
            assert all(path.is_file() for path in run.get_model_weights(trial)), f"{trial.name} has lost its weights"
        assert show(self._path).model == run.model_file and run.model_file.is_file()
        temporary_files = [path for pattern in TEMPORARY_FILE_PATTERNS for path in self._path.glob(pattern)]
        assert not temporary_files, f"temporary files remain: {temporary_files}"


class SoakTest:
    """Keeps one search with `settings` running on `cluster`, and kills its processes."""

    def __init__(self, cluster: LocalCluster, settings: dict[str, object], seed: int) -> None:
        self.monitors: list[RunMonitor] = []
        self.kill_counts: Counter[str] = Counter()
        self._cluster = cluster
        self._settings = settings
        self._seed = seed
        self._rng = random.Random(seed)

    def kill_random_process(self) -> None:
        role = self._rng.choice(list(COMMAND_LINE_BY_ROLE))
        target_job_count = self._poll_job_count() + self._rng.randint(0, MAX_JOBS_BETWEEN_KILLS)
        wait_until(lambda: self._poll_job_count() >= target_job_count, f"{target_job_count} completed jobs")
        time.sleep(self._rng.uniform(0, 0.5))

        def attempt_kill() -> bool:
            self._poll_job_count()  # a finished search has no driver or worker, so the next one must start
            return self._cluster.kill_process(role)

        wait_until(attempt_kill, f"a {role} process")
        self.kill_counts[role] += 1
        print(f"{self.kill_counts.total()}: killed the {role} after {self._poll_job_count()} jobs", file=sys.stderr)

    def _poll_job_count(self) -> int:
        """Submit the next search if the last has finished, and return the number of completed jobs of all."""
        if not self.monitors or self.monitors[-1].poll_run():
            search_seed = 100 * self._seed + len(self.monitors)
            run_name = self._cluster.client.submit(**self._settings, seed=search_seed, watcher=Watcher())
            self.monitors.append(RunMonitor(self._cluster, run_name))
        return sum(monitor.completed_job_count for monitor in self.monitors)


def prepare_tiny_search(directory: Path) -> dict[str, object]:
    """Write the data and train the teacher if they are missing. Return the settings of a search that takes seconds."""
    data_directory = directory / "rings"
    teacher_path = directory / "teacher" / "best.pt"
    if not teacher_path.exists():
        write_rings(data_directory, train=160, val=24, test=24, size=64, seed=0)
        flags = ["--data", data_directory, "--model", TESTS_DIRECTORY / "tiny.yaml", "--out", teacher_path.parent]
        flags += ["--imgsz", 64, "--epochs", 90, "--seeds", 1]
        subprocess.run([*GHOSTGRAFT_COMMAND, "compare", *map(str, flags)], check=True, stdout=sys.stderr)
    return {
        "data": data_directory,
        "model": teacher_path,
        "effort": 0.05,
        "max_drop": 10,
        "min_baseline_map50": 0,
        "gpus_per_trial": 0,
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    settings = prepare_tiny_search(directory)
    seed_directory = directory / f"seed-{arguments.seed}"
    shutil.rmtree(seed_directory, ignore_errors=True)
    seed_directory.mkdir()
    cluster = LocalCluster(seed_directory)
    soak_test = SoakTest(cluster, settings, arguments.seed)
    try:
        cluster.start_server()
        for _ in range(arguments.kills):
            soak_test.kill_random_process()
        for monitor in soak_test.monitors:
            monitor.check_finished_run()
    finally:
        cluster.kill_and_check_cleanup()
    kills = ", ".join(f"{count} {role}s" for role, count in sorted(soak_test.kill_counts.items()))
    job_count = sum(monitor.completed_job_count for monitor in soak_test.monitors)
    resume_count = sum(monitor.resume_count for monitor in soak_test.monitors)
    print(f"Killed {kills}. Searches: {len(soak_test.monitors)}, jobs: {job_count}, resumed failures: {resume_count}.")
    print("No row was lost or repeated, and no process or temporary file remains.")


if __name__ == "__main__":
    main()
