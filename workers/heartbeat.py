"""The progress of the job that this process runs. The process that hosts the worker reads it from another thread."""

import time


class Heartbeat:
    """The state that the current job publishes.

    Attributes:
        last_beat_time: The `time.monotonic` at which the job last finished a batch. A job that stops updating it is
            treated as hung.
        log_lines: The job's log, which is stored with its result.
        pending_checkpoints: Serialized checkpoints that have not been sent to the driver.
    """

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self.log_lines: list[str] = []
        self.pending_checkpoints: list[bytes] = []
        self.record_beat()

    def record_beat(self) -> None:
        self.last_beat_time = time.monotonic()


HEARTBEAT = Heartbeat()
