"""Measure a trial's scheduling and storage overhead, early and late in a long search. Prints a table of docs/scale.md.

    python benchmarks/growth.py RUN

RUN provides the space and the training length for a search with Optuna, the only strategy that runs for so long.
Results are synthetic and immediate. The driver's overhead is measured by resuming a run that was filled with random
plans, and Ray's by sending every job through real workers.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from common import create_parser, print_table
from scale import wait_for_workers

from ghostgraft.errors import Interrupted
from ghostgraft.orchestrator.objectives.policy import choose_policy_name, get_policy
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.search.protocols import Candidate
from ghostgraft.orchestrator.search.runner import SearchRunner
from ghostgraft.orchestrator.storage.manifest import INITIAL_WEIGHTS_FILE
from ghostgraft.orchestrator.storage.records import RoundRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun, open_run
from ghostgraft.orchestrator.storage.run_log import RunLog
from ghostgraft.orchestrator.storage.run_writer import create_run, mark_running, reopen_run
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Space
from ghostgraft.workers.cluster.resources import Slots
from ghostgraft.workers.jobs import Job, JobResult, MeasureLatency

PLANS_PER_ROUND = 8
PROMOTIONS_PER_ROUND = 2
TIMED_ROUND_COUNT = 4
REPETITION_COUNT = 3
RAY_WORKER_COUNT = 2


def create_synthetic_metrics(space: Space, plan: Plan) -> dict[str, float]:
    """Return metrics in which accuracy and latency fall with the plan's FLOPs, and accuracy has noise."""
    flops_ratio = space.size(plan).gflops / space.size(Plan()).gflops
    accuracy = 0.5 * flops_ratio**0.1 + random.Random(str(plan)).gauss(0, 0.01)
    return {
        "map50": accuracy,
        "map50_95": accuracy,
        "distance": 1 - flops_ratio,
        "latency_ms": flops_ratio,
        "speedup": 1 / flops_ratio,
    }


def sample_plan(space: Space, rng: random.Random) -> Plan:
    sites = rng.sample(list(space.options), rng.randint(1, len(space.options)))
    return space.normalize_plan(Plan.from_choices({site: rng.choice(space.options[site]) for site in sites}))


def create_trial_record(space: Space, candidate: Candidate, rung: int) -> TrialRecord:
    name = candidate.format_job_name(rung)
    metrics = create_synthetic_metrics(space, candidate.plan)
    return TrialRecord(
        name=name,
        plan=str(candidate.plan),
        status="completed",
        artifact=f"{name}.safetensors" if rung else None,
        trial_id=candidate.trial_id,
        round=candidate.round,
        rung=rung,
        score=metrics["map50"],
        **metrics,
        **vars(space.size(candidate.plan)),
    )


def fill_run(run: SearchRun, trial_count: int) -> None:
    """Append rounds of random plans until `run` has about `trial_count` trials."""
    space = run.manifest.space
    rng = random.Random(0)
    trials = []
    rounds = []
    for round_number in range(len(run.rounds.rows) + 1, trial_count // PLANS_PER_ROUND + 1):
        for index in range(PLANS_PER_ROUND):
            candidate = Candidate(sample_plan(space, rng), round_number)
            trials.append(create_trial_record(space, candidate, rung=0))
            if index < PROMOTIONS_PER_ROUND:
                trials.append(create_trial_record(space, candidate, rung=1))
        winner = trials[-1]
        rounds.append(RoundRecord(round=round_number, trial_id=winner.trial_id, plan=winner.plan, score=winner.score))
    run.trials.append(*trials)
    run.rounds.append(*rounds)


class InstantPool:
    """A pool that times the driver from its first batch on, and interrupts the search after `round_count` rounds."""

    def __init__(self, run: SearchRun, round_count: int) -> None:
        self.seconds_by_component: Counter[str] = Counter()
        self._run = run
        self._last_round = len(run.rounds.rows) + round_count
        self._last_end_time: float | None = None

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult]]:
        if not jobs:
            return
        if self._last_end_time:
            self.seconds_by_component["Search loop and strategy"] += time.perf_counter() - self._last_end_time
        if len(self._run.rounds.rows) == self._last_round:
            raise Interrupted
        results = [(job, self._create_result(job)) for job in jobs]
        start_time = time.perf_counter()
        yield from results
        self._last_end_time = time.perf_counter()
        self.seconds_by_component["Job runner and storage"] += self._last_end_time - start_time

    def _create_result(self, job: Job) -> JobResult:
        has_weights = job.steps and not isinstance(job, MeasureLatency)
        metrics = create_synthetic_metrics(self._run.manifest.space, job.plan)
        return JobResult(**metrics, artifact=b"weights" if has_weights else None)


def run_rounds(run_directory: Path, round_count: int) -> Counter[str]:
    """Resume a run for `round_count` rounds, and return the seconds that each component of the driver took."""
    with reopen_run(run_directory) as run:
        pool = InstantPool(run, round_count)
        with suppress(Interrupted), mark_running(run, run.manifest.config):
            SearchRunner(run, RunLog(run.directory, Watcher())).run_search(pool)
    return pool.seconds_by_component


def write_long_run(template: SearchRun, run_directory: Path, trial_count: int) -> Path:
    """Write an unfinished search with Optuna that has `trial_count` trials in the space of `template`."""
    trial_limit = trial_count + 2 * REPETITION_COUNT * TIMED_ROUND_COUNT * PLANS_PER_ROUND  # never reached
    config = template.manifest.config.model_copy(
        update={"out": run_directory, "strategy": "optuna", "trials": trial_limit, "rounds": None}
    )
    policy_name = choose_policy_name(config)
    training = template.manifest.schedule
    schedule = get_policy(policy_name).create_schedule(config, training.epoch_count, training.steps_per_epoch)
    manifest = template.manifest.model_copy(
        update={"config": config, "selection_policy": policy_name, "schedule": schedule, "teacher": "given"}
    )
    with create_run(manifest, {f"weights/{INITIAL_WEIGHTS_FILE}": b"unused"}):
        pass
    run_rounds(run_directory, 1)
    with reopen_run(run_directory) as run:
        fill_run(run, trial_count)
    return run_directory


def measure_driver_overhead(template: SearchRun, trial_counts: Sequence[int]) -> dict[str, list[float]]:
    """Return each component's median seconds for one trial, at each of `trial_counts`. The run sizes alternate."""
    with tempfile.TemporaryDirectory() as directory:
        run_directories = [write_long_run(template, Path(directory, str(count)), count) for count in trial_counts]
        repetitions = [
            [run_rounds(run_directory, TIMED_ROUND_COUNT) for run_directory in run_directories]
            for _ in range(REPETITION_COUNT)
        ]
    timed_trial_count = TIMED_ROUND_COUNT * PLANS_PER_ROUND
    return {
        component: [
            statistics.median(repetition[index][component] for repetition in repetitions) / timed_trial_count
            for index in range(len(trial_counts))
        ]
        for component in repetitions[0][0]
    }


def measure_ray_overhead(job_counts: Sequence[int]) -> list[float]:
    """Return Ray's seconds for one trial's jobs, over the last `job_counts[0]` jobs up to each of `job_counts`."""
    from ghostgraft.workers.cluster.connection import connect_to_ray
    from ghostgraft.workers.cluster.pool import TunePool

    def create_worker() -> Callable[[Job, list[bytes]], JobResult]:
        return lambda job, weights: JobResult(worker=str(os.getpid()))

    with connect_to_ray(None), TunePool(create_worker, Slots(RAY_WORKER_COUNT, 0.5, 0)) as pool:
        wait_for_workers(pool, RAY_WORKER_COUNT)
        timestamps = [time.perf_counter()]  # timestamps[n] is when n jobs had ended
        for start in range(0, job_counts[-1], PLANS_PER_ROUND):
            jobs = [Job(name=str(start + index), plan=Plan()) for index in range(PLANS_PER_ROUND)]
            timestamps += [time.perf_counter() for _ in pool.run_jobs(jobs)]
    window = job_counts[0]
    jobs_per_trial = 1 + PROMOTIONS_PER_ROUND / PLANS_PER_ROUND
    return [(timestamps[count] - timestamps[count - window]) / window * jobs_per_trial for count in job_counts]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--trials", type=int, nargs=2, default=[1_000, 10_000], metavar=("EARLY", "LATE"))
    parser.add_argument("--ray", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    overheads = measure_driver_overhead(open_run(arguments.run), arguments.trials)
    if arguments.ray:
        overheads["Ray Tune and the dispatcher"] = measure_ray_overhead(arguments.trials)
    overheads["Total"] = [sum(column) for column in zip(*overheads.values(), strict=True)]
    rows = [
        [component, f"{1000 * early:.1f} ms", f"{1000 * late:.1f} ms", f"{late / early:.2f}x"]
        for component, (early, late) in overheads.items()
    ]
    print_table(["Overhead for each trial", *(f"At {count:,} trials" for count in arguments.trials), "Ratio"], rows)


if __name__ == "__main__":
    main()
