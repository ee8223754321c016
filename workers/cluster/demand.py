"""Tells Ray's autoscaler which nodes a run is waiting for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import ray

from ghostgraft.workers.cluster.resources import Slots

_NODE_GROUP_LABEL = "ray.io/node-group"  # KubeRay and Ray's cluster launcher set it on each node


def is_autoscaled() -> bool:
    """Return whether the cluster has node groups, from which an autoscaler can add nodes unlike the present ones."""
    return any(node["Labels"].get(_NODE_GROUP_LABEL) for node in ray.nodes() if node["Alive"])


@contextmanager
def post_demand(required_slots: Sequence[Slots]) -> Iterator[None]:
    """Request one slot for each of `required_slots`, for the duration of the block.

    Each is a pending placement group, which Ray removes even if this process is killed. `request_resources` would
    outlive the process, and would overwrite the request of any other search.
    """
    with ExitStack() as stack:
        for slots in required_slots:
            bundle = {name: amount for name, amount in slots.resources.items() if amount}
            stack.callback(ray.util.remove_placement_group, ray.util.placement_group([bundle]))
        yield
