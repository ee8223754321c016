"""Cleans up after Ray, even after SIGKILL: a small child process waits for its parent to exit, then kills the rest.

The child runs this file as a script, so it must import nothing from ghostgraft.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MARKER_VARIABLE = "GHOSTGRAFT_REAPER"

_MAX_PARENT_PATH_LENGTH = 20  # the directory will contain Unix sockets, whose paths are limited to about 100 bytes


@contextmanager
def start_reaper() -> Iterator[Path]:
    """Yield a temporary directory. On exit it is deleted, and each process with it as `MARKER_VARIABLE` is killed."""
    parent_directory = tempfile.gettempdir()
    if len(parent_directory) > _MAX_PARENT_PATH_LENGTH:
        parent_directory = "/tmp"
    directory = tempfile.mkdtemp(prefix="gg-", dir=parent_directory)
    with subprocess.Popen([sys.executable, "-P", __file__, directory], stdin=subprocess.PIPE, start_new_session=True):
        yield Path(directory)


def _run_reaper(directory: str) -> None:
    sys.stdin.read()  # returns when the parent closes the pipe or dies
    for _ in range(2):  # a process may spawn another during the first pass
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARKER_VARIABLE) == directory:
                    process.kill()
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _run_reaper(sys.argv[1])
