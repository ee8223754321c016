"""Install outside the checkout, and check that each installation searches and serves the dashboard.

    .venv/bin/python .ci/installs.py [wheel] [sdist] [git] [oldest] [client] [--demo]

It installs the last commit. Dependencies are reused from the environment that runs this, so an installation takes
seconds. `oldest` is the wheel, with the oldest dependencies that pyproject.toml admits. The search is a tiny one,
unless --demo asks for the whole demo. `client` is the wheel without extras in an empty environment: it submits a
search to a server that runs from this environment, and pulls the result.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx
from packaging.requirements import Requirement
from packaging.version import Version

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
METHODS = ("wheel", "sdist", "git", "oldest", "client")
SOURCE_DIRECTORIES = ("dashboard", "orchestrator", "search_spaces", "workers", "src")
TINY_SEARCH_SETTINGS = {
    "imgsz": 64,
    "epochs": 2,
    "effort": 0.01,
    "workers": 1,
    "gpus-per-trial": 0,
    "min-baseline-map50": 0,  # two epochs on a few images detect nothing
}
RUN_NAME = "tiny"
TOKEN = "installation-check"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"GHOSTGRAFT_TOKEN": TOKEN}


def run_command(*command: object, cwd: Path | None = None) -> str:
    """Return the command's standard output, or fail with the end of both output streams."""
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result.stdout


def list_oldest_requirements(clone: Path) -> list[str]:
    """Return a pin for each dependency whose lower bound is older than its installed version."""
    project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
    pins = []
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["search"]):
        for specifier in requirement.specifier:
            if specifier.operator == ">=" and Version(specifier.version) < Version(version(requirement.name)):
                pins.append(f"{requirement.name}=={specifier.version}")
    return pins


def get_install_source(method: str, clone: Path) -> str:
    if method == "git":
        return f"git+{clone.as_uri()}"
    pattern = "*.tar.gz" if method == "sdist" else "*.whl"
    return str(next((clone / "dist").glob(pattern)))


def install_package(method: str, clone: Path, work_directory: Path) -> Path:
    """Install `clone` in a new environment under `work_directory`, and return the path of its `ghostgraft`."""
    environment_directory = work_directory / "venv"
    venv.create(environment_directory, symlinks=True)
    python = environment_directory / "bin" / "python"
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": environment_directory}))
    # Python reads no .pth file in a directory that a .pth file names, so the editable installation is not inherited.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip_install = [python, "-m", "pip", "install", "--no-compile"]
    source = get_install_source(method, clone)
    run_command(*pip_install, "--no-deps", "--no-build-isolation", "--ignore-installed", source)
    # This finds any unmet requirement. It adds opencv-python, so the check covers the build that pip's users get.
    pins = list_oldest_requirements(clone) if method == "oldest" else []
    run_command(*pip_install, "--only-binary", ":all:", "ghostgraft[search]", *pins)

    tracked_paths = run_command("git", "ls-files", *SOURCE_DIRECTORIES, cwd=clone).splitlines()
    package_paths = [path.removeprefix("src/ghostgraft/") for path in tracked_paths]
    missing_paths = [path for path in package_paths if not (site_packages / "ghostgraft" / path).exists()]
    assert not missing_paths, f"the installation lacks {missing_paths}"
    code = "import ghostgraft.workers; print(ghostgraft.workers.__file__)"
    imported_path = run_command(python, "-c", code, cwd=work_directory)
    assert imported_path.startswith(str(site_packages)), f"ghostgraft was imported from {imported_path}"
    return environment_directory / "bin" / "ghostgraft"


def get_tiny_data_path(clone: Path) -> Path:
    return clone / "tests" / "stored" / "format-2" / "data"


def prepare_tiny_search(clone: Path, work_directory: Path) -> list[object]:
    """Write a space file of one site, and return the flags of a search in it."""
    space_path = work_directory / "space.yaml"
    space_path.write_text("sites: [4]")
    inputs = ["--model", clone / "tests" / "tiny.yaml", "--data", get_tiny_data_path(clone), "--space", space_path]
    return [*inputs, *(f"--{name}={value}" for name, value in TINY_SEARCH_SETTINGS.items())]


def check_summary(summary_json: str) -> None:
    summary = json.loads(summary_json)
    assert summary["state"] == "finished" and Path(summary["model"]).is_file(), summary


def check_search(executable: Path, clone: Path, work_directory: Path, is_demo: bool) -> None:
    command = ["demo"] if is_demo else ["search", *prepare_tiny_search(clone, work_directory)]
    check_summary(run_command(executable, *command, "--out", f"runs/{RUN_NAME}", "--json", cwd=work_directory))


@contextmanager
def start_server(executable: Path, work_directory: Path) -> Iterator[str]:
    """Run `executable serve`, and yield the server's URL."""
    command = [executable, "serve", "--port", "0"]
    with subprocess.Popen(command, cwd=work_directory, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as server:
        try:
            first_line = server.stderr.readline()
            match = re.search(r"http://\S+", first_line)
            assert match, f"the server's first line has no URL: {first_line}"
            yield match[0]
        finally:
            server.terminate()


def check_dashboard(executable: Path, work_directory: Path) -> None:
    with start_server(executable, work_directory) as url:
        http = httpx.Client(base_url=url, headers={"authorization": f"Bearer {TOKEN}"}, timeout=60, trust_env=False)
        asset_paths = re.findall(r'(?:src|href)="(static/[^"]+)"', http.get("/").text)
        assert {"app.js", "base.css", "plotly.js"} <= {Path(path).name for path in asset_paths}, asset_paths
        assert all(http.get(path).raise_for_status().content for path in asset_paths)
        assert http.get("/api/runs").json()[0]["summary"]["state"] == "finished"
        run_command(executable, "pull", RUN_NAME, "--server", url, cwd=work_directory)


def check_client(clone: Path, work_directory: Path) -> None:
    venv.create(work_directory / "venv", symlinks=True, with_pip=True)
    client = work_directory / "venv" / "bin" / "ghostgraft"
    pip = work_directory / "venv" / "bin" / "pip"
    run_command(pip, "install", "--no-compile", "--only-binary", ":all:", get_install_source("wheel", clone))
    installed = {package["name"] for package in json.loads(run_command(pip, "list", "--format", "json"))}
    assert not installed & {"torch", "ray", "ultralytics"}, installed

    run_command(client, "data", "check", get_tiny_data_path(clone))
    commands = [
        ["submit", *prepare_tiny_search(clone, work_directory)],
        ["list"],
        ["logs", "run-1", "--follow"],
        ["show", "run-1"],
        ["pull", "run-1"],
    ]
    with start_server(Path(sys.executable).with_name("ghostgraft"), work_directory) as url:
        for command in commands:
            run_command(client, *command, "--server", url, cwd=work_directory)
    check_summary(run_command(client, "show", work_directory / "run-1", "--json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", choices=METHODS)
    parser.add_argument("--demo", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        clone = Path(directory, "clone")
        run_command("git", "clone", REPOSITORY_ROOT, clone)
        run_command(sys.executable, "-m", "hatchling", "build", cwd=clone)
        for method in arguments.methods or METHODS:
            work_directory = Path(directory, method)
            if method == "client":
                check_client(clone, work_directory)
                print("client: it installs without torch or Ray, submits and pulls.", flush=True)
                continue
            executable = install_package(method, clone, work_directory)
            check_search(executable, clone, work_directory, arguments.demo)
            check_dashboard(executable, work_directory)
            print(f"{method}: it installs, searches and serves.", flush=True)


if __name__ == "__main__":
    main()
