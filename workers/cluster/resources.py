"""Computes how many workers fit on a cluster. A slot is the resource reservation of one worker."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ghostgraft.errors import InputError

BUILTIN_RESOURCES = ("CPU", "GPU", "memory", "object_store_memory")  # a label is a custom resource beside these

TARGET_WORKER_COUNT = 4  # more workers gain little (docs/scale.md), and a shared GPU slows down the finalists

_OVERSIZED_MEMORY_FRACTION = 0.6


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    labels: frozenset[str] = frozenset()  # the names of its resources
    memory: float = math.inf  # bytes

    def count_slots(self, cpus: int, gpus: float, memory: float = 0) -> int:
        """Return how many slots fit on this node.

        Args:
            cpus: CPUs per slot. With 0, at most one slot fits.
            gpus: GPUs per slot. A fractional share cannot span two GPUs.
            memory: Bytes per slot.
        """
        cpu_limit = self.cpus // cpus if cpus else 1
        gpu_limit = int(self.gpus) * math.floor(1 / gpus + 1e-9) if gpus else math.inf
        memory_limit = self.memory / memory if memory else math.inf
        return int(min(cpu_limit, gpu_limit, memory_limit))


@dataclass(frozen=True)
class Slots:
    """Up to `limit` identical slots, of which `demand` are requested even if the present nodes do not hold them."""

    limit: int
    cpus: int
    gpus: float
    label: str | None = None  # a custom resource, of which a slot takes one unit
    memory: float = 0  # bytes
    demand: int = 1

    def get_capacity(self, nodes: Iterable[Node]) -> int:
        """Return how many of these slots fit on `nodes`, up to `limit`."""
        eligible_nodes = (node for node in nodes if not self.label or self.label in node.labels)
        return min(sum(node.count_slots(self.cpus, self.gpus, self.memory) for node in eligible_nodes), self.limit)

    def get_max_memory(self, nodes: Iterable[Node]) -> float:
        """Return the bytes of memory of the largest of `nodes` that holds one of these slots."""
        return max(node.memory for node in nodes if self.get_capacity([node]))

    @property
    def resources(self) -> dict[str, float]:
        """One slot, as a bundle of a Ray placement group."""
        resources = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory}
        if self.label:
            resources[self.label] = 1
        return resources

    @property
    def waiting_message(self) -> str:
        """The status to show while no slot is available."""
        if self.label:
            return f"Waiting for the node with the label {self.label} to be free."
        memory = f"{self.memory / 1e9:.1f} GB, " if self.memory else ""
        return f"Waiting for a node with {memory}{self.cpus} CPUs and {self.gpus:g} GPUs free."


def fit_slots(nodes: Sequence[Node], cpus: int, gpus: float | None, limit: int) -> Slots:
    """Return the requested slots, or raise InputError if not even one fits.

    Args:
        nodes: The cluster's nodes.
        cpus: CPUs per slot.
        gpus: GPUs per slot. None means 1 if any node with CPUs has a GPU, and otherwise 0.
        limit: The maximum number of slots.
    """
    if gpus is None:
        gpus = int(any(node.gpus and node.cpus for node in nodes))
    slots = Slots(limit, cpus, gpus)
    if not slots.get_capacity(nodes):
        available = "; ".join(sorted({f"{node.cpus:g} CPUs and {node.gpus:g} GPUs" for node in nodes}))
        raise InputError(
            f"A trial asks for {cpus} CPUs and {gpus:g} GPUs, and no node has that. The nodes have {available}."
        )
    return slots


def reserve_memory(slots: Slots, nodes: Sequence[Node], required_bytes: float) -> Slots:
    """Return `slots` with a memory reservation.

    Args:
        slots: Slots of which at least one fits on `nodes`.
        nodes: The cluster's nodes.
        required_bytes: One worker's memory use. It is only an estimate, so if no node has that much, the largest
            node and any of a similar size still run one worker each.
    """
    max_memory = slots.get_max_memory(nodes)
    memory = required_bytes if required_bytes <= max_memory else _OVERSIZED_MEMORY_FRACTION * max_memory
    return replace(slots, memory=int(memory))


def reserve_spare_cpus(nodes: Sequence[Node], worker_slots: Slots, cpus: int) -> list[Node] | None:
    """Return `nodes` less `cpus` CPUs on one node, or None if no node has that many beside its `worker_slots`.

    The slots' `limit` is ignored, since the workers of other runs can fill the remaining GPUs.
    """
    spare_cpus = [
        node.cpus - worker_slots.cpus * node.count_slots(worker_slots.cpus, worker_slots.gpus) for node in nodes
    ]
    if max(spare_cpus) < cpus:
        return None
    index = spare_cpus.index(max(spare_cpus))
    return [*nodes[:index], replace(nodes[index], cpus=nodes[index].cpus - cpus), *nodes[index + 1 :]]


def share_gpus(slots: Slots, nodes: Sequence[Node], required_bytes: float, gpu_bytes: float) -> Slots:
    """Return `slots` with a fractional GPU each, if the cluster has few GPUs.

    Ray fills one GPU before it uses the next, so the share is never so small that a GPU would stay idle.

    Args:
        slots: Slots of one GPU each.
        nodes: The cluster's nodes.
        required_bytes: One worker's estimated GPU memory use.
        gpu_bytes: The memory of the smallest GPU.
    """
    gpu_nodes = [node for node in nodes if node.count_slots(slots.cpus, 1)]
    gpu_count = sum(node.gpus for node in gpu_nodes)
    workers_per_gpu = min(
        math.ceil(TARGET_WORKER_COUNT / gpu_count),
        slots.limit // gpu_count,
        min(node.cpus // slots.cpus // node.gpus for node in gpu_nodes),
        gpu_bytes // required_bytes,
    )
    return replace(slots, gpus=math.floor(100 / max(workers_per_gpu, 1)) / 100)


def get_target_slots(nodes: Sequence[Node], worker_slots: Slots, label: str | None, *, on_gpu: bool) -> Slots | None:
    """Return the slot for latency measurements on the target machine, or None if the workers measure latency.

    The slot reserves no CPU, since idle workers may hold them all.

    Args:
        nodes: The cluster's nodes.
        worker_slots: The slots of the training workers.
        label: The target machine's label, if the search has one.
        on_gpu: Whether latency is measured on a GPU. The target must then be a node that runs no GPU worker.
    """
    if on_gpu and not worker_slots.gpus:
        raise InputError(
            "The runtime is cuda, but the workers have no GPU. They evaluate each file in its runtime, even with a "
            "--target. To time on a GPU that they lack, give --runtime command."
        )
    if not label:
        return None
    if label in BUILTIN_RESOURCES:
        raise InputError(
            f"The target is a node's label, and cannot be {label}. To measure latency on a GPU, give --runtime cuda."
        )
    if on_gpu:
        nodes = [node for node in nodes if not worker_slots.get_capacity([node])]
    slots = Slots(1, 0, int(on_gpu), label)
    if not slots.get_capacity(nodes):
        gpu_requirement = " and a GPU that trains nothing" if on_gpu else ""
        raise InputError(
            f"No node has the label {label}{gpu_requirement}. "
            f"On the target machine, run: ghostgraft node --join HEAD --cpus 0 --label {label}"
        )
    return slots
