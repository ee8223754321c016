"""Time a distillation step of the ghostgraft that Python imports, and count its operators. Print the result as JSON.

training_speed.py runs it for this checkout and for one of 0.3.2, whose modules have other names.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from common import create_parser
from torch.utils._python_dispatch import TorchDispatchMode

from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.data import read_dataset
from ghostgraft.workers.worker import Worker

BATCH_SIZE = 16
# Layers 2 to 9 at half width. All but the first two layers then train, against the teacher and the labels.
DEFAULT_PLAN = ",".join(f"{layer}=w50" for layer in range(2, 10))
SYNCHRONIZING_OPERATORS = ("_local_scalar_dense", "nonzero")
COUNTED_STEPS = 8

type JobRunner = Callable[[int, int], str]  # from a step count and a seed to the job's log


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that compute, and not those that return a view."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operator.is_view:
            self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **kwargs or {})


def create_job_runner(data: Path, model_name: str, imgsz: int, plan: Plan) -> JobRunner:
    """Return a function that runs a distillation job with the plan."""
    dataset = read_dataset(data)
    if find_spec("ghostgraft.workers.context"):
        from ghostgraft.search_spaces.model.loader import load_model
        from ghostgraft.workers.context import WorkerSetup
        from ghostgraft.workers.data.pixel_store import load_splits
        from ghostgraft.workers.jobs import Distill
        from ghostgraft.workers.weights import serialize_weights

        loaded = load_model(model_name).with_classes(dataset.classes)
        create_setup = partial(WorkerSetup, loaded.spec)
    else:
        from ghostgraft.search_spaces.sources import open_model
        from ghostgraft.workers.images import load_splits
        from ghostgraft.workers.jobs import Repair as Distill
        from ghostgraft.workers.weights import pack as serialize_weights
        from ghostgraft.workers.worker import Setup

        loaded = open_model(model_name).with_classes(dataset.classes)
        create_setup = partial(Setup, loaded.blueprint)
    splits = load_splits(dataset, imgsz, loaded.model.deepest_stride)
    # A job ends with a validation, which is not to be timed.
    val = replace(splits.val, pixels=splits.val.pixels[:2], boxes=splits.val.boxes[:2], classes=splits.val.classes[:2])
    worker = Worker(create_setup(replace(splits, val=val), BATCH_SIZE, 0, torch.get_num_threads(), True, imgsz=imgsz))
    teacher_file = serialize_weights(loaded.model.state_dict())

    def run_job(step_count: int, seed: int) -> str:
        job = Distill(name="step", plan=plan, weights=(Path("teacher"),), steps=step_count, seed=seed)
        result = worker(job, [teacher_file])
        if result.error:
            raise RuntimeError(result.error)
        return result.log

    return run_job


def count_operators(run_job: JobRunner, step_count: int) -> Counter[str]:
    run_job(1, 1)  # another seed, so that the counted job finds none of the teacher's outputs cached
    with OperatorCounter() as counter:
        run_job(step_count, 0)
    return counter.counts


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", help="An architecture or a checkpoint.")
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--plan", type=Plan.parse, default=DEFAULT_PLAN, help="A plan that only prunes.")
    parser.add_argument("--steps", type=int, default=200, help="Of the long job. The short job has a quarter of them.")
    parser.add_argument("--count", action="store_true", help="Also count the operators of a step.")
    arguments = parser.parse_args()
    run_job = create_job_runner(arguments.data, arguments.model, arguments.imgsz, arguments.plan)
    read_clock = time.perf_counter if torch.cuda.is_available() or torch.get_num_threads() > 1 else time.process_time

    # The difference between two jobs leaves out what they share: building the student, capture and validation.
    # The first job also fills the caches of the worker and of the libraries.
    short_steps = max(arguments.steps // 4, 1)
    run_job(min(short_steps, 4), 0)
    start_time = read_clock()
    run_job(short_steps, 1)
    short_end_time = read_clock()
    log = run_job(arguments.steps, 2)
    long_seconds = read_clock() - short_end_time
    result: dict[str, object] = {
        "step_seconds": (long_seconds - (short_end_time - start_time)) / (arguments.steps - short_steps),
        "job_seconds": long_seconds,
        "log": log,
    }
    if arguments.count:
        counts = count_operators(run_job, 1 + COUNTED_STEPS)
        counts.subtract(count_operators(run_job, 1))
        result["operator_count"] = round(counts.total() / COUNTED_STEPS)
        result["synchronization_count"] = round(sum(counts[name] for name in SYNCHRONIZING_OPERATORS) / COUNTED_STEPS)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
