"""Check the accuracy rules by simulation on the recorded matches of real models. Prints the share that is delivered.

    python benchmarks/acceptance.py DATA TEACHER.pt STUDENT.pt STUDENT.pt STUDENT.pt

The students supply the noise: how a distilled model differs from its teacher on each image. Their true drop is then
set by the simulation. Only the validation split is read, and the simulated splits are of its size.
"""

import sys
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from common import TESTS_DIRECTORY, create_parser, print_records

sys.path.append(str(TESTS_DIRECTORY))
from acceptance_simulation import CONFIDENCE, compare_on_splits, compute_delivery_rates, create_population

from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.data import read_dataset
from ghostgraft.workers.data.pixel_store import load_splits
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.evaluation import evaluate_network
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.inference.score_calibration import calibrate_scores, detect_calibration_objects
from ghostgraft.workers.tasks.accuracy_comparison import AccuracyComparison
from ghostgraft.workers.tasks.metrics import Matches
from ghostgraft.workers.tasks.registry import get_task

BATCH_SIZE = 16
RESAMPLE_COUNT = 50  # fewer than in a search; noisier standard errors only make the rules less exact


def record_matches(data_path: Path, teacher_path: str, student_paths: list[str]) -> list[Matches]:
    """Return the validation matches of the teacher, and of each student after its scores are calibrated."""
    teacher = load_model(teacher_path)
    classes = teacher.spec.classes
    dataset = read_dataset(data_path)
    dataset = dataset.map_classes(classes, {name: classes.index(name) for name in dataset.classes})
    images = load_splits(dataset, teacher.imgsz, int(teacher.model.stride.max())).val
    runtime = TorchRuntime(detect_device())

    def evaluate_model(model) -> Matches:
        network = runtime.load_model(model)
        return evaluate_network(
            lambda pixels: network(runtime.prepare_input(pixels)),
            get_task(model),
            images,
            len(classes),
            batch_size=BATCH_SIZE,
        )

    teacher_detections = detect_calibration_objects(teacher.model, images, runtime, BATCH_SIZE, CONFIDENCE)
    students = [load_model(path).model for path in student_paths]
    for student in students:
        calibrate_scores(student, teacher_detections, images, runtime, BATCH_SIZE, CONFIDENCE)
    return [evaluate_model(model) for model in (teacher.model, *students)]


def simulate_rules(
    teacher: Matches, students: list[Matches], max_drops: list[float], split_count: int
) -> Iterator[dict[str, object]]:
    """Yield a table row for a lossless model and for one at twice the budget, for each of `max_drops`."""

    @cache
    def compare_students(true_drop: float) -> list[list[AccuracyComparison]]:
        populations = [create_population(teacher, student, true_drop, seed) for seed, student in enumerate(students)]
        return compare_on_splits(populations, len(teacher.objects), split_count, RESAMPLE_COUNT)

    for max_drop, ratio in product(max_drops, (0, 2)):
        comparisons = compare_students(ratio * max_drop)
        rates = compute_delivery_rates(comparisons, max_drop)
        yield {
            "max_drop": max_drop,
            "True drop": ratio * max_drop,
            "Standard error": f"{np.mean([item.map50_95.drop_error for row in comparisons for item in row]):.2f}",
            "One student": f"{rates.single:.1%}",
            f"Best of {len(students)}": f"{rates.ranked:.1%}",
            f"Any in a chain of {len(students)}": f"{rates.chain:.1%}",
        }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("teacher")
    parser.add_argument("students", nargs="+")
    parser.add_argument("--max-drop", type=float, nargs="+", default=[1.0])
    parser.add_argument("--splits", type=int, default=200, help="the number of simulated splits")
    arguments = parser.parse_args()
    teacher, *students = record_matches(arguments.data, arguments.teacher, arguments.students)
    print_records(simulate_rules(teacher, students, arguments.max_drop, arguments.splits))


if __name__ == "__main__":
    main()
