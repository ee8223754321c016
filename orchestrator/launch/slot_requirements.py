"""What a run requires of any cluster, going by its settings and by where it has trained so far."""

from dataclasses import dataclass

from ghostgraft.orchestrator.config.schema import RunConfig, SearchConfig
from ghostgraft.orchestrator.storage.manifest import SlotKind
from ghostgraft.orchestrator.storage.run import Run
from ghostgraft.workers.cluster.resources import Slots


@dataclass(frozen=True)
class LatencyPlacement:
    """Where a search measures latency. The default suits a comparison, which has a latency pool of its own.

    Attributes:
        target_label: The label of the node that must measure it.
        on_gpu: Whether the runtime needs a GPU.
        cpus: The CPUs that the runtime's threads need on the cluster. It is 0 on a target, on a GPU, and for a
            benchmark command, which may use a GPU and so must not run beside a training.
    """

    target_label: str | None = None
    on_gpu: bool = False
    cpus: int = 0

    @classmethod
    def from_config(cls, config: RunConfig) -> "LatencyPlacement":
        if not isinstance(config, SearchConfig):
            return cls()
        uses_cluster_cpus = config.runtime in ("onnx", "openvino") and not config.target
        return cls(config.target, config.runtime == "cuda", config.thread_count if uses_cluster_cpus else 0)


def get_stored_slot_kind(run: Run) -> SlotKind | None:
    """Return where `run` trains. If its manifest does not say, its jobs' devices do. Without jobs, return None."""
    if run.manifest.slot_kind:
        return run.manifest.slot_kind
    records = [*run.trials.rows, *(row for row in run.auxiliary_jobs.rows if row.kind != "speed")]
    devices = [record.device for record in records if record.device]
    if not devices:
        return None
    return "gpu" if any(device.startswith("cuda") for device in devices) else "cpu"


def get_worker_gpus(config: RunConfig, slot_kind: SlotKind | None) -> float | None:
    """Return the GPUs that a worker needs, or None if either kind of slot will do. `config` overrides `slot_kind`."""
    if config.gpus_per_trial is not None or slot_kind is None:
        return config.gpus_per_trial
    return int(slot_kind == "gpu")


def get_required_slots(config: RunConfig, slot_kind: SlotKind | None) -> list[Slots]:
    """Return one slot of each shape that a run under `config` needs. `slot_kind` is that of a stored run."""
    placement = LatencyPlacement.from_config(config)
    gpus = get_worker_gpus(config, slot_kind)
    if gpus is None:
        gpus = int(placement.on_gpu)
    required_slots = [Slots(limit=1, cpus=config.cpus_per_trial, gpus=gpus)]
    if placement.cpus > config.cpus_per_trial:
        required_slots.append(Slots(limit=1, cpus=placement.cpus, gpus=0))
    if placement.target_label:
        required_slots.append(Slots(limit=1, cpus=0, gpus=int(placement.on_gpu), label=placement.target_label))
    return required_slots
