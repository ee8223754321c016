"""Simulate a finished search on more workers. Prints the tables of docs/scale.md.

    python benchmarks/scale.py RUN [RUN ...] --plot speedups.svg
    python benchmarks/scale.py RUN --ray 32 --time-scale 0.25

The real search loop, strategy and job runner run again, and each job returns its stored result. A search does not
depend on timing, so one replay serves every simulated cluster. With --ray, real workers sleep through the same jobs.
"""

import math
import os
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cluster_simulation import NO_FAULTS, FaultModel, JobCost, SimulatedCluster
from common import create_parser, print_table

from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.search.runner import SearchRunner
from ghostgraft.orchestrator.storage.manifest import INITIAL_WEIGHTS_FILE
from ghostgraft.orchestrator.storage.records import ModelRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun, open_run
from ghostgraft.orchestrator.storage.run_writer import create_run, mark_running
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.cluster.resources import Slots
from ghostgraft.workers.jobs import Job, JobReport, JobResult, Pool

WORKER_COUNTS = [2**power for power in range(9)]
SIMULATION_COUNT = 50  # for each fault model that is random
FAULT_MODELS = {
    "Steady": NO_FAULTS,
    "Stragglers": FaultModel(straggler_probability=0.1),
    "Failures": FaultModel(mean_seconds_to_failure=120),
}
STAGE_BY_KIND = {"prepare": "Block fitting", "measure": "Base plans and sensitivity", "speed": "Latency measurement"}
OTHER_STAGE = "Other"


class Recording:
    """The results and durations of a finished search's jobs. Durations are multiplied by `time_scale`."""

    def __init__(self, run: SearchRun, time_scale: float) -> None:
        self.run = run
        self.costs: dict[str, JobCost] = {}
        records = [*run.trials.rows, *(record for record in run.auxiliary_jobs.rows if record.kind != "lost")]
        self._records = {record.name: record for record in records}
        records_by_kind = defaultdict(list)
        for record in sorted(self._records.values(), key=lambda record: record.started):
            records_by_kind["trial" if isinstance(record, TrialRecord) else record.kind].append(record)
        for kind, kind_records in records_by_kind.items():
            self.costs |= estimate_costs(kind, kind_records, time_scale)

    def get_result(self, job: Job) -> JobResult:
        record = self._records.get(job.name)
        if record is None:
            raise SystemExit(f"{self.run.path} has no job {job.name}: another version of the search recorded it.")
        artifact = None
        if record.artifact:
            weights_path = self.run.get_weights_path(record.artifact)
            artifact = weights_path.read_bytes() if weights_path.exists() else b"deleted"
        return JobResult(**{name: getattr(record, name) for name in JobReport.model_fields}, artifact=artifact)

    def get_stage(self, job: Job) -> str:
        """Return the job's row in the table of stages. All rounds share the rows of their rungs."""
        record = self._records[job.name]
        if not isinstance(record, TrialRecord):
            return STAGE_BY_KIND.get(record.kind, OTHER_STAGE)
        if record.rung > self.run.manifest.schedule.last_rung:
            return "Finalists"
        return f"Rung {record.rung}" if record.rung else OTHER_STAGE


def estimate_costs(kind: str, records: list[ModelRecord], time_scale: float) -> dict[str, JobCost]:
    """Separate the warm-up from the durations of the `records` of one `kind`, which are in order of start time."""
    first_by_worker = {record.worker: record for record in reversed(records)}
    cold_names = {record.name for record in first_by_worker.values()}
    warm_seconds = [
        record.seconds for record in records if record.name not in cold_names and record.steps == records[0].steps
    ]
    warm_up_seconds = 0.0
    if warm_seconds:
        cold_seconds = min(record.seconds for record in first_by_worker.values())
        warm_up_seconds = max(cold_seconds - statistics.median(warm_seconds), 0)
    costs = {}
    for record in records:
        seconds = record.seconds - warm_up_seconds if record.name in cold_names else record.seconds
        costs[record.name] = JobCost(kind, time_scale * seconds, time_scale * warm_up_seconds)
    return costs


@dataclass(frozen=True)
class JobBatch:
    stage: str
    costs: list[JobCost]
    driver_seconds: float  # between the previous batch and this one
    storage_seconds: float  # for each result


class ReplayPool:
    """A pool that returns stored results at once, and records its batches. The driver's own time is measured."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._batches: list[JobBatch] = []
        self._last_end_time: float | None = None

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult]]:
        if not jobs:
            return
        driver_seconds = time.perf_counter() - self._last_end_time if self._last_end_time else 0
        results = [(job, self._recording.get_result(job)) for job in jobs]
        start_time = time.perf_counter()
        yield from results
        self._last_end_time = time.perf_counter()
        storage_seconds = (self._last_end_time - start_time) / len(jobs)
        costs = [self._recording.costs[job.name] for job in jobs]
        self._batches.append(JobBatch(self._recording.get_stage(jobs[0]), costs, driver_seconds, storage_seconds))

    def simulate_stages(self, cluster: SimulatedCluster) -> Counter[str]:
        """Return the seconds of each stage on `cluster`, from the first job's start until the last one is stored."""
        seconds_by_stage: Counter[str] = Counter()
        for batch in self._batches:
            seconds_by_stage[OTHER_STAGE] += batch.driver_seconds
            cluster.now += batch.driver_seconds
            start_time = cluster.now
            cluster.run_batch(batch.costs, batch.storage_seconds)
            seconds_by_stage[batch.stage] += cluster.now - start_time
        return seconds_by_stage

    def simulate_mean_seconds(self, worker_count: int, faults: FaultModel) -> float:
        seeds = range(1 if faults == NO_FAULTS else SIMULATION_COUNT)
        clusters = (SimulatedCluster(worker_count, faults, seed) for seed in seeds)
        return statistics.mean(self.simulate_stages(cluster).total() for cluster in clusters)


class TimedPool:
    """Sends jobs through a real pool, but returns their stored results."""

    def __init__(self, recording: Recording, pool: Pool) -> None:
        self._recording = recording
        self._pool = pool
        self.timestamps: list[float] = []  # the start and end of every batch

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult]]:
        self.timestamps.append(time.perf_counter())
        for job, _ in self._pool.run_jobs(jobs):
            yield job, self._recording.get_result(job)
        self.timestamps.append(time.perf_counter())


def create_sleeping_worker(costs: dict[str, JobCost]) -> Callable[[Job, list[bytes]], JobResult]:
    """Return a worker that sleeps for each job's cost, or for a second if the job has none."""
    warm_kinds: set[str] = set()

    def run_job(job: Job, weights: list[bytes]) -> JobResult:
        time.sleep(costs[job.name].charge_worker(warm_kinds) if job.name in costs else 1)
        return JobResult(worker=str(os.getpid()))

    return run_job


def wait_for_workers(pool: Pool, worker_count: int) -> None:
    """Send batches of empty jobs until `worker_count` different workers answer one."""
    jobs = [Job(name=str(index), plan=Plan()) for index in range(worker_count)]
    while len({result.worker for _, result in pool.run_jobs(jobs)}) < worker_count:
        pass


def replay_search(recorded_run: SearchRun, pool: Pool) -> None:
    """Run the search after its teacher's training again, in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        config = recorded_run.manifest.config.model_copy(update={"out": Path(directory, "run")})
        manifest = recorded_run.manifest.model_copy(update={"config": config, "teacher": "given"})
        files = {f"weights/{INITIAL_WEIGHTS_FILE}": recorded_run.get_teacher_weights().read_bytes()}
        with create_run(manifest, files) as run, mark_running(run, config):
            SearchRunner(run, Watcher()).run_search(pool)


def measure_on_ray(recording: Recording, worker_count: int) -> float:
    """Return the seconds that the replay takes on `worker_count` sleeping workers of a local Ray."""
    from ghostgraft.workers.cluster.connection import connect_to_ray, get_live_nodes
    from ghostgraft.workers.cluster.pool import TunePool

    with connect_to_ray(None):
        cpus_per_worker = math.floor(1000 * get_live_nodes()[0].cpus / worker_count) / 1000
        slots = Slots(worker_count, cpus_per_worker, 0)
        with TunePool(partial(create_sleeping_worker, recording.costs), slots) as pool:
            wait_for_workers(pool, worker_count)
            timed_pool = TimedPool(recording, pool)
            replay_search(recording.run, timed_pool)
    return timed_pool.timestamps[-1] - timed_pool.timestamps[0]


def get_recorded_span(run: SearchRun) -> tuple[int, float]:
    """Return the number of workers after the teacher's training, and the seconds from their first job to the last."""
    auxiliary_jobs = [record for record in run.auxiliary_jobs.rows if record.kind not in ("teacher", "probe")]
    records = [*run.trials.rows, *auxiliary_jobs]
    start_time = min(record.started for record in records)
    end_time = max(record.started + record.seconds for record in records)
    return len({record.worker for record in records}), end_time - start_time


def compute_speedups(pool: ReplayPool) -> dict[str, list[float]]:
    """Return, for each fault model, the speed-up over one steady worker at each of `WORKER_COUNTS`."""
    serial_seconds = pool.simulate_mean_seconds(1, NO_FAULTS)
    return {
        label: [serial_seconds / pool.simulate_mean_seconds(worker_count, faults) for worker_count in WORKER_COUNTS]
        for label, faults in FAULT_MODELS.items()
    }


def print_stages(title: str, pool: ReplayPool) -> None:
    serial = pool.simulate_stages(SimulatedCluster(1, NO_FAULTS))
    parallel = pool.simulate_stages(SimulatedCluster(WORKER_COUNTS[-1], NO_FAULTS))
    rows = [[stage, f"{serial[stage]:.1f} s", f"{seconds:.1f} s"] for stage, seconds in parallel.most_common()]
    rows.append(["Total", f"{serial.total():.1f} s", f"{parallel.total():.1f} s"])
    print_table([title, "1 worker", f"{WORKER_COUNTS[-1]} workers"], rows)


def plot_speedups(speedups_by_run: dict[str, dict[str, list[float]]], output_path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
    run_count = len(speedups_by_run)
    figure, [panels] = pyplot.subplots(1, run_count, figsize=(4 * run_count, 3), sharey=True, squeeze=False)
    for panel, (title, speedups) in zip(panels, speedups_by_run.items(), strict=True):
        for (label, curve), marker in zip(speedups.items(), "os^", strict=True):
            panel.plot(WORKER_COUNTS, curve, marker=marker, markersize=4, label=label)
        panel.set(title=title, xlabel="workers", xscale="log")
        panel.set_xticks(WORKER_COUNTS, map(str, WORKER_COUNTS))
        panel.minorticks_off()
    panels[0].set(ylabel="speed-up over one steady worker", ylim=0)
    panels[0].legend(frameon=False, loc="lower right")
    figure.savefig(output_path, bbox_inches="tight", metadata={"Date": None})


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="Finished searches. They are only read.")
    parser.add_argument("--plot", type=Path, help="An SVG or PNG file for the speed-ups.")
    parser.add_argument("--ray", type=int, metavar="WORKERS", help="Check the simulation against real workers.")
    parser.add_argument("--time-scale", type=float, default=1, help="A factor on every job's duration.")
    arguments = parser.parse_args()
    speedups_by_run = {}
    for run in map(open_run, arguments.runs):
        title = f"{run.path.name} ({run.manifest.config.strategy})"
        recording = Recording(run, arguments.time_scale)
        pool = ReplayPool(recording)
        replay_search(run, pool)
        if arguments.ray:
            worker_count = arguments.ray
            real_seconds = measure_on_ray(recording, worker_count)
        else:
            worker_count, real_seconds = get_recorded_span(run)
        simulated_seconds = pool.simulate_mean_seconds(worker_count, NO_FAULTS)
        row = [f"{worker_count} workers", f"{real_seconds:.1f} s", f"{simulated_seconds:.1f} s"]
        print_table([title, "Real", "Simulated"], [row])
        if not arguments.ray:
            speedups = compute_speedups(pool)
            speedups_by_run[title] = speedups
            rows = [[label, *(f"{speedup:.1f}" for speedup in curve)] for label, curve in speedups.items()]
            print_table([title, *WORKER_COUNTS], rows)
            print_stages(title, pool)
    if arguments.plot and speedups_by_run:
        plot_speedups(speedups_by_run, arguments.plot)


if __name__ == "__main__":
    main()
