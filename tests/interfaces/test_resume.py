"""Resuming a search whose process was killed, or whose run was moved."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas
import psutil
import pytest
from helpers import COMMAND, wait_until
from in_process import invoke_cli

from ghostgraft import InputError, resume, show
from ghostgraft.workers.cluster.reaper import MARKER_VARIABLE

TABLE_NAMES = ("stages", "trials")


def read_table(run, name):
    return pandas.read_parquet(run / name) if list(run.glob(f"{name}/part-*")) else pandas.DataFrame()


def get_ray_directory(process):
    """Return the temporary directory of the Ray instance that `process` belongs to, if any."""
    with suppress(psutil.Error):
        return process.environ().get(MARKER_VARIABLE)


@contextmanager
def run_until_signalled(arguments, condition, stop_signal):
    """Run a command until `condition()` holds, yield, send `stop_signal`, and check that it leaves nothing behind."""
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: condition() or process.poll() is not None, timeout=400)
            assert process.poll() is None, process.stderr.read()
            yield
        finally:
            children = psutil.Process(process.pid).children(recursive=True)
            ray_directories = set(filter(None, map(get_ray_directory, children)))
            send_signal = os.killpg if stop_signal == signal.SIGINT else os.kill  # Ctrl-C reaches the whole group
            send_signal(process.pid, stop_signal)
        if stop_signal == signal.SIGINT:
            _, stderr = process.communicate(timeout=30)
            assert process.returncode == 1
            assert "resume" in stderr
            assert "Traceback" not in stderr
    _, survivors = psutil.wait_procs(children, timeout=20)
    assert [child for child in survivors if child.status() != psutil.STATUS_ZOMBIE] == []
    assert [Path(directory).exists() for directory in ray_directories] == [False]


def test_a_search_that_is_killed_three_times_gives_the_uninterrupted_result(
    without_ray, finished_search, search_flags, tmp_path
):
    run = tmp_path / "run"
    snapshots = []
    for arguments, table_name, row_count, stop_signal in [
        (["search", *search_flags, "--out", run], "stages", 1, signal.SIGKILL),  # while the teacher trains
        (["resume", run, "--workers", 1], "trials", 3, signal.SIGINT),
        (["resume", run, "--workers", 2], "trials", 9, signal.SIGKILL),
    ]:

        def has_enough_rows(table_name=table_name, row_count=row_count):
            return len(read_table(run, table_name)) >= row_count

        with run_until_signalled(arguments, has_enough_rows, stop_signal):
            assert show(run).state == "running"
        assert show(run).state == "interrupted"
        snapshots.append({name: read_table(run, name) for name in TABLE_NAMES})
    summary = json.loads(invoke_cli("resume", run, "--json").stdout)

    for key in ("state", "rounds", "test"):
        assert summary[key] == finished_search.summary[key]
    timings = dict.fromkeys(("latency_ms", "speedup", "speedup_over_reference"))
    for key in ("baseline", "best"):
        assert summary[key] | timings == finished_search.summary[key] | timings
    for name in TABLE_NAMES:
        final_table = read_table(run, name)
        assert sorted(final_table.name) == sorted(read_table(finished_search.run, name).name)
        for snapshot in snapshots:
            assert final_table.started[: len(snapshot[name])].tolist() == snapshot[name].started.tolist()


def test_a_moved_run_accepts_a_larger_budget_but_not_changed_data(without_ray, finished_search, rings, tmp_path):
    run = shutil.copytree(finished_search.run, tmp_path / "run")
    data = shutil.copytree(rings.parent, tmp_path / "data")
    label_file = next((data / "labels" / "val").iterdir())
    original_labels = label_file.read_text()
    label_file.write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(InputError, match="has changed"):
        resume(run, rounds=3, data=data)
    assert resume(run).model_dump(mode="json")["test"] == finished_search.summary["test"]

    label_file.write_text(original_labels)
    summary = resume(run, rounds=3, data=data)
    assert [record.model_dump() for record in summary.rounds[:2]] == finished_search.summary["rounds"]
    assert (len(summary.rounds), summary.state, summary.model) == (3, "finished", run / "best.pt")
