"""Measuring the speed of training, for the estimate of a run's duration."""

import statistics
import time

from ghostgraft.workers.training.trainer import Trainer

_MIN_TIMED_STEPS = 2
_MIN_TIMED_SECONDS = 1.0


def measure_step_rate(trainer: Trainer) -> float:
    """Return the steps per second of a new `trainer`, from the median of its first few steps.

    Each call of `run_steps` reads its loss, so a GPU is timed to completion and not only until it has queued the work.
    """
    trainer.run_steps(range(1))  # warm-up
    durations: list[float] = []
    while len(durations) < _MIN_TIMED_STEPS or sum(durations) < _MIN_TIMED_SECONDS:
        step = len(durations) + 1
        start_time = time.perf_counter()
        trainer.run_steps(range(step, step + 1))
        durations.append(time.perf_counter() - start_time)
    return 1 / statistics.median(durations)
