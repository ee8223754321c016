"""Fits a run to its cluster: the batch size, and the resources of the workers, the teacher and latency measurement."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.schema import DEFAULT_BATCH, RunConfig, SearchConfig
from ghostgraft.orchestrator.launch.preparation import Workload
from ghostgraft.orchestrator.launch.slot_requirements import LatencyPlacement, get_worker_gpus
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.storage.manifest import SlotKind
from ghostgraft.workers.cluster.cuda_check import CPU_FALLBACK_ADVICE
from ghostgraft.workers.cluster.gpu_memory import get_min_gpu_memory
from ghostgraft.workers.cluster.resources import (
    TARGET_WORKER_COUNT,
    Node,
    Slots,
    fit_slots,
    get_target_slots,
    reserve_memory,
    reserve_spare_cpus,
    share_gpus,
)
from ghostgraft.workers.device import can_hold_images
from ghostgraft.workers.training.memory import MemoryFootprint
from ghostgraft.workers.training.teacher_outputs import MAX_CACHED_BYTES

_MAX_THREAD_COUNT = 8  # a small network gains little from more threads


class ResourcePlanner:
    """Chooses the resources that the user has not set.

    Args:
        config: Its resource settings override the estimates.
        nodes: The cluster's live nodes.
        workload: Determines how much memory a worker needs.
        watcher: Is told of each choice that the user might not expect.
        slot_kind: Where a stored run trains. Only `gpus_per_trial` overrides it.
        nodes_may_join: Whether to ask the autoscaler for more workers than `nodes` hold.

    Attributes:
        latency_slots: The slot that measures latency: on the target machine, or on the spare CPUs of a GPU cluster.
            None if the workers measure it between their other jobs.

    Raises:
        InputError: The run needs resources that no node has, or a GPU that torch cannot use.
    """

    def __init__(
        self,
        config: RunConfig,
        nodes: Sequence[Node],
        workload: Workload,
        watcher: Watcher,
        slot_kind: SlotKind | None = None,
        *,
        nodes_may_join: bool = False,
    ) -> None:
        self.nodes = nodes
        self._config = config
        self._watcher = watcher
        self._nodes_may_join = nodes_may_join
        if slot_kind == "gpu" and config.gpus_per_trial is None and not any(node.gpus for node in nodes):
            raise InputError(f"This run trains on GPUs, and no node has one. {CPU_FALLBACK_ADVICE}")
        self._slot = fit_slots(nodes, config.cpus_per_trial, get_worker_gpus(config, slot_kind), 1)
        self._worker_nodes = nodes  # without the CPUs of `latency_slots`
        self._placement = LatencyPlacement.from_config(config)
        self.latency_slots = get_target_slots(
            nodes, self._slot, self._placement.target_label, on_gpu=self._placement.on_gpu
        )
        if self._placement.cpus:
            self._reserve_latency_cpus(self._placement.cpus)
        image_shape = workload.splits.train.pixels.shape  # count, height, width, channels
        footprints = [MemoryFootprint.from_model(model, math.prod(image_shape[1:3])) for model in workload.models]
        self._gpu_bytes = get_min_gpu_memory() if self._slot.gpus else None
        cached_bytes = self._estimate_cached_bytes(workload)
        self._footprints = [replace(item, fixed_bytes=item.fixed_bytes + cached_bytes) for item in footprints]
        self._gpu_worker_host_bytes = max(footprint.fixed_bytes for footprint in footprints)
        if self._slot.gpus and self._gpu_bytes is None:
            watcher.say("A GPU did not report its free memory, so neither batch nor gpus_per_trial is fitted to it.")

    @property
    def slot_kind(self) -> SlotKind:
        """Where the workers train. A new run stores it in its manifest."""
        return "gpu" if self._slot.gpus else "cpu"

    def choose_batch_size(self) -> int:
        """Call this only for a new run: the batch size affects every result, so a resume must keep it."""
        if self._config.batch:
            return self._config.batch
        if not self._slot.gpus:
            return self._fit_batch_size(self._slot.get_max_memory(self.nodes), "RAM")
        if self._gpu_bytes is None:
            return DEFAULT_BATCH
        return self._fit_batch_size(self._gpu_bytes * self._slot.gpus, "GPU memory")

    def plan_worker_slots(self, batch_size: int, max_concurrent_jobs: int) -> Slots:
        """Return the workers' resources. A `workers` setting overrides the limit that host memory would set.

        Args:
            batch_size: The run's batch size.
            max_concurrent_jobs: The most jobs that the run submits at once. More workers would be idle.
        """
        worker_limit = min(self._config.workers or max_concurrent_jobs, max_concurrent_jobs)
        slots = replace(self._slot, limit=worker_limit)
        if self._nodes_may_join:
            slots = replace(slots, demand=self._config.workers or TARGET_WORKER_COUNT)
        training_bytes = max(footprint.estimate_bytes(batch_size) for footprint in self._footprints)
        self._report_memory_shortage(batch_size, training_bytes)
        # On a shared GPU, another run's trial would disturb a latency measurement.
        needs_whole_gpu = self._placement.on_gpu and not self.latency_slots
        if self._gpu_bytes and self._config.gpus_per_trial is None and not needs_whole_gpu:
            slots = share_gpus(slots, self._worker_nodes, training_bytes, self._gpu_bytes)
        if self._config.workers:
            return slots
        host_bytes = self._gpu_worker_host_bytes if slots.gpus else training_bytes
        limited_slots = reserve_memory(slots, self.nodes, host_bytes)
        worker_count = limited_slots.get_capacity(self.nodes)
        if worker_count < slots.get_capacity(self.nodes):
            self._watcher.say(f"A worker needs {host_bytes / 1e9:.1f} GB, so memory allows {worker_count} at a time.")
        return limited_slots

    def choose_file_thread_count(self, worker_slots: Slots) -> int:
        """Return the threads with which a worker in `worker_slots` evaluates a file in a CPU runtime.

        A GPU worker reserves few CPUs, so it also uses its share of those that neither train nor measure latency.
        """
        if not worker_slots.gpus:
            return worker_slots.cpus
        worker_counts = [(node, worker_slots.get_capacity([node])) for node in self._worker_nodes]
        cpu_share = min(int(node.cpus // worker_count) for node, worker_count in worker_counts if worker_count)
        return max(worker_slots.cpus, min(cpu_share, _MAX_THREAD_COUNT))

    def choose_teacher_cpus(self, requested_cpus: int | None) -> int:
        """Return the teacher's CPU count: `requested_cpus` if a node has that many, or a default if it is None."""
        default_cpus = self._slot.cpus if self._slot.gpus else min(self._get_max_cpus(self._slot), _MAX_THREAD_COUNT)
        return fit_slots(self.nodes, requested_cpus or default_cpus, self._slot.gpus, 1).cpus

    def plan_teacher_slots(self, worker_slots: Slots, thread_count: int) -> Slots:
        """Return one slot for the teacher's training.

        Args:
            worker_slots: The slot is like these, but for its CPUs.
            thread_count: The stored `teacher_cpus`. After a resume on a smaller node the teacher gets fewer CPUs, but
                keeps its threads and so its exact result.
        """
        return replace(worker_slots, limit=1, cpus=min(thread_count, self._get_max_cpus(worker_slots)))

    def _reserve_latency_cpus(self, cpus: int) -> None:
        """Give latency measurement a slot of its own beside GPU workers. Otherwise each worker gets `cpus`."""
        if self._slot.gpus and (worker_nodes := reserve_spare_cpus(self.nodes, self._slot, cpus)):
            self._worker_nodes = worker_nodes
            self.latency_slots = Slots(limit=1, cpus=cpus, gpus=0)
        elif cpus > self._slot.cpus:
            max_cpus = self._get_max_cpus(self._slot)
            if cpus > max_cpus:
                raise InputError(
                    f"Latency is measured with threads={cpus}, and the largest node has {max_cpus} CPUs. "
                    "Give fewer --threads, or name a larger machine as --target."
                )
            self._slot = replace(self._slot, cpus=cpus)
            self._watcher.say(f"Each worker gets {cpus} CPUs, because it measures latency with threads={cpus}.")

    def _estimate_cached_bytes(self, workload: Workload) -> int:
        """Return what a worker keeps between jobs: on a GPU the splits that fit, and on a CPU the teacher's outputs."""
        if not self._slot.gpus:
            return MAX_CACHED_BYTES if isinstance(self._config, SearchConfig) else 0
        split_bytes = [
            math.prod(images.pixels.shape)
            for splits in workload.splits_by_size.values()
            for images in (splits.train, splits.val)
        ]
        return sum(size for size in split_bytes if can_hold_images(size, self._gpu_bytes or 0))

    def _fit_batch_size(self, available_bytes: float, memory_name: str) -> int:
        batch_size = min(footprint.find_batch_size(DEFAULT_BATCH, available_bytes) for footprint in self._footprints)
        if batch_size < DEFAULT_BATCH:
            self._watcher.say(f"Using batch={batch_size}, to fit in {available_bytes / 1e9:.1f} GB of {memory_name}.")
        return batch_size

    def _report_memory_shortage(self, batch_size: int, training_bytes: float) -> None:
        """`training_bytes` is an estimate, so exceeding the memory is not an error."""
        available_bytes = self._gpu_bytes if self._slot.gpus else self._slot.get_max_memory(self.nodes)
        if available_bytes is not None and training_bytes > available_bytes:
            self._watcher.say(
                f"With batch={batch_size} a worker needs about {training_bytes / 1e9:.1f} GB, and only "
                f"{available_bytes / 1e9:.1f} GB is free on {'a GPU' if self._slot.gpus else 'the largest node'}. "
                "Its jobs may run out of memory."
            )

    def _get_max_cpus(self, slots: Slots) -> int:
        return int(max(node.cpus for node in self.nodes if slots.get_capacity([node])))
