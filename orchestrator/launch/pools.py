"""Connects a run to its Ray cluster, and opens pools of workers on it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from ghostgraft.orchestrator.config.schema import RunConfig
from ghostgraft.orchestrator.launch.preparation import Workload, read_model_specs
from ghostgraft.orchestrator.launch.resource_planner import ResourcePlanner
from ghostgraft.orchestrator.launch.slot_requirements import get_required_slots, get_stored_slot_kind
from ghostgraft.orchestrator.storage.run import Run, SearchRun
from ghostgraft.orchestrator.storage.run_log import RunLog
from ghostgraft.workers.cluster.connection import connect_to_ray, get_live_nodes
from ghostgraft.workers.cluster.demand import is_autoscaled, post_demand
from ghostgraft.workers.cluster.pool import TunePool
from ghostgraft.workers.cluster.resources import Slots
from ghostgraft.workers.context import WorkerSetup
from ghostgraft.workers.jobs import DeploymentSettings
from ghostgraft.workers.worker import create_slot_worker

_NODE_POLL_SECONDS = 1
_MINIMAL_SLOT = Slots(limit=1, cpus=1, gpus=0)


@contextmanager
def connect_to_cluster(
    config: RunConfig, workload: Workload, run_log: RunLog, run: Run | None = None
) -> Iterator[ResourcePlanner]:
    """Connect to Ray, wait for nodes if more may join, and yield a planner for the cluster.

    A stored run waits for its own kind of slot, because nodes come back one by one after a crash. So does any run on
    an autoscaled cluster. Otherwise the first worker node ends the wait, and the planner refuses what it cannot hold.

    Args:
        config: Has the cluster's address and the resource settings.
        workload: Determines how much memory a worker needs.
        run_log: Reports the wait, and ends it if the run is stopped.
        run: The stored run that continues under `config`, or None for a new run.
    """
    slot_kind = get_stored_slot_kind(run) if run else None
    # `device_count` includes GPUs that torch cannot use, for which the planner raises an error with the cause.
    with connect_to_ray(config.address, torch.cuda.device_count()) as nodes_may_join:
        if nodes_may_join:
            required_slots = get_required_slots(config, slot_kind)
            keeps_slots = run is not None and config.gpus_per_trial == run.manifest.config.gpus_per_trial
            awaited_slots = required_slots if keeps_slots or is_autoscaled() else [_MINIMAL_SLOT]
            _wait_for_slots(awaited_slots, required_slots, run_log)
        run_log.report_waiting(None)
        yield ResourcePlanner(config, get_live_nodes(), workload, run_log, slot_kind, nodes_may_join=nodes_may_join)


@dataclass(frozen=True)
class PoolFactory:
    """Opens pools whose workers all have the same models, images and training settings."""

    run: Run
    workload: Workload
    run_log: RunLog
    uses_holdout: bool = False

    def open_pool(self, slots: Slots, thread_count: int) -> TunePool:
        """Return a pool, to be used as a context manager.

        Args:
            slots: The resources of each worker, and the maximum worker count.
            thread_count: Of each worker. It affects the results' last digits, so it may differ from `slots.cpus`.
        """
        return self._create_pool(slots, self._create_setup(thread_count))

    @contextmanager
    def open_search_pools(
        self, planner: ResourcePlanner, worker_slots: Slots
    ) -> Iterator[tuple[TunePool, TunePool | None]]:
        """Yield the pool of workers, and the pool that measures latency, which is None if the workers do that.

        Args:
            planner: Places the latency measurements.
            worker_slots: From `planner.plan_worker_slots`.
        """
        setup = self._create_setup(worker_slots.cpus)
        worker_setup = replace(setup, file_thread_count=planner.choose_file_thread_count(worker_slots))
        with self._create_pool(worker_slots, worker_setup) as worker_pool:
            if not planner.latency_slots:
                yield worker_pool, None
                return
            # Every run takes a worker's slot before its latency slot, so that no two runs can deadlock.
            timing_setup = setup.keep_timing_frames()
            with self._create_pool(planner.latency_slots, timing_setup, worker_pool.wait_for_worker) as latency_pool:
                yield worker_pool, latency_pool

    def _create_setup(self, thread_count: int) -> WorkerSetup:
        manifest = self.run.manifest
        model_spec, *other_model_specs = read_model_specs(manifest)
        return WorkerSetup(
            model_spec=model_spec,
            splits=self.workload.splits,
            batch_size=manifest.batch,
            seed=manifest.config.seed,
            thread_count=thread_count,
            use_gpu=False,  # each pool sets it from its slots
            keep_best=manifest.config.keep == "best",
            other_model_specs=tuple(other_model_specs),
            imgsz=manifest.imgsz,
            smaller_splits={size: self.workload.splits_by_size[size] for size in manifest.reduced_image_sizes},
            hold_out=self.uses_holdout,
            recipe=manifest.recipe,
            max_detections=manifest.max_detections,
            deployment=_get_deployment(self.run),
        )

    def _create_pool(
        self, slots: Slots, setup: WorkerSetup, before_start: Callable[[], None] | None = None
    ) -> TunePool:
        return TunePool(
            partial(create_slot_worker, replace(setup, use_gpu=slots.gpus > 0)),
            slots,
            self.run_log.report_waiting,
            cache_files=setup.cache_files,
            timeout=self.run.manifest.config.trial_timeout,
            before_start=before_start,
        )


def _get_deployment(run: Run) -> DeploymentSettings:
    manifest = run.manifest
    deployment = DeploymentSettings(input_shapes=manifest.input_shapes, metadata={"preprocess": manifest.preprocess})
    if not isinstance(run, SearchRun):
        return deployment
    config = run.delivery_config
    return replace(
        deployment,
        runtime=config.runtime,
        thread_count=config.thread_count,
        benchmark_command=config.benchmark_command,
        confidence=config.confidence,
    )


def _wait_for_slots(awaited_slots: Sequence[Slots], required_slots: Sequence[Slots], run_log: RunLog) -> None:
    """Until there is a node for each of `awaited_slots`, ask the autoscaler for the missing `required_slots`."""
    if not _find_missing_slots(awaited_slots):
        return
    with post_demand(_find_missing_slots(required_slots)):
        while missing_slots := _find_missing_slots(awaited_slots):
            run_log.report_waiting(missing_slots[0].waiting_message)
            time.sleep(_NODE_POLL_SECONDS)


def _find_missing_slots(required_slots: Sequence[Slots]) -> list[Slots]:
    nodes = get_live_nodes()
    return [slots for slots in required_slots if not slots.get_capacity(nodes)]
