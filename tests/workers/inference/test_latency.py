"""The decisions of a latency measurement, on timers that draw from known distributions."""

import numpy as np
import pytest

from ghostgraft.workers.inference.latency import measure_latencies, summarize_timings

STAGES = (8, 16, 32, 64)


class FakeTimer:
    """Takes `milliseconds`, with log-normal noise. A share of its repetitions is interrupted and takes thrice that."""

    def __init__(self, milliseconds, generator, noise=0.02, interrupted_share=0.0):
        self.call_count = 0
        self._draw = lambda: (
            milliseconds / 1000 * generator.lognormal(0, noise) * (3 if generator.random() < interrupted_share else 1)
        )

    def __call__(self, repetition):
        self.call_count += 1
        return self._draw()


def create_timers(*milliseconds, seed=0, **options):
    generator = np.random.default_rng(seed)
    return [FakeTimer(value, generator, **options) for value in milliseconds]


def test_clear_differences_are_decided_in_the_first_stage_and_all_rows_agree():
    timings, repetitions = measure_latencies(create_timers(12, 8, 2), STAGES, reference_index=1)
    assert repetitions == STAGES[0]
    assert [timing.speedup for timing in timings] == pytest.approx([1, 1.5, 6], rel=0.05)
    for timing in timings:
        assert timing.latency_ms * timing.speedup == pytest.approx(timings[0].latency_ms)
        assert timing.latency_ms * timing.speedup_over_reference == pytest.approx(timings[1].latency_ms)
        assert timing.latency_low <= timing.latency_ms <= timing.latency_high


@pytest.mark.parametrize(("milliseconds", "max_latency"), [(8, None), (4, 4)])
def test_only_undecided_timers_are_repeated_up_to_the_limit(milliseconds, max_latency):
    timers = create_timers(12, 8, 2, milliseconds)
    _, repetitions = measure_latencies(timers, STAGES, 1, max_latency)
    assert repetitions == STAGES[-1]
    assert [timer.call_count for timer in timers] == [64, 64, 8, 64]


def test_interruptions_do_not_hide_a_speedup_or_invent_one():
    def count_significant(speedup):
        results = (
            measure_latencies(create_timers(speedup, 1, seed=seed, noise=0.1, interrupted_share=0.2), STAGES)
            for seed in range(40)
        )
        return sum(timings[1].speedup_over_reference_low > 1 for timings, _ in results)

    assert count_significant(1.3) == 40
    assert count_significant(1.0) <= 3


@pytest.mark.parametrize("repetition_count", [6, 16, 64])
def test_interval_covers_the_true_median_ratio(repetition_count):
    samples = np.random.default_rng(0).lognormal(0, 0.3, (300, repetition_count, 2)) * (2, 1)
    timings = [summarize_timings(seconds, 0, 0.95)[1] for seconds in samples]
    assert 0.93 < np.mean([timing.speedup_low <= 2 <= timing.speedup_high for timing in timings]) < 1
