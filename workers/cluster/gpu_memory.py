"""Queries the free memory of the cluster's GPUs, which Ray does not report."""

from collections.abc import Sequence
from typing import NamedTuple

import ray
from ray._private.state import available_resources_per_node

from ghostgraft.errors import InputError
from ghostgraft.workers.cluster.cuda_check import describe_unusable_gpu, find_cuda_problem

_QUERY_TIMEOUT_SECONDS = 60


class GpuMemory(NamedTuple):
    free_bytes: int
    total_bytes: int


def get_min_gpu_memory() -> float | None:
    """Return the fewest available bytes on any GPU that can run trials, or None if a node does not respond.

    Raises:
        InputError: torch cannot use one of these GPUs.
    """
    nodes = [node for node in ray.nodes() if node["Alive"] and {"CPU", "GPU"} <= node["Resources"].keys()]
    # A task that requests no GPU sees all of them, including the busy ones.
    query = ray.remote(num_cpus=0, max_calls=1)(query_local_gpus)
    futures = [query.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote() for node in nodes]
    try:
        replies = ray.get(futures, timeout=_QUERY_TIMEOUT_SECONDS)
    except ray.exceptions.RayError:
        for future in futures:
            ray.cancel(future)
        return None
    available_resources = available_resources_per_node()
    available_bytes = []
    for node, reply in zip(nodes, replies, strict=True):
        if isinstance(reply, str):
            raise InputError(describe_unusable_gpu(node["NodeManagerHostname"], reply))
        reserved_gpus = node["Resources"]["GPU"] - available_resources.get(node["NodeID"], {}).get("GPU", 0)
        available_bytes += estimate_available_bytes(reply, reserved_gpus)
    return min(available_bytes, default=None)


def estimate_available_bytes(gpus: Sequence[GpuMemory], reserved_gpus: float) -> list[float]:
    """Return the memory of each GPU that programs outside Ray leave free, the fullest GPU first.

    Another search's workers release their memory together with their slots, so it must not lower this run's batch.

    Args:
        gpus: The GPUs of one node.
        reserved_gpus: How many of them Ray has given to workers, which are taken to be on the fullest ones.
    """
    return [
        min(gpu.free_bytes + gpu.total_bytes * max(reserved_gpus - index, 0), gpu.total_bytes)
        for index, gpu in enumerate(sorted(gpus, key=lambda gpu: gpu.free_bytes / gpu.total_bytes))
    ]


def query_local_gpus() -> list[GpuMemory] | str:
    """Return the memory of each GPU that this process sees, or the reason that torch cannot use them."""
    import torch

    if problem := find_cuda_problem():
        return problem
    gpus = []
    for index in range(torch.cuda.device_count()):
        try:
            gpus.append(GpuMemory(*torch.cuda.mem_get_info(index)))
        except RuntimeError:  # the GPU has no memory left for a context, or is in exclusive use
            gpus.append(GpuMemory(0, torch.cuda.get_device_properties(index).total_memory))
    return gpus
