"""Compare training time and accuracy with and without ring preprocessing. Prints a table of docs/papers.md.

    python benchmarks/ring_preprocessing.py

Each synthetic ring's square spans two thirds of its image's side, at a random position. So preprocessing either shows
it larger at the same image size, or equally large at two thirds of that size. Each training has one core, and the three
variants alternate.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import create_parser, print_table
from PIL import Image

from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.context import WorkerSetup
from ghostgraft.workers.data import apply_preprocessing, read_dataset, write_rings
from ghostgraft.workers.data.pixel_store import load_splits
from ghostgraft.workers.jobs import EvaluateTest, Preprocess, Train
from ghostgraft.workers.worker import Worker

RING_SIDE = 192
IMAGE_SIDE = 288
BATCH_SIZE = 16
STRIDE = 32


def write_padded_rings(directory: Path, train_count: int, test_count: int) -> Path:
    """Write rings that are padded to `IMAGE_SIDE` with random margins, and return the data.yaml."""
    data_yaml = write_rings(directory, train=train_count, val=16, test=test_count, size=RING_SIDE, seed=0)
    rng = np.random.default_rng(0)
    total_margin = IMAGE_SIDE - RING_SIDE
    for image_path in sorted(directory.glob("images/*/*.jpg")):
        pixels = np.asarray(Image.open(image_path))
        left, top = rng.integers(total_margin, size=2)
        margins = ((top, total_margin - top), (left, total_margin - left), (0, 0))
        padded = np.pad(pixels, margins, "linear_ramp", end_values=pixels[0].mean())
        Image.fromarray(padded).save(image_path, quality=92)
        label_path = directory / "labels" / image_path.parent.name / f"{image_path.stem}.txt"
        labels = np.loadtxt(label_path, ndmin=2)
        labels[:, 1:] = (labels[:, 1:] * RING_SIDE + [left, top, 0, 0]) / IMAGE_SIDE
        np.savetxt(label_path, labels, fmt="%g")
    return data_yaml


def measure_training(
    data_yaml: Path, model_name: str, steps: int, preprocess: Preprocess, imgsz: int, seed: int
) -> tuple[float, float, float, float]:
    """Return the seconds to load the images, the seconds to train, and the test mAP50 and mAP50-95."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["GHOSTGRAFT_CACHE"] = cache_directory
        start_time = time.perf_counter()
        dataset = apply_preprocessing(read_dataset(data_yaml), preprocess)
        splits = load_splits(dataset, imgsz, STRIDE)
        loading_seconds = time.perf_counter() - start_time
        model_spec = load_model(model_name).with_classes(dataset.classes).spec
        worker = Worker(WorkerSetup(model_spec, splits, BATCH_SIZE, seed, thread_count=1, use_gpu=True))
        training = worker(Train(name="", plan=Plan(), steps=steps, completed_steps=0, total_steps=steps, seed=seed), [])
        assert training.artifact, training.error
        test = worker(EvaluateTest(name="", plan=Plan()), [training.artifact])
        return loading_seconds, training.seconds, test.map50, test.map50_95


def format_mean_and_deviation(values: np.ndarray, digits: int = 1) -> str:
    mean = f"{values.mean():.{digits}f}"
    return f"{mean} ±{statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--model", default="yolov5n-classic")
    parser.add_argument("--imgsz", type=int, default=96, help="A multiple of 96.")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--images", type=int, nargs=2, default=[240, 100], metavar=("TRAIN", "TEST"))
    arguments = parser.parse_args()
    cropped_imgsz = arguments.imgsz * RING_SIDE // IMAGE_SIDE
    variants = [("none", arguments.imgsz), ("ring", arguments.imgsz), ("ring", cropped_imgsz)]
    cases = [(preprocess, imgsz, seed) for seed in range(arguments.seeds) for preprocess, imgsz in variants]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, context.Pool(arguments.workers) as pool:
        data_yaml = write_padded_rings(Path(directory), *arguments.images)
        measure_case = partial(measure_training, data_yaml, arguments.model, arguments.steps)
        results = np.array(pool.starmap(measure_case, cases, chunksize=1))
    results = results.reshape(arguments.seeds, len(variants), -1).transpose(1, 2, 0)  # variant, metric, seed
    unprocessed_seconds = results[0, 1]
    rows = []
    for variant, (loading_seconds, training_seconds, map50, map50_95) in zip(variants, results, strict=True):
        cells = [
            format_mean_and_deviation(loading_seconds),
            format_mean_and_deviation(training_seconds),
            format_mean_and_deviation(training_seconds / unprocessed_seconds, digits=2),
            format_mean_and_deviation(100 * map50),
            format_mean_and_deviation(100 * map50_95),
        ]
        rows.append([*variant, *cells])
    print_table(["Preprocessing", "Image size", "Loading, s", "Training, s", "Ratio", "mAP50", "mAP50-95"], rows)


if __name__ == "__main__":
    main()
