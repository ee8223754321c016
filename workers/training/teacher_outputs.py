"""Caching the teacher's outputs. The candidates of a rung see the same batches, so one forward pass serves them all."""

from collections.abc import Callable, Hashable

from ghostgraft.workers.device import Device
from ghostgraft.workers.tasks.head_outputs import HeadOutputs

MAX_CACHED_BYTES = 256 * 2**20


class TeacherOutputCache:
    """The exact outputs of one teacher for the first batches of the latest seed, up to `MAX_CACHED_BYTES`.

    Args:
        device: On a GPU nothing is cached, since a CUDA graph must run the same operators in every step.
    """

    def __init__(self, device: Device) -> None:
        self._max_bytes = 0 if device.is_cuda else MAX_CACHED_BYTES
        self._seed: int | None = None
        self._key: Hashable = None
        self._outputs: dict[Hashable, HeadOutputs] = {}
        self._cached_bytes = 0

    def select_batch(self, seed: int, key: Hashable) -> None:
        """Identify the batch of the next `get_outputs`.

        Args:
            seed: The seed of the batch. A new one empties the cache.
            key: Everything else that the outputs depend on, such as the step, the input size and the levels.
        """
        if seed != self._seed:
            self._outputs = {}
            self._cached_bytes = 0
        self._seed = seed
        self._key = key

    def get_outputs(self, compute_outputs: Callable[[], HeadOutputs]) -> HeadOutputs:
        """Return the outputs for the selected batch, without `feats`. On a miss, `compute_outputs` supplies them."""
        if self._key in self._outputs:
            return self._outputs[self._key]
        outputs = {name: value for name, value in compute_outputs().items() if name != "feats"}
        output_bytes = sum(value.nbytes for value in outputs.values())
        # A job reads its batches in order, so evicting the oldest would make every read of a long job a miss.
        if self._cached_bytes + output_bytes <= self._max_bytes:
            self._outputs[self._key] = outputs
            self._cached_bytes += output_bytes
        return outputs
