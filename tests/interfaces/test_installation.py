"""The client-only installation, a broken OpenCV, and `make install` without the required Python."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
from helpers import TINY_YAML, run_cli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ghostgraft import InputError, inspect

ROOT = Path(__file__).parents[2]
STORED_RUN = ROOT / "tests" / "stored" / "format-3" / "run"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def collect_distributions(requirements):
    """The names of `requirements` and of their transitive dependencies, without extras."""
    names = set()
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            names |= {canonicalize_name(requirement.name)} | collect_distributions(requires(requirement.name) or [])
    return names


@pytest.fixture(scope="module")
def client_environment(tmp_path_factory):
    """Environment variables under which only the base dependencies can be imported."""
    allowed = collect_distributions(PROJECT["dependencies"]) | {"ghostgraft"}
    blocked = [
        module
        for module, distributions in packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, distributions)) and module not in sys.stdlib_module_names
    ]
    assert {"torch", "ray", "cv2", "fastapi"} <= set(blocked)
    directory = tmp_path_factory.mktemp("client")
    (directory / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({blocked!r}))\n")
    python_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": python_path, "GHOSTGRAFT_CACHE": str(directory / "cache")}


def test_the_client_checks_data_and_shows_a_run(client_environment, rings):
    assert "240 images" in run_cli("data", "check", rings, env=client_environment).stdout
    assert '"state": "finished"' in run_cli("show", STORED_RUN, "--json", env=client_environment).stdout


def test_the_client_prepares_a_submission(client_environment, rings):
    script = """
import sys
from ghostgraft.client.submission import prepare_submission
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft import Watcher

config = load_config({"data": sys.argv[1], "model": sys.argv[2], "out": "unused"}, None, local=True)
with prepare_submission(config, None, Watcher()) as (_, files):
    print(len(files))
"""
    output = subprocess.check_output([sys.executable, "-c", script, rings, TINY_YAML], env=client_environment)
    assert int(output) == 240 + 2  # the images, the model and the labels


def test_the_client_names_the_extra_that_a_command_needs(client_environment, tmp_path):
    arguments_by_command = {
        "demo": [],
        "search": ["--data", "data", "--model", "yolov5n", "--out", "run"],
        "compare": ["--data", "data", "--model", "yolov5n", "--out", "run"],
        "resume": ["run"],
        "export": [str(STORED_RUN), "--out", "model.pt"],
        "predict": [str(STORED_RUN), "images", "--out", "predictions"],
        "inspect": ["yolov5n"],
        "data prepare": ["data", "--out", "copy"],
        "serve": ["--port", "0"],
        "node": [],
    }
    script = """
import json, sys
from typer.testing import CliRunner
from ghostgraft.cli import app

for command, arguments in json.loads(sys.argv[1]).items():
    result = CliRunner().invoke(app, [*command.split(), *arguments], catch_exceptions=False)
    print(json.dumps([result.exit_code, result.stderr]))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script, json.dumps(arguments_by_command)], env=client_environment, cwd=tmp_path
    )
    for command, line in zip(arguments_by_command, output.splitlines(), strict=True):
        exit_code, stderr = json.loads(line)
        [message] = stderr.splitlines()
        assert exit_code == 2
        assert f"`{command}` needs the search extra" in message
        assert 'pip install ".[search]"' in message
    assert not list(tmp_path.iterdir())


def test_a_missing_opencv_library_is_named(tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2")
    with pytest.raises(InputError, match=r"libGL\.so\.1.*pip install opencv-python-headless"):
        inspect("yolov5n")


def test_a_command_that_imports_torch_exits_without_a_leak_report(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    assert "nanobind" not in run_cli("export", run, "--out", tmp_path / "model.pt").stderr


@pytest.mark.skipif(not (ROOT / ".tools" / "uv").exists(), reason="`make install` has not installed uv")
def test_make_stops_with_one_line_and_keeps_the_environment_without_the_required_python(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")  # uv knows no download for it, so it makes no request
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "pyvenv.cfg").touch()
    uv = ROOT / ".tools" / "uv" / "bin" / "uv"
    command = ["make", "--no-print-directory", "demo", f"UV={uv}", f"--old-file={uv}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    [message] = [line for line in result.stderr.splitlines() if not line.startswith("make")]
    assert (result.returncode, result.stdout) == (2, "")
    assert "Python 3.99 was not found" in message
    assert (tmp_path / ".venv" / "pyvenv.cfg").exists()
