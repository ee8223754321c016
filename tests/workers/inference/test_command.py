"""The runtime that calls the user's benchmark command."""

import shlex
import sys
import tempfile

import psutil
import pytest
from helpers import IMGSZ, wait_until

from ghostgraft import SearchError
from ghostgraft.workers.inference.file_builder import FileSpec, build_file
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.inference.runtimes.command import CommandRuntime
from ghostgraft.workers.inference.runtimes.onnx import OnnxRuntime

FILE = ModelFile("onnx", "fp32", (32, 32), {"model.onnx": b"graph"})
# A second inference engine, which shares no code with ghostgraft.
OPENCV_BENCHMARK = f"""
import sys, time
import cv2, numpy

network = cv2.dnn.readNetFromONNX(sys.argv[1])
network.setInput(numpy.zeros((1, 3, {IMGSZ}, {IMGSZ}), numpy.float32))
print("output shape:", network.forward().shape)
start = time.perf_counter()
network.forward()
print(f"latency: {{1000 * (time.perf_counter() - start):.3f}} ms")
"""


def time_file(command, directory, file=FILE, **options):
    return CommandRuntime(command, directory, OnnxRuntime(), **options).time_file(file)


def test_second_program_times_a_file_whose_path_needs_quoting(tiny, tmp_path, monkeypatch):
    (tmp_path / "benchmark.py").write_text(OPENCV_BENCHMARK)
    temporary_directory = tmp_path / "it's a $directory"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    file = build_file(tiny.model, FileSpec("onnx", "fp32", (IMGSZ, IMGSZ)), verify=False)
    assert time_file(f"{shlex.quote(sys.executable)} benchmark.py {{model}}", tmp_path, file) > 0
    assert not list(temporary_directory.glob("ghostgraft-*"))


@pytest.mark.parametrize("output", ["2.5", "run 1 of 3\n2.5\n", "2.5ms", "fp16 latency=25e-1 ms", "2.5\r\n"])
def test_latency_is_the_number_on_the_last_line(tmp_path, output):
    assert time_file(f"test -f {{model}} && printf %s {shlex.quote(output)}", tmp_path) == pytest.approx(0.0025)


@pytest.mark.parametrize("output", ["", "done", "0", "-1", "nan", "1e999", "2,5", "min 1 max 2", "2.5\ndone"])
def test_output_without_one_positive_number_is_rejected(tmp_path, output):
    with pytest.raises(SearchError, match="must hold one positive number"):
        time_file(f"test -f {{model}} && printf %s {shlex.quote(output)}", tmp_path)


def test_failure_reports_the_status_and_the_error_output(tmp_path):
    with pytest.raises(SearchError, match="status 3: no such device"):
        time_file("echo 1.0; echo no such device >&2; exit 3 # {model}", tmp_path)


def test_command_needs_the_placeholder(tmp_path):
    with pytest.raises(SearchError, match=r"must contain \{model\}"):
        time_file("echo 1", tmp_path)


def test_daemon_that_inherits_the_output_does_not_delay_the_result(tmp_path):
    try:
        assert time_file("sleep 600 & echo $! >pid; echo 2.5 # {model}", tmp_path, timeout=30) == pytest.approx(0.0025)
    finally:
        psutil.Process(int((tmp_path / "pid").read_text())).kill()


def test_timeout_kills_the_commands_children(tmp_path):
    with pytest.raises(SearchError, match=r"within 0\.5 seconds"):
        time_file("sleep 600 & echo $! >pid; wait # {model}", tmp_path, timeout=0.5)

    def has_child_exited():
        try:
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_child_exited)
