"""Deciding from repeated timings which models are faster, with confidence intervals for the medians."""

import math
import time
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ghostgraft.workers.inference.timers import Timer
from ghostgraft.workers.jobs import FileTiming

_REPORTED_LEVEL = 0.95
# The intervals are inspected several times, and each inspection is a chance to stop on noise.
_STOPPING_LEVEL = 0.99
_MAX_SECONDS = 20.0  # after which no further stage of repetitions is started


def measure_latencies(
    timers: Sequence[Timer], stages: Sequence[int], reference_index: int = 0, max_latency: float | None = None
) -> tuple[list[FileTiming], int]:
    """Run timers in alternation, so that other load on the machine affects them equally.

    Args:
        timers: The first is the baseline of the speed-ups.
        stages: Increasing totals of repetitions. Each further stage repeats the baseline, the reference, and the timers
            that are undecided: those whose interval has the reference's latency, or `max_latency`, inside it.
        reference_index: The timer that the others are to be told apart from.
        max_latency: In milliseconds.

    Returns:
        The timing of each timer, and the largest number of repetitions.
    """
    seconds = np.empty((0, len(timers)))  # repetitions, timers; NaN for a timer that was already decided
    undecided_indices = set(range(len(timers)))
    deadline = time.perf_counter() + _MAX_SECONDS
    for repetition_count in stages:
        active_indices = sorted(undecided_indices | {0, reference_index})
        for repetition in range(len(seconds), repetition_count):
            row = np.full(len(timers), np.nan)
            # A steady drift in the machine's speed cancels between the two orders.
            for index in reversed(active_indices) if repetition % 2 else active_indices:
                row[index] = timers[index](repetition)
            seconds = np.vstack([seconds, row])
        undecided_indices = {
            index
            for index, timing in enumerate(summarize_timings(seconds, reference_index, _STOPPING_LEVEL))
            if (
                index != reference_index
                and timing.speedup_over_reference_low <= 1 <= timing.speedup_over_reference_high
            )
            or (max_latency is not None and timing.latency_low <= max_latency <= timing.latency_high)
        }
        if not undecided_indices or time.perf_counter() > deadline:
            break
    return summarize_timings(seconds, reference_index, _REPORTED_LEVEL), len(seconds)


def summarize_timings(seconds: np.ndarray, reference_index: int, level: float) -> list[FileTiming]:
    """Return the timing of each column of `seconds`, whose rows are repetitions and whose first column is the baseline.

    A ratio within one repetition is steadier than a latency. So the baseline's latency and each column's median ratio
    give all other figures, which therefore agree with each other.

    Args:
        seconds: NaN where a column was not timed.
        reference_index: The column of the reference.
        level: The confidence level of the intervals.
    """
    baseline_ms = 1000 * np.median(seconds[:, 0])
    speedups = np.nanmedian(seconds[:, :1] / seconds, axis=0)
    timings = []
    for column, speedup in zip(seconds.T, speedups, strict=True):
        latency_ms = baseline_ms / speedup
        speedup_over_reference = speedup / speedups[reference_index]
        latency_low, latency_high = _compute_interval(1000 * column, latency_ms, level)
        speedup_low, speedup_high = _compute_interval(seconds[:, 0] / column, speedup, level)
        over_reference = _compute_interval(seconds[:, reference_index] / column, speedup_over_reference, level)
        timings.append(
            FileTiming(
                latency_ms=latency_ms,
                latency_low=latency_low,
                latency_high=latency_high,
                speedup=speedup,
                speedup_low=speedup_low,
                speedup_high=speedup_high,
                speedup_over_reference=speedup_over_reference,
                speedup_over_reference_low=over_reference[0],
                speedup_over_reference_high=over_reference[1],
            )
        )
    return timings


def _compute_interval(samples: np.ndarray, estimate: float, level: float) -> tuple[float, float]:
    """Return the distribution-free interval for the median of `samples`, widened to hold `estimate`.

    Its ends are order statistics. With too few samples for `level`, they are the minimum and the maximum.
    """
    values = np.sort(samples[~np.isnan(samples)])
    count = len(values)
    tail_probabilities = accumulate(math.comb(count, below) / 2**count for below in range(count))
    rank = max(sum(probability <= (1 - level) / 2 for probability in tail_probabilities) - 1, 0)
    return min(values[rank], estimate), max(values[-1 - rank], estimate)
