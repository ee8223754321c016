"""Time the commands, Python calls, HTTP routes and pages that run no search. Prints a table of docs/scale.md.

    python benchmarks/breadth.py RUN

The small input is a copy of RUN, a finished search, with 20 synthetic images and yolov5n. The large one is that run
filled up to 1,000 trials, with 200 images and yolov5m, which has ten times the parameters.
"""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
from common import GHOSTGRAFT_COMMAND, TESTS_DIRECTORY, create_parser, print_table
from dashboard_speed import measure_page_load
from growth import fill_run
from playwright.sync_api import Browser

sys.path.append(str(TESTS_DIRECTORY))
from browsing import TOKEN, launch_chromium, serve_runs

import ghostgraft
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_writer import reopen_run
from ghostgraft.workers.data import write_rings

WARM_REPETITION_COUNT = 2  # the first repetition includes imports and fills caches
IS_PAGE_DRAWN = (
    "document.querySelector('main > *') && !document.querySelector('.loading, plot-view:not([data-state=drawn])')"
)

type Cases = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class InputSize:
    trial_count: int
    image_count: int
    model_name: str


SIZES = {"small": InputSize(0, 20, "yolov5n"), "large": InputSize(1_000, 200, "yolov5m")}


class Benchmark:
    """The cases for one input size. `run_directory` is served at `url`, and outputs go under `work_directory`."""

    def __init__(self, run_directory: Path, size: InputSize, url: str, work_directory: Path) -> None:
        self._run_directory = run_directory
        self._model_name = size.model_name
        self._url = url
        self._work_directory = work_directory
        self._trial_id = get_best_trial(open_run(run_directory)).trial_id
        fifth = size.image_count // 5
        self._data_yaml = write_rings(
            self._create_directory(), train=3 * fifth, val=fifth, test=fifth, size=320, seed=size.image_count
        )
        self._image_directory = self._data_yaml.parent / "images"

    def build_commands(self) -> Cases:
        run = self._run_directory
        server_flags = ("--server", self._url)
        commands = {
            "show": ("show", run),
            "resume": ("resume", run),
            "trust": ("trust", run),
            "export": ("export", run, "--out", "best.pt"),
            "export --format onnx": ("export", run, "--format", "onnx", "--out", "best.onnx"),
            "predict": ("predict", run, self._image_directory, "--out", "boxes"),
            "inspect": ("inspect", self._model_name),
            "data check": ("data", "check", self._data_yaml),
            "data prepare": ("data", "prepare", self._data_yaml, "--out", "copy"),
            "list": ("list", *server_flags),
            "logs": ("logs", run.name, *server_flags),
            "stop": ("stop", run.name, *server_flags),
            "pull": ("pull", run.name, *server_flags),
        }
        return {f"ghostgraft {name}": partial(self._run_command, *arguments) for name, arguments in commands.items()}

    def build_calls(self) -> Cases:
        run = self._run_directory
        client = ghostgraft.Client(self._url, TOKEN)
        watcher = ghostgraft.Watcher()
        create_directory = self._create_directory
        return {
            "show()": lambda: ghostgraft.show(run),
            "resume()": lambda: ghostgraft.resume(run),
            "trust()": lambda: ghostgraft.trust(run),
            "export()": lambda: ghostgraft.export(run, create_directory() / "best.pt"),
            "export(format='onnx')": lambda: ghostgraft.export(run, create_directory() / "best.onnx", format="onnx"),
            "predict()": lambda: ghostgraft.predict(run, self._image_directory, create_directory(), watcher=watcher),
            "inspect()": lambda: ghostgraft.inspect(self._model_name),
            "check_data()": lambda: ghostgraft.check_data(self._data_yaml),
            "prepare_data()": lambda: ghostgraft.prepare_data(self._data_yaml, create_directory() / "copy"),
            "Client.list()": client.list,
            "Client.logs()": lambda: list(client.logs(run.name)),
            "Client.stop()": lambda: client.stop(run.name),
            "Client.pull()": lambda: client.pull(run.name, create_directory() / "run", watcher=watcher),
        }

    def build_requests(self) -> Cases:
        client = httpx.Client(base_url=self._url, headers={"authorization": f"Bearer {TOKEN}"}, timeout=60)

        def send_request(method: str, route: str) -> None:
            path = route.replace("/ID", f"/{self._trial_id}").replace("/RUN", f"/{self._run_directory.name}")
            client.request(method, path, json={} if method == "POST" else None).raise_for_status()

        suffixes = ("", "/detail", "/trials/ID", "/samples", "/report", "/log", "/files", "/files/best.pt")
        requests = [("GET", "/api/runs"), ("GET", "/api/overview")]
        requests += [("GET", f"/api/runs/RUN{suffix}") for suffix in suffixes]
        requests += [("POST", f"/api/runs/RUN/{action}") for action in ("resume", "stop")]
        return {f"{method} {route}": partial(send_request, method, route) for method, route in requests}

    def measure_pages(self, browser: Browser) -> dict[str, float]:
        """Return each page's seconds from navigation with an empty browser cache until its last plot is drawn."""
        run_name = self._run_directory.name
        views = {"list": "", "overlay": f"overlay?run={run_name}", "overview": f"runs/{run_name}"}
        for tab in ("network", "curves", "trials", "detections", "workers", "log"):
            views[tab] = f"runs/{run_name}/{tab}"
        views["trial"] = f"runs/{run_name}/trials/{self._trial_id}"
        return {
            f"Page: {name}": min(
                measure_page_load(browser, self._url, f"#/{view}", IS_PAGE_DRAWN) for _ in range(WARM_REPETITION_COUNT)
            )
            for name, view in views.items()
        }

    def _create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._work_directory))

    def _run_command(self, *arguments: object) -> None:
        command = [*GHOSTGRAFT_COMMAND, *map(str, arguments)]
        environment = os.environ | {"GHOSTGRAFT_TOKEN": TOKEN}
        subprocess.run(command, cwd=self._create_directory(), env=environment, check=True, capture_output=True)


def measure_cases(cases: Cases, repetition_count: int) -> dict[str, float]:
    """Return each case's fastest time in seconds."""
    return {
        name: min(timeit.repeat(case, setup=gc.enable, repeat=repetition_count, number=1))
        for name, case in cases.items()
    }


def measure_size(recorded_run: Path, size: InputSize, browser: Browser, work_directory: Path) -> dict[str, float]:
    run_directory = shutil.copytree(recorded_run, work_directory / "runs" / "run")
    with reopen_run(run_directory) as run:
        fill_run(run, size.trial_count)
    with serve_runs(run_directory.parent) as url:
        benchmark = Benchmark(run_directory, size, url, work_directory)
        return {
            **measure_cases(benchmark.build_commands(), 1),
            **measure_cases(benchmark.build_calls(), WARM_REPETITION_COUNT),
            **measure_cases(benchmark.build_requests(), WARM_REPETITION_COUNT),
            **benchmark.measure_pages(browser),
        }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        os.environ["GHOSTGRAFT_CACHE"] = str(Path(directory, "cache"))
        columns = [measure_size(arguments.run, SIZES[name], browser, Path(directory, name)) for name in arguments.sizes]
    rows = [[f"`{case}`", *(f"{column[case]:.3f} s" for column in columns)] for case in columns[0]]
    print_table(["", *map(str.capitalize, arguments.sizes)], rows)


if __name__ == "__main__":
    main()
