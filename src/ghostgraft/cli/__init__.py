"""The command line. The exit status is 0 for success, 2 for invalid input, and 1 for any other failure."""

import gc
import os
import signal
import sys
from importlib import import_module

from ghostgraft.cli.common import app
from ghostgraft.workers.cache.paths import get_cache_directory

# Each module registers its commands on import. `--help` lists them in this order.
for module_name in ("runs", "delivery", "predict", "compare", "data", "remote", "cluster"):
    import_module(f"{__name__}.{module_name}")


def set_up_process() -> None:
    """Apply process-wide settings. The Python API does not call this, because its process belongs to the caller."""
    # By default, ultralytics logs verbosely and rewrites the user's settings file.
    os.environ.setdefault("YOLO_VERBOSE", "false")
    os.environ.setdefault("YOLO_CONFIG_DIR", str(get_cache_directory()))
    # At the default threshold, garbage collection takes a quarter of torch's import time.
    # Do not add gc.freeze: Triton, which torchvision imports, reports its frozen objects as leaks at exit.
    gc.set_threshold(100_000)


def _reserve_stdout() -> None:
    """Redirect file descriptor 1 to standard error, so that only `sys.stdout` reaches standard output.

    C libraries, such as SciPy's solver, print to descriptor 1 and may flush as late as the exit.
    """
    # On Windows, a pipe's code page cannot encode most of Unicode.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)


def main() -> None:
    set_up_process()
    # A script's `&` makes the process ignore SIGINT, and SIGTERM's default action would leave temporary files behind.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    if sys.stdout and sys.stderr:  # either may be closed
        _reserve_stdout()
    app(prog_name="ghostgraft")
