"""Compare the default search with other ways to get a faster model, at equal latency and with equal compute.

    python benchmarks/alternatives.py bccd DIRECTORY --imgsz 160 --epochs 100

Each step stores its result in DIRECTORY, and is skipped if that exists. `--steps` runs only some. `teacher`, `search`,
`match` and `score` measure wall time, and need an idle machine. The alternatives count CPU time, so several can run at
once. Other flags are passed on to `ghostgraft search`.
"""

import argparse
import math
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from alternative_methods import METHODS, Method
from common import GHOSTGRAFT_COMMAND, create_parser, format_map_difference, print_records
from experiment import BATCH_SIZE, Entry, Experiment
from stock import train_stock_teacher

from ghostgraft import show
from ghostgraft.orchestrator.inference.models import restore_model
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.workers.inference.evaluation import evaluate_model
from ghostgraft.workers.inference.latency import measure_latencies
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.inference.timers import create_timers
from ghostgraft.workers.jobs import DEFAULT_CONFIDENCE
from ghostgraft.workers.tasks.accuracy_comparison import compare_accuracy
from ghostgraft.workers.training.memory import reuse_freed_memory

STEPS = ["teacher", "search", "match", *METHODS, "score"]
TITLES = {"teacher": "The teacher", "search": "ghostgraft"} | {name: method.title for name, method in METHODS.items()}
MATCH_REPETITION_COUNT = 9
SCORE_REPETITION_COUNT = 60


def train_teacher(experiment: Experiment, uses_own_trainer: bool) -> dict[str, float]:
    """Write the teacher's checkpoint, and return its wall time, or its CPU time with ghostgraft's trainer."""
    if not uses_own_trainer:
        seconds = train_stock_teacher(
            experiment.data_path, experiment.model_name, experiment.imgsz, experiment.epochs, experiment.directory
        )
        return {"seconds": seconds}
    start_time = time.process_time()
    untrained = Entry(experiment.build_model(experiment.model_name), experiment.imgsz)
    model = experiment.train_entry(untrained, experiment.training_steps).model
    del model.own_block
    train_args = {"imgsz": experiment.imgsz, "epochs": experiment.epochs}
    torch.save({"model": model.half(), "train_args": train_args}, experiment.teacher_path)
    return {"seconds": time.process_time() - start_time}


def run_search(experiment: Experiment, flags: list[str]) -> dict[str, float]:
    """Start or resume the search, and return its wall time and its summed time."""
    run_directory = experiment.run_directory
    if run_directory.exists():
        arguments = ["resume", run_directory]
    else:
        arguments = ["search", "--data", experiment.data_path, "--model", experiment.teacher_path, *flags]
        arguments += ["--out", run_directory]
    start_time = time.perf_counter()
    subprocess.run([*GHOSTGRAFT_COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return {"wall": time.perf_counter() - start_time, "seconds": show(run_directory).cost.search_seconds}


def load_delivered_entry(experiment: Experiment) -> Entry:
    run = open_run(experiment.run_directory)
    trial = get_best_trial(run)
    return Entry(restore_model(run, trial), run.get_imgsz(trial), trial.plan)


def match_latencies(experiment: Experiment) -> dict[str, float]:
    """Return each method's setting whose latency is nearest to the delivered model's, or 0 if it has no settings."""
    delivered = experiment.create_workload(load_delivered_entry(experiment))

    def measure_log_ratio(method: Method, setting: float) -> float:
        workload = experiment.create_workload(method.build_calibrated_entry(experiment, setting))
        timers = create_timers([delivered, workload], is_single_threaded=True)
        (_, result), _ = measure_latencies(timers, [MATCH_REPETITION_COUNT])
        return abs(math.log(result.speedup))

    return {
        name: min(method.list_settings(experiment), key=partial(measure_log_ratio, method), default=0)
        for name, method in METHODS.items()
    }


def run_method(experiment: Experiment, name: str) -> dict[str, float]:
    """Store the method's model, and return its CPU time."""
    start_time = time.process_time()
    entry = METHODS[name].produce_entry(experiment, experiment.read_result("match")[name])
    experiment.save_entry(name, entry)
    return {"seconds": time.process_time() - start_time}


def score_entries(experiment: Experiment) -> list[dict[str, Any]]:
    """Measure every finished model's latency and test accuracy. No other step but the search reads the test split."""
    entries = {"teacher": Entry(experiment.teacher, experiment.imgsz), "search": load_delivered_entry(experiment)}
    entries |= {name: experiment.load_entry(name) for name in METHODS if experiment.has_result(name)}
    workloads = [experiment.create_workload(entry) for entry in entries.values()]
    latencies, _ = measure_latencies(create_timers(workloads, is_single_threaded=True), [SCORE_REPETITION_COUNT])
    runtime = TorchRuntime(experiment.device)
    matches = {
        name: evaluate_model(entry.model, experiment.load_splits(entry.imgsz).test, runtime, BATCH_SIZE)
        for name, entry in entries.items()
    }
    return [
        {
            **vars(latency),
            "name": TITLES[name],
            "setting": entry.description,
            "params": sum(parameter.numel() for parameter in entry.model.parameters()),
            "seconds": experiment.read_result(name)["seconds"],
            "map50_95": matches[name].compute_map()[1],
            "interval": compare_accuracy(matches["teacher"], matches[name], DEFAULT_CONFIDENCE, 0).map50_95.interval,
        }
        for (name, entry), latency in zip(entries.items(), latencies, strict=True)
    ]


def format_score(score: dict[str, Any], teacher: dict[str, Any]) -> dict[str, str]:
    return {
        "Method": score["name"],
        "Setting": score["setting"],
        "CPU seconds": f"{score['seconds']:.0f}",
        "Speed-up": f"{score['speedup']:.2f}x ({score['speedup_low']:.2f} to {score['speedup_high']:.2f})",
        "Parameters": f"{score['params'] / teacher['params'] - 1:+.0%}",
        "Test mAP50-95": f"{score['map50_95']:.3f}",
        "Test difference": format_map_difference(score["map50_95"] - teacher["map50_95"], score["interval"]),
    }


def run_step(experiment: Experiment, step: str, arguments: argparse.Namespace, search_flags: list[str]) -> object:
    match step:
        case "teacher":
            return train_teacher(experiment, arguments.own_trainer)
        case "search":
            return run_search(experiment, search_flags)
        case "match":
            return match_latencies(experiment)
        case "score":
            return score_entries(experiment)
        case _:
            return run_method(experiment, step)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="yolov5n", help="The alternatives need yolov5n.")
    parser.add_argument("--imgsz", type=int, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--own-trainer", action="store_true", help="Train the teacher without YOLO.train.")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    arguments, search_flags = parser.parse_known_args()
    torch.set_num_threads(1)
    reuse_freed_memory()  # as ghostgraft's workers do
    directory = arguments.directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    experiment = Experiment(arguments.data, directory, arguments.model, arguments.imgsz, arguments.epochs)
    for step in arguments.steps:
        if step == "score" or not experiment.has_result(step):
            experiment.write_result(step, run_step(experiment, step, arguments, search_flags))
    if "score" in arguments.steps:
        scores = experiment.read_result("score")
        print_records(format_score(score, teacher=scores[0]) for score in scores)


if __name__ == "__main__":
    main()
