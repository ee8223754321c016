"""Measure what a search costs and finds. Prints the tables of docs/performance.md.

    python benchmarks/search_cost.py DATA --model CHECKPOINT.pt
    python benchmarks/search_cost.py DATA --imgsz 128 --epochs 25

With a checkpoint, it runs the default search on that checkpoint. With an architecture, it first trains a teacher with
stock ultralytics, searches it in the full space and in the Ghost space, and gives the times relative to that training.
Other flags are passed on to `ghostgraft search`. Keep the machine otherwise idle. Memory is read from Linux's /proc.
"""

import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas
import psutil
from common import GHOSTGRAFT_COMMAND, create_parser, format_map_difference, print_records
from stock import TEACHER_FILE, train_stock_teacher

from ghostgraft import show
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.orchestrator.storage.run import SearchRun, open_run

POLL_SECONDS = 0.5


def read_peak_child_kilobytes(process: psutil.Process) -> int:
    """Return the largest peak resident memory among the live descendants of `process`."""
    peaks = [0]
    with suppress(OSError, psutil.Error):  # a process may exit at any time
        for child in process.children(recursive=True):
            status = Path(f"/proc/{child.pid}/status").read_text()
            peaks += map(int, re.findall(r"VmHWM:\s*(\d+)", status))
    return max(peaks)


def measure_command(command: list[str], cache_directory: Path) -> tuple[float, float]:
    """Run `command`, and return its wall time in seconds and the peak memory of its largest child process in GB."""
    environment = os.environ | {"GHOSTGRAFT_CACHE": str(cache_directory)}
    peak_kilobytes = 0
    start_time = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        while process.poll() is None:
            peak_kilobytes = max(peak_kilobytes, read_peak_child_kilobytes(process))
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start_time, peak_kilobytes / 1e6


def compute_scheduling_delay(run: SearchRun) -> float:
    """Return the mean seconds from when a trial's worker and rung were both ready until the trial started."""
    trials = pandas.read_parquet(run.path / "trials")
    trials.loc[trials.rung > run.manifest.schedule.last_rung, "round"] = -1  # the finalists run together
    trials = trials.assign(ended=trials.started + trials.seconds).sort_values("started")
    rung_started = trials.groupby(["round", "rung"]).started.transform("min")
    rung_ready = rung_started.map(lambda started: trials.ended[trials.started < started].max())
    worker_ready = trials.groupby("worker").ended.shift()
    ready = pandas.concat([rung_ready, worker_ready], axis=1).max(axis=1)
    is_after_first_rung = (trials["round"] > 1) | (trials.rung > 0)  # the first rung also waits for auxiliary jobs
    return (trials.started - ready)[is_after_first_rung].mean()


def compute_busy_share(run: SearchRun) -> float:
    """Return the share of the workers' time that is spent in jobs, after the teacher's training.

    A lost attempt does not count as work.
    """
    auxiliary_jobs = [job for job in run.auxiliary_jobs.rows if job.kind not in ("lost", "teacher", "probe")]
    jobs = [*run.trials.rows, *auxiliary_jobs]
    span_seconds = max(job.started + job.seconds for job in jobs) - min(job.started for job in jobs)
    worker_count = len({job.worker for job in jobs})
    return sum(job.seconds for job in jobs) / (worker_count * span_seconds)


def format_speedup(summary: Summary) -> str:
    """Format the delivered model's speed-up, with its 95% interval if the model is a point of the Pareto front."""
    best = summary.best
    if best.speedup is None:
        return "not measured"
    for point in summary.front:
        if point.plan == best.plan and point.speedup == best.speedup and point.spread:
            low, high = point.spread
            return f"{best.speedup:.2f}x ({low:.2f} to {high:.2f})"
    return f"{best.speedup:.2f}x"


def measure_search(flags: list[str], run_directory: Path, training_seconds: float | None) -> dict[str, str]:
    """Run one search with an empty cache, and return its table row.

    Args:
        flags: The flags of `ghostgraft search`, without --out.
        run_directory: The search's --out. Its name is the row's label.
        training_seconds: The wall time of `YOLO.train`, or None if the teacher is a given checkpoint.
    """

    def format_time(seconds: float) -> str:
        ratio = f" ({seconds / training_seconds:.2f}x)" if training_seconds else ""
        return f"{seconds:.0f} s{ratio}"

    command = [*GHOSTGRAFT_COMMAND, "search", *flags, "--out", str(run_directory)]
    wall_seconds, peak_gigabytes = measure_command(command, run_directory.with_suffix(".cache"))
    run_directory.with_suffix(".seconds").write_text(str(wall_seconds))  # for asha.py
    run = open_run(run_directory)
    summary = show(run_directory)
    baseline = summary.baseline
    best = summary.best
    test = summary.test
    teacher_seconds = training_seconds or summary.cost.baseline_seconds
    return {
        "Space": run_directory.name,
        "Teacher's training": f"{teacher_seconds:.0f} s" if teacher_seconds else "none",
        "Wall time": format_time(wall_seconds),
        "Summed time": format_time(summary.cost.search_seconds),
        "Busy": f"{compute_busy_share(run):.0%}",
        "File": f"{summary.deployment.runtime}, {summary.deployment.precision}",
        "Latency": f"{best.latency_ms:.2f} ms",
        "Reference": f"{summary.reference.precision}, {summary.reference.latency_ms:.2f} ms",
        "Over the reference": f"{best.speedup_over_reference:.2f}x",
        "Over fp32": format_speedup(summary),
        "Verdict": f"{summary.verdict}, {len(test.vetoes)} vetoed",
        "Parameters": f"{best.params / baseline.params - 1:+.1%}",
        "Validation mAP50-95": f"{baseline.map50_95:.3f} to {best.map50_95:.3f}",
        "Test mAP50-95": f"{test.baseline.map50_95:.3f} to {test.best.map50_95:.3f}",
        "Test difference": format_map_difference(test.difference, test.interval),
        "FLOPs": f"{best.gflops / baseline.gflops - 1:+.1%}",
        "Trials": str(summary.trials),
        "Scheduling delay": f"{compute_scheduling_delay(run):.3f} s",
        "Worker memory": f"{peak_gigabytes:.1f} GB",
        "Plan": f"`{best.plan}`" if best.plan else "the baseline",
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="yolov5n", help="An architecture to train, or a .pt checkpoint.")
    parser.add_argument("--imgsz", type=int, help="Required with an architecture.")
    parser.add_argument("--epochs", type=int, help="Required with an architecture.")
    parser.add_argument("--spaces", nargs="+", help="Default: full, and with an architecture also ghost.")
    parser.add_argument("--keep", type=Path, help="A new directory in which to keep the runs, each as SPACE/.")
    arguments, search_flags = parser.parse_known_args()
    is_checkpoint = Path(arguments.model).suffix == ".pt"
    if not is_checkpoint and not (arguments.imgsz and arguments.epochs):
        parser.error(f"--imgsz and --epochs are required, because --model {arguments.model} is not a .pt checkpoint")

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(arguments.keep or temporary_directory).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        search_flags += ["--data", str(arguments.data)]
        if is_checkpoint:
            training_seconds = None
            spaces = arguments.spaces or ["full"]
            search_flags += ["--model", arguments.model]
            if arguments.imgsz:
                search_flags += ["--imgsz", str(arguments.imgsz)]
            if arguments.epochs:
                search_flags += ["--epochs", str(arguments.epochs)]
        else:
            training_seconds = train_stock_teacher(
                arguments.data, arguments.model, arguments.imgsz, arguments.epochs, directory
            )
            spaces = arguments.spaces or ["full", "ghost"]
            search_flags += ["--model", str(directory / TEACHER_FILE)]
        print_records(
            measure_search([*search_flags, "--space", space], directory / Path(space).stem, training_seconds)
            for space in spaces
        )


if __name__ == "__main__":
    main()
