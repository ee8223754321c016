"""A `select` in a server's queue.

It is the content of the run's queue marker, which exists until the selection has ended. So a driver that dies is
started again, and result.json stays in place: without the marker, the run is finished.
"""

from ghostgraft.atomic_write import write_atomically
from ghostgraft.orchestrator.config.selection import Selection
from ghostgraft.orchestrator.storage.run_directory import RunDirectory, read_optional_text


def enqueue_selection(directory: RunDirectory, selection: Selection) -> None:
    """Queue `selection` for the finished run in `directory`."""
    directory.selection_failure_file.unlink(missing_ok=True)
    write_atomically(directory.queue_marker, selection.model_dump_json().encode())


def read_queued_selection(directory: RunDirectory) -> Selection | None:
    """Return the selection that is queued or running in `directory`, if there is one."""
    content = read_optional_text(directory.queue_marker)
    return Selection.model_validate_json(content) if content else None


def record_queued_failure(directory: RunDirectory, message: str) -> None:
    """End the queued work in `directory` with the error `message`. A failed selection leaves the run finished."""
    if not read_optional_text(directory.queue_marker):
        directory.record_end(message)
        return
    try:
        directory.append_log(f"The selection failed, and the run keeps its model: {message}")
        write_atomically(directory.selection_failure_file, message.encode(errors="replace"))
    finally:
        directory.queue_marker.unlink(missing_ok=True)
