import json
from types import SimpleNamespace

import pytest
from helpers import create_guarded_environment, run_cli
from in_process import replace_ray


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


@pytest.fixture
def without_ray():
    with replace_ray():
        yield


@pytest.fixture(scope="session")
def search_flags(rings, teacher_pt):
    """A search on the CPU, where it is exactly repeatable. It fine-tunes its teacher for two checkpoint intervals."""
    model_flags = [
        "--model",
        teacher_pt,
        "--fine-tune",
        "--imgsz",
        64,
        "--epochs",
        10,
        "--batch",
        8,
        "--teacher-cpus",
        1,
    ]
    budget_flags = ["--rounds", 2, "--effort", 0.5, "--max-drop", 5, "--precision", "fp32"]
    return ["--data", rings, *model_flags, "--space", "ghost", *budget_flags, "--gpus-per-trial", 0]


@pytest.fixture(scope="session")
def finished_search(rings, search_flags, tmp_path_factory):
    """One uninterrupted `ghostgraft search` process on Ray, and its output. Tests must not change its run."""
    directory = tmp_path_factory.mktemp("finished_search")
    home = directory / "home"  # too long a path for Ray's sockets
    home.mkdir()
    network_log = directory / "network.log"
    environment = create_guarded_environment(network_log) | dict.fromkeys(("HOME", "TMPDIR"), str(home))
    data_times = get_modification_times(rings.parent)
    process = run_cli("search", *search_flags, "--out", "run", "--json", cwd=directory, env=environment)
    return SimpleNamespace(
        run=directory / "run",
        summary=json.loads(process.stdout),
        progress=process.stderr,
        network_attempts=network_log.read_text(),
        is_data_unchanged=get_modification_times(rings.parent) == data_times,
    )
