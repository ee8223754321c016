"""Reporting a run's cost in advance: first in trainings, and then in time, once training has been profiled."""

from ghostgraft.orchestrator.progress import Watcher, format_duration
from ghostgraft.orchestrator.storage.manifest import Manifest
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord


class CostEstimate:
    """Formats and reports the estimates of one run.

    Args:
        manifest: The run's manifest.
        watcher: Receives the messages.
        is_upper_bound: Whether the run may stop before it has spent its budget.
    """

    def __init__(self, manifest: Manifest, watcher: Watcher, *, is_upper_bound: bool) -> None:
        self._manifest = manifest
        self._watcher = watcher
        self._qualifier = "up to " if is_upper_bound else ""

    def report_trainings(self, training_count: float) -> None:
        """Report the estimated cost. `training_count` is in units of one full training, and may be fractional."""
        manifest = self._manifest
        self._watcher.say(
            f"Estimated cost: {self._qualifier}{training_count:.0f} trainings, each of "
            f"{manifest.schedule.epoch_count} epochs on {manifest.data.images['train']:,} images "
            f"at {manifest.imgsz} px."
        )

    def estimate_seconds(self, steps: float, profile: AuxiliaryJobRecord) -> float:
        """Return the duration of `steps` training steps at the throughput of `profile`, a ProfileTraining job."""
        assert profile.fps
        return steps * self._manifest.batch / profile.fps

    def report_duration(self, seconds: float, worker_count: int, device: str) -> None:
        """Report a total of `seconds`, with `worker_count` concurrent jobs on `device`."""
        self._watcher.say(
            f"Estimated time: {self._qualifier}about {format_duration(seconds)}, "
            f"with {worker_count} at a time on {device}. "
            "To shorten it, stop with Ctrl-C, and lower --epochs or --imgsz."
        )
