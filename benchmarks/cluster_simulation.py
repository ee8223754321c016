"""A discrete-event simulation of a pool of workers, for scale.py. Jobs are placed by the real `IdleWorkerQueue`."""

import heapq
import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto

from ghostgraft.workers.cluster.idle_queue import IdleWorkerQueue

RESULT_HANDLING_SECONDS = 0.004  # Ray Tune's time for one result, as growth.py measures it
WORKER_RESTART_SECONDS = 5.0
CHECKPOINT_INTERVAL_SECONDS = 5.0


@dataclass(frozen=True)
class FaultModel:
    """The faults of a simulated cluster. By default there are none.

    Attributes:
        straggler_probability: The probability that a worker is slow.
        straggler_slowdown: The factor on a slow worker's job times.
        mean_seconds_to_failure: The mean working time after which a worker dies.
    """

    straggler_probability: float = 0.0
    straggler_slowdown: float = 3.0
    mean_seconds_to_failure: float = math.inf


NO_FAULTS = FaultModel()


@dataclass(frozen=True)
class JobCost:
    """The duration of a job.

    Attributes:
        kind: Jobs of one kind share their warm-up.
        seconds: The duration on a warm worker.
        warm_up_seconds: Added to a worker's first job of this kind, which builds or exports the teacher.
    """

    kind: str
    seconds: float
    warm_up_seconds: float

    def charge_worker(self, warm_kinds: set[str]) -> float:
        """Return the duration on a worker that has run `warm_kinds`, and add this job's kind to that set."""
        seconds = self.seconds if self.kind in warm_kinds else self.seconds + self.warm_up_seconds
        warm_kinds.add(self.kind)
        return seconds


class EventKind(IntEnum):
    WORKER_DIED = auto()
    JOB_ENDED = auto()
    WORKER_IDLE = auto()


@dataclass(frozen=True, order=True)
class Event:
    time: float
    worker: int
    kind: EventKind
    job_seconds: float | None = field(default=None, compare=False)  # of the job that the worker has just completed
    remaining_cost: JobCost | None = field(default=None, compare=False)  # of the job that was lost with the worker


class SimulatedCluster:
    """Workers on a simulated clock. No job dies twice, since that would fail it, and so change the search."""

    def __init__(self, worker_count: int, faults: FaultModel, seed: int = 0) -> None:
        self.now = 0.0
        self._faults = faults
        self._rng = random.Random(seed)
        self._slowdowns = [
            faults.straggler_slowdown if self._rng.random() < faults.straggler_probability else 1
            for _ in range(worker_count)
        ]
        self._warm_kinds: list[set[str]] = [set() for _ in range(worker_count)]
        self._events = [Event(0, worker, EventKind.WORKER_IDLE) for worker in range(worker_count)]
        self._idle_workers: IdleWorkerQueue[int] = IdleWorkerQueue()

    def run_batch(self, costs: Sequence[JobCost], storage_seconds: float) -> None:
        """Advance `now` until every job's result is stored.

        Results pass through Ray Tune one at a time, and then through the job runner one at a time.

        Args:
            costs: The jobs, in the order of submission.
            storage_seconds: The job runner's time for one result.
        """
        self._idle_workers.start_batch(len(costs))
        pending = deque((cost, False) for cost in costs)  # each job, and whether it is a retry
        unfinished_count = len(costs)
        handled_time = self.now
        stored_time = self.now
        while unfinished_count:
            is_event_due = self._events and self._events[0].time <= self.now
            if pending and self._idle_workers and not is_event_due:
                self._start_job(self._idle_workers.pop_worker(), *pending.popleft())
                continue
            event = heapq.heappop(self._events)
            self.now = max(self.now, event.time)
            match event.kind:
                case EventKind.JOB_ENDED:
                    handled_time = max(handled_time, self.now) + RESULT_HANDLING_SECONDS
                    stored_time = max(stored_time, handled_time) + storage_seconds
                    heapq.heappush(self._events, replace(event, time=handled_time, kind=EventKind.WORKER_IDLE))
                case EventKind.WORKER_DIED:
                    pending.appendleft((event.remaining_cost, True))
                    self._warm_kinds[event.worker].clear()
                    restart_time = self.now + WORKER_RESTART_SECONDS
                    heapq.heappush(self._events, Event(restart_time, event.worker, EventKind.WORKER_IDLE))
                case EventKind.WORKER_IDLE:
                    self._idle_workers.add_worker(event.worker, event.job_seconds)
                    if event.job_seconds is not None:
                        unfinished_count -= 1
        self.now = stored_time

    def _start_job(self, worker: int, cost: JobCost, is_retry: bool) -> None:
        slowdown = self._slowdowns[worker]
        seconds = slowdown * cost.charge_worker(self._warm_kinds[worker])
        seconds_to_failure = self._rng.expovariate(1) * self._faults.mean_seconds_to_failure
        if seconds_to_failure < seconds and not is_retry:
            checkpointed_seconds = seconds_to_failure // CHECKPOINT_INTERVAL_SECONDS * CHECKPOINT_INTERVAL_SECONDS
            remaining_cost = replace(cost, seconds=max(cost.seconds - checkpointed_seconds / slowdown, 0))
            event = Event(self.now + seconds_to_failure, worker, EventKind.WORKER_DIED, remaining_cost=remaining_cost)
        else:
            event = Event(self.now + seconds, worker, EventKind.JOB_ENDED, job_seconds=seconds)
        heapq.heappush(self._events, event)
