"""Compare ghostgraft with stock ultralytics and with an earlier checkout, on the GPU if there is one.

    python benchmarks/training_speed.py --baseline ../ghostgraft-0.3.2
    python benchmarks/training_speed.py --only training evaluation --save-teacher teacher.pt
    python benchmarks/training_speed.py --only search --model teacher.pt
    python benchmarks/training_speed.py --model yolov5n --imgsz 64 --images 32 --epochs 1 --steps 8

`make gpu` runs it. The targets are for one GPU and the default model and size. Both sides have the same device, threads
and batch size, and no time includes imports. A training includes reading its images and validating after every epoch.
Keep the machine otherwise idle.
"""

# ruff: noqa: E402
import argparse
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from common import create_parser, format_map_difference, print_table
from stock import copy_as_yolo, create_offline_environment

CONFIG_DIRECTORY = tempfile.TemporaryDirectory()
os.environ.update(create_offline_environment(Path(CONFIG_DIRECTORY.name)))  # ultralytics reads these on import

import stock_train
import torch
from gpu_utilization import sample_utilization
from ultralytics import YOLO, settings
from ultralytics.utils.torch_utils import select_device

import ghostgraft
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import get_max_stride
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.data import read_dataset, write_rings
from ghostgraft.workers.data.pixel_store import Images, Splits, load_splits
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.evaluation import evaluate_model
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.tasks.batches import BatchSampler
from ghostgraft.workers.training.cuda_graph import CAPTURE_VARIABLE
from ghostgraft.workers.training.memory import reuse_freed_memory
from ghostgraft.workers.training.trainer import Trainer

PARTS = ("step", "training", "evaluation", "search")
BATCH_SIZE = 16
EVALUATION_REPETITION_COUNT = 3

type Measurement = tuple[float, float]  # seconds, and validation mAP50-95


def time_call[Value](function: Callable[[], Value]) -> tuple[float, Value]:
    """Return the seconds that `function` takes, and its result."""
    start_time = time.perf_counter()
    value = function()
    return time.perf_counter() - start_time, value


class Benchmark:
    """Both sides' operations on one data set.

    Args:
        data_yaml: A data set in YOLO format.
        model_name: An architecture or a checkpoint, from which trainings start.
        imgsz: The image size.
        work_directory: Receives caches, trainings and the search.
    """

    def __init__(self, data_yaml: Path, model_name: str, imgsz: int, work_directory: Path) -> None:
        self.device = detect_device()
        self._data_yaml = data_yaml
        self._model_name = model_name
        self._imgsz = imgsz
        self._work_directory = work_directory
        self._stock_settings = {
            "data": str(data_yaml),
            "imgsz": imgsz,
            "batch": BATCH_SIZE,
            "project": str(work_directory),
        }
        settings.update(raytune=False)
        select_device(self.device.torch_device.type)  # this sets torch's thread count, for both sides
        reuse_freed_memory()  # as ghostgraft's workers do; here it helps both sides

    def train_with_stock(self, epochs: int, seed: int) -> Path:
        """Return the checkpoint of the best epoch."""
        model = self._load_stock_model(Path(self._model_name))
        stock_train.train_model(model, **self._stock_settings, epochs=epochs, seed=seed)
        return model.trainer.best

    def train_with_ghostgraft(self, epochs: int, seed: int) -> float:
        """Return the best epoch's mAP50-95, since `YOLO.train` keeps its best epoch too."""
        self._use_empty_cache()
        torch.manual_seed(seed)
        model = load_model(self._model_name).with_classes(read_dataset(self._data_yaml).classes).model
        splits = self._load_splits(model)
        steps_per_epoch = math.ceil(len(splits.train) / BATCH_SIZE)
        total_steps = epochs * steps_per_epoch
        sampler = BatchSampler(splits.train, BATCH_SIZE, self.device)
        trainer = Trainer(model, sampler, self.device, total_steps=total_steps, seed=seed)
        evaluate_average = self._create_evaluator(trainer.ema_model, splits.val)
        epoch_maps = []

        def finish_step(step: int) -> None:
            if (step + 1) % steps_per_epoch == 0:
                epoch_maps.append(evaluate_average())

        trainer.run_steps(range(total_steps), finish_step)
        return max(epoch_maps)

    def create_stock_evaluator(self, checkpoint: Path) -> Callable[[], float]:
        model = self._load_stock_model(checkpoint)
        return lambda: model.val(**self._stock_settings, plots=False).box.map

    def create_ghostgraft_evaluator(self, checkpoint: Path) -> Callable[[], float]:
        """The evaluator holds the loaded model and the decoded images, as a warm worker does."""
        model = load_model(str(checkpoint)).model
        return self._create_evaluator(model, self._load_splits(model).val)

    def measure_step(self, step_count: int, environment: dict[str, str], *, count: bool) -> dict[str, Any]:
        """Run distillation_step.py with the further variables `environment`, and return its result."""
        script = Path(__file__).with_name("distillation_step.py")
        options = [f"--imgsz={self._imgsz}", f"--steps={step_count}", *(["--count"] if count else [])]
        command = [sys.executable, str(script), str(self._data_yaml), self._model_name, *options]
        output = subprocess.check_output(command, env=os.environ | environment, text=True)
        return json.loads(output.splitlines()[-1])

    def run_search(self, checkpoint: Path) -> Summary:
        self._use_empty_cache()
        torch.cuda.empty_cache()  # the search's workers are sized for the whole GPU
        return ghostgraft.search(
            data=self._data_yaml,
            model=checkpoint,
            imgsz=self._imgsz,
            out=self._work_directory / "search",
            min_baseline_map50=0,  # a short training may detect nothing
        )

    def _use_empty_cache(self) -> None:
        os.environ["GHOSTGRAFT_CACHE"] = tempfile.mkdtemp(dir=self._work_directory)

    def _load_stock_model(self, model_path: Path) -> YOLO:
        if model_path.suffix == ".pt":
            # A copy has another name, since ultralytics would replace yolov5n.pt with yolov5nu.pt.
            return YOLO(shutil.copy(model_path, self._work_directory / "checkpoint.pt"))
        return YOLO(model_path.with_suffix(".yaml"))

    def _load_splits(self, model: DetectionModel) -> Splits:
        return load_splits(read_dataset(self._data_yaml), self._imgsz, get_max_stride(model))

    def _create_evaluator(self, model: DetectionModel, images: Images) -> Callable[[], float]:
        read_pixels = self.device.create_image_reader(images)

        def compute_map() -> float:
            matches = evaluate_model(model, images, TorchRuntime(self.device), BATCH_SIZE, read_pixels=read_pixels)
            matches.compute_precision_recall()  # `YOLO.val` computes these too
            _, map50_95 = matches.compute_map()
            return map50_95

        return compute_map


def report_step(benchmark: Benchmark, step_count: int, baseline_directory: Path | None) -> None:
    """Each variant has its own process. The speed-up is over the first row."""
    variants = {"This checkout, eager": {CAPTURE_VARIABLE: "0"}}
    if baseline_directory:
        variants = {"Baseline checkout": {"PYTHONPATH": str(baseline_directory.resolve() / "src")}} | variants
    results = {name: benchmark.measure_step(step_count, variables, count=True) for name, variables in variants.items()}
    if benchmark.device.is_cuda and os.environ[CAPTURE_VARIABLE] == "1":
        result = benchmark.measure_step(step_count, {}, count=False)
        results[f"This checkout, {result['log'].count('captured CUDA graph')} CUDA graphs"] = result
    first_seconds = next(iter(results.values()))["step_seconds"]
    rows = [
        [
            name,
            f"{1000 * result['step_seconds']:.1f} ms",
            f"{first_seconds / result['step_seconds']:.2f}x",
            f"{result['job_seconds']:.2f} s",
            result.get("operator_count", ""),
            result.get("synchronization_count", ""),
        ]
        for name, result in results.items()
    ]
    header = ["Distillation", "Step", "Speed-up (target 3x)", f"Job of {step_count} steps", "Operators", "Host reads"]
    print_table(header, rows)


def print_comparison(title: str, target: int, stock: Sequence[Measurement], ours: Sequence[Measurement]) -> None:
    def format_map_range(measurements: Sequence[Measurement]) -> str:
        values = [map50_95 for _, map50_95 in measurements]
        return f"{min(values):.3f} to {max(values):.3f}"

    stock_seconds = statistics.median(seconds for seconds, _ in stock)
    our_seconds = statistics.median(seconds for seconds, _ in ours)
    rows = [
        ["Median time", f"{stock_seconds:.2f} s", f"{our_seconds:.2f} s", f"{stock_seconds / our_seconds:.2f}x"],
        ["mAP50-95", format_map_range(stock), format_map_range(ours), ""],
    ]
    print_table([title, "ultralytics", "ghostgraft", f"Speed-up (target {target}x)"], rows)


def report_training(benchmark: Benchmark, epochs: int, seed_count: int) -> tuple[Path, float]:
    """Print the comparison, and return the checkpoint and the seconds of the last `YOLO.train`."""
    stock = []
    ours = []
    for seed in range(seed_count):
        seconds, checkpoint = time_call(partial(benchmark.train_with_stock, epochs, seed))
        evaluator = benchmark.create_ghostgraft_evaluator(checkpoint)
        stock.append((seconds, evaluator()))
        ours.append(time_call(partial(benchmark.train_with_ghostgraft, epochs, seed)))
    print_comparison("Training", 3, stock, ours)
    return checkpoint, seconds


def report_evaluation(benchmark: Benchmark, checkpoint: Path) -> None:
    stock_evaluator = benchmark.create_stock_evaluator(checkpoint)
    our_evaluator = benchmark.create_ghostgraft_evaluator(checkpoint)
    stock = []
    ours = []
    for _ in range(1 + EVALUATION_REPETITION_COUNT):
        stock.append(time_call(stock_evaluator))
        ours.append(time_call(our_evaluator))
    print_comparison("Evaluation", 5, stock[1:], ours[1:])  # the first repetition is a warm-up


def report_search(benchmark: Benchmark, checkpoint: Path, training_seconds: float | None, timeout: int) -> None:
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # the search then stops as it does on Ctrl-C
    signal.alarm(timeout)
    start_time = time.perf_counter()
    with sample_utilization() as utilizations:
        try:
            summary = benchmark.run_search(checkpoint)
            test = format_map_difference(summary.test.difference, summary.test.interval)
            outcome = [f"{summary.best.speedup or 1:.2f}x", test]
        except KeyboardInterrupt:
            outcome = ["interrupted before it finished", ""]
        finally:
            signal.alarm(0)
    seconds = time.perf_counter() - start_time
    ratio = f"{seconds / training_seconds:.2f}" if training_seconds else ""
    busy_share = f"{statistics.mean(utilizations):.0%}" if utilizations else ""
    header = ["A default search", "Trainings (target 0.5)", "GPU busy (target 80%)", "Speed-up", "Test difference"]
    print_table(header, [[f"{seconds:.0f} s", ratio, busy_share, *outcome]])


def prepare_data(arguments: argparse.Namespace, output_directory: Path) -> Path:
    """Copy --data or generate synthetic rings, and return the data.yaml."""
    if arguments.data:
        return copy_as_yolo(arguments.data, output_directory)
    held_out_count = math.ceil(arguments.images / 5)
    return write_rings(
        output_directory, train=arguments.images, val=held_out_count, test=held_out_count, size=arguments.imgsz, seed=0
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--data", type=Path, help="Default: synthetic rings.")
    parser.add_argument("--images", type=int, default=640, help="The number of synthetic training images.")
    parser.add_argument("--model", default="yolov5s", help="An architecture, or a .pt that was trained on the data.")
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=200, help="Of the distillation job that is timed.")
    parser.add_argument("--baseline", type=Path, help="A checkout of 0.3.2, whose distillation step is timed too.")
    parser.add_argument("--search-timeout", type=int, default=200, help="In seconds; 0 for none.")
    parser.add_argument("--save-teacher", type=Path, help="Keep the checkpoint of `YOLO.train` here, for --model.")
    parser.add_argument("--no-graphs", action="store_true", help="Do not capture steps as CUDA graphs.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    checkpoint = Path(arguments.model)
    if {"evaluation", "search"} & {*arguments.only} and "training" not in arguments.only and not checkpoint.is_file():
        parser.error(f"--model {checkpoint} must be a trained .pt file, because --only leaves out training")
    if arguments.baseline and not (arguments.baseline / "src" / "ghostgraft").is_dir():
        parser.error(f"--baseline {arguments.baseline} has no src/ghostgraft")
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    os.environ[CAPTURE_VARIABLE] = "0" if arguments.no_graphs else "1"

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        os.environ["GHOSTGRAFT_CACHE"] = str(directory / "cache")
        benchmark = Benchmark(prepare_data(arguments, directory / "data"), arguments.model, arguments.imgsz, directory)
        print(f"{checkpoint.name} at {arguments.imgsz} px, on {benchmark.device}\n")
        if "step" in arguments.only:
            report_step(benchmark, arguments.steps, arguments.baseline)
        training_seconds = None
        if "training" in arguments.only:
            checkpoint, training_seconds = report_training(benchmark, arguments.epochs, arguments.seeds)
            if arguments.save_teacher:
                shutil.copyfile(checkpoint, arguments.save_teacher)
        if "evaluation" in arguments.only:
            report_evaluation(benchmark, checkpoint)
        if "search" in arguments.only:
            report_search(benchmark, checkpoint, training_seconds, arguments.search_timeout)


if __name__ == "__main__":
    main()
