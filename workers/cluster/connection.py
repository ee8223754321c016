"""Connects this process to Ray: to an existing cluster, or to a local instance that it starts."""

import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node as RayNode
from ray.air.execution._internal.actor_manager import RayActorManager

from ghostgraft.environment import override_attribute, override_environment
from ghostgraft.errors import InputError
from ghostgraft.workers.cluster.environment import (
    MAX_OBJECT_STORE_BYTES,
    OFFLINE_VARIABLES,
    create_ray_environment,
    get_ray_token,
)
from ghostgraft.workers.cluster.resources import Node

_TUNE_VARIABLES = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "1",  # otherwise Tune restarts the trial silently, and its job is lost
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # runs resume from the run's tables, never from Tune's snapshots
    "TUNE_RESULT_BUFFER_LENGTH": "1",  # a buffered result would deadlock with the jobs that depend on it
}
# ray.init has no option to omit the autoscaler's monitor, the log forwarder, or the process that is left of a disabled
# dashboard, which only reports usage. A local instance uses none of them, and each costs about a CPU second to start.
_UNUSED_SERVICE_STARTERS = ("start_monitor", "start_log_monitor", "start_api_server")
_NODE_PROBE_TIMEOUT_SECONDS = 2
_HEAD_PROBE_TIMEOUT_SECONDS = 5
_TUNE_TASK_FAILURE_HANDLER = RayActorManager._actor_task_failed


@contextmanager
def connect_to_ray(address: str | None, gpu_count: int = 0) -> Iterator[bool]:
    """Connect to Ray for the duration of the block. If the program has initialized Ray itself, use that connection.

    Args:
        address: The head's `host:port`, or "auto". None or "local" starts a local instance on loopback.
        gpu_count: The number of GPUs that a local instance offers.

    Yields:
        Whether further nodes may join, which is false for a local instance.
    """
    if address == "local":
        address = None
    with ExitStack() as stack:
        stack.enter_context(override_attribute(RayActorManager, "_actor_task_failed", _handle_task_failure))
        stack.enter_context(override_environment(**OFFLINE_VARIABLES, **_TUNE_VARIABLES))
        # Ray has already read the variable of this name, on import.
        stack.enter_context(override_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        if ray.is_initialized():
            yield True
        elif address:
            stack.callback(ray.shutdown, wait_for_processes=True)
            _join_cluster(address)
            yield True
        else:
            variables = stack.enter_context(create_ray_environment(networked=False))
            stack.callback(ray.shutdown, wait_for_processes=True)
            _start_local_instance(variables, gpu_count)
            yield False


def get_live_nodes() -> list[Node]:
    """Return the total resources of each node that Ray considers alive."""
    resources_by_node = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [
        Node(resources.get("CPU", 0), resources.get("GPU", 0), frozenset(resources), resources.get("memory", 0))
        for resources in resources_by_node
    ]


def is_node_reachable(node_id: str) -> bool:
    """Probe the raylet port of the Ray node `node_id`. Ray's health check takes many seconds to detect a dead node."""
    node = next((node for node in ray.nodes() if node["NodeID"] == node_id and node["Alive"]), None)
    if node is None:
        return False
    raylet_address = (node["NodeManagerAddress"], node["NodeManagerPort"])
    try:
        socket.create_connection(raylet_address, _NODE_PROBE_TIMEOUT_SECONDS).close()
    except OSError:
        return False
    return True


def _handle_task_failure(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
    """Report any other error as an actor's death.

    Tune aborts the whole experiment on an exception type that it does not expect, such as the OutOfMemoryError of
    Ray's memory monitor.
    """
    if not isinstance(exception, ray.exceptions.RayActorError | ray.exceptions.RayTaskError):
        exception = ray.exceptions.RayActorError(error_msg=str(exception))
    _TUNE_TASK_FAILURE_HANDLER(manager, tracked_actor_task, exception)


def _start_local_instance(variables: dict[str, str], gpu_count: int) -> None:
    with ExitStack() as stack:
        stack.enter_context(override_environment(**variables, RAY_AUTH_TOKEN=get_ray_token(create=True)))
        stack.enter_context(override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False))  # binds to loopback
        stack.enter_context(
            override_attribute(ray_constants, "DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", MAX_OBJECT_STORE_BYTES)
        )
        for method_name in _UNUSED_SERVICE_STARTERS:
            stack.enter_context(override_attribute(RayNode, method_name, lambda node, **options: None))
        ray.init(
            "local",
            num_gpus=gpu_count,
            include_dashboard=False,
            logging_level=logging.CRITICAL,
            log_to_driver=False,
            _temp_dir=variables["HOME"],
        )


def _join_cluster(address: str) -> None:
    if "://" in address:
        raise InputError(f"Give the Ray head's host:port or 'auto', not {address}, and run on a node of that cluster.")
    try:
        networked = ray_constants.ENABLE_RAY_CLUSTER
        if address != "auto":
            head = urlsplit(f"//{address}")
            # Fail early: ray.init would retry an unreachable head for many minutes.
            socket.create_connection((head.hostname, head.port or 0), _HEAD_PROBE_TIMEOUT_SECONDS).close()
            # Ray replaces 127.0.0.1 with this machine's network address, on which such a head does not listen.
            networked = networked and not _is_bound_to_loopback_only(head.hostname, head.port)
        # Upload the package, so that workers run exactly this version.
        runtime_env = {"py_modules": list(sys.modules["ghostgraft"].__path__)}
        with override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", networked):
            ray.init(address, runtime_env=runtime_env, logging_level=logging.CRITICAL, log_to_driver=False)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"Cannot join a Ray cluster at {address}: {error}") from error


def _is_bound_to_loopback_only(host: str | None, port: int | None) -> bool:
    if host not in ("localhost", "127.0.0.1", "::1"):
        return False
    bound_ips = [
        connection.laddr.ip
        for connection in psutil.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
    ]
    return all(ip.endswith("127.0.0.1") or ip == "::1" for ip in bound_ips)
