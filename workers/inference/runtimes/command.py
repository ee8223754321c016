"""The runtime whose timings come from the user's own command."""

import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from ghostgraft.errors import SearchError
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.inference.model_file import FileFormat, ModelFile
from ghostgraft.workers.inference.runtimes.base import CpuRuntime, Network
from ghostgraft.workers.inference.runtimes.onnx import OnnxRuntime

_PLACEHOLDER = "{model}"
_NUMBER = re.compile(r"(?<![\w.,-])-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_POLL_SECONDS = 1.0
_MAX_QUOTED_CHARACTERS = 500


@dataclass(frozen=True)
class CommandRuntime(CpuRuntime):
    """The `Runtime` of a shell command that times an ONNX file. The file's outputs come from ONNX Runtime.

    Attributes:
        command: Contains `{model}`. The last line that it prints holds one number, the latency in milliseconds.
        directory: Its working directory, if that exists on this machine.
        evaluator: Computes the outputs.
        timeout: The seconds that one call may take. Building a TensorRT engine takes minutes.
    """

    file_format: ClassVar[FileFormat] = "onnx"
    for_gpu: ClassVar[bool] = True

    command: str
    directory: Path
    evaluator: OnnxRuntime
    timeout: float = 1800.0
    thread_count: None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if _PLACEHOLDER not in self.command:
            raise SearchError(f"benchmark_command must contain {_PLACEHOLDER}, and it is {self.command!r}.")

    def load_file(self, file: ModelFile) -> Network:
        return self.evaluator.load_file(file)

    def describe_host(self) -> str:
        return f"benchmark_command, run from {socket.gethostname()}"

    def time_file(self, file: ModelFile) -> float:
        """Call the command once, and return the latency of `file` in seconds.

        Raises:
            SearchError: If the command fails, times out, or prints no latency.
        """
        with tempfile.TemporaryDirectory(prefix="ghostgraft-") as directory:
            path = Path(directory) / "model.onnx"
            file.write_to(path)
            output = self._run_command(self.command.replace(_PLACEHOLDER, shlex.quote(str(path))))
        last_line = output.strip().rpartition("\n")[2]
        numbers = _NUMBER.findall(last_line)
        if len(numbers) != 1 or re.search(r"\d,\d", last_line) or not 0 < float(numbers[0]) < float("inf"):
            raise SearchError(
                "The last line that benchmark_command prints must hold one positive number, the latency in "
                f"milliseconds. It printed {last_line[-_MAX_QUOTED_CHARACTERS:]!r}."
            )
        return float(numbers[0]) / 1000

    def _run_command(self, command: str) -> str:
        """The output goes to files: a daemon that the command starts, as adb and ssh may, would keep a pipe open."""
        with (
            tempfile.TemporaryFile("w+", errors="replace") as stdout_file,
            tempfile.TemporaryFile("w+", errors="replace") as stderr_file,
            subprocess.Popen(
                command,
                shell=True,
                cwd=self.directory if self.directory.is_dir() else None,
                stdin=subprocess.DEVNULL,
                stdout=stdout_file,
                stderr=stderr_file,
                process_group=0,
            ) as process,
        ):
            try:
                status = self._wait_for_exit(process)
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
            stdout_file.seek(0)
            stderr_file.seek(0)
            stdout, stderr = stdout_file.read(), stderr_file.read()
        if status:
            message = " ".join((stderr.strip() or stdout).split())[-_MAX_QUOTED_CHARACTERS:]
            raise SearchError(f"benchmark_command exited with status {status}: {message or 'no output'}")
        return stdout

    def _wait_for_exit(self, process: subprocess.Popen[bytes]) -> int:
        deadline = time.monotonic() + self.timeout
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            HEARTBEAT.record_beat()
            with suppress(subprocess.TimeoutExpired):
                return process.wait(timeout=min(_POLL_SECONDS, remaining_seconds))
        raise SearchError(f"benchmark_command did not finish within {self.timeout:g} seconds.")
