"""Helpers for browser tests: a server without Ray, headless Chromium, and runs on a simulated cluster."""

import contextlib
import json
import shutil
import socket
import threading
import zlib

import simulation
import uvicorn
from playwright.sync_api import expect, sync_playwright
from simulation import SimulatedCrash, TablePool, create_latency_result

from ghostgraft.dashboard.server.app import create_app
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Layer, LayerCost, Space
from ghostgraft.workers.jobs import EvaluateFile, FitBlock, LostAttempt, MeasureLatency

TOKEN = "a token for tests"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DROP_BY_SITE = {1: 2.4, 2: 0.05, 3: 0.9, 4: 0.1, 5: 0.2, 6: 0.0}  # points of mAP that a change at each site loses
CLASSES = ["crack", "chip", "wear"]


def serve_runs(runs_directory, port=0):
    """Serve the dashboard of `runs_directory`, as `serve_app` does."""
    return serve_app(create_app(runs_directory, TOKEN), port)


@contextlib.contextmanager
def serve_app(app, port=0):
    """Serve the ASGI `app` on loopback in a thread, and yield its URL. `port=0` picks a free port."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def launch_chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


def create_signed_in_context(browser, url, **options):
    """Return a browser context that has the token for `url`. `options` are those of `Browser.new_context`."""
    origin = {"origin": url.rstrip("/"), "localStorage": [{"name": "ghostgraft-token", "value": TOKEN}]}
    return browser.new_context(storage_state={"cookies": [], "origins": [origin]}, **options)


class ClusterPool(TablePool):
    """Adds a worker, a start time, a log and per-class metrics to each simulated job.

    Args:
        costs: Points of mAP that a change at each site loses.
        node_dies_at: The number of the job whose node dies.
        error: The error text of failed jobs.
        log: The log of every job.
        noise: The width of the uniform noise that is added to mAP50-95.
        start_time: The Unix time of the first job.
    """

    def __init__(
        self,
        costs=DROP_BY_SITE,
        *,
        node_dies_at=None,
        error=None,
        log="loss 0.1",
        noise=0.0,
        start_time=1.8e9,
        **options,
    ):
        super().__init__(costs, **options)
        self._idle_since = dict.fromkeys(["alpha:11", "alpha:12", "beta:21"], start_time)
        self._node_dies_at = node_dies_at
        self._error = error
        self._log = log
        self._noise = noise

    def run_jobs(self, jobs):
        self._idle_since = dict.fromkeys(self._idle_since, max(self._idle_since.values()))
        for job, result in super().run_jobs(jobs):
            if len(self.jobs) == self._node_dies_at:
                timing = self._schedule_job("beta:21", 2)
                yield job, LostAttempt(error="Node lost\ntraceback", loss_cause="node_died", **timing)
                del self._idle_since["beta:21"]
            random_fraction = zlib.crc32(job.name.encode()) / 2**32  # in [0, 1), and the same in every run
            seconds = 1 + random_fraction + job.steps / (200 if isinstance(job, FitBlock) else 20)
            worker = min(self._idle_since, key=self._idle_since.get)
            fields = {"log": self._log, **self._schedule_job(worker, seconds)}
            if result.error:
                fields["error"] = self._error or f"OutOfMemoryError: no {9 * random_fraction:.2f} GiB\ntraceback"
            elif result.map50 is not None:
                mean = result.map50_95 + self._noise * (random_fraction - 0.5)
                fields["map50_95"] = mean
                fields["class_ap"] = (2 * mean - 0.6, 0.6, None)
                fields["class_recall"] = (0.9, mean + 0.2, None)
            yield job, result.model_copy(update=fields)

    def _schedule_job(self, worker, seconds):
        self._idle_since[worker] += seconds
        return {"worker": worker, "started": self._idle_since[worker] - seconds, "seconds": seconds}


def build_pruning_space(stage_count=3):
    """A chain of stages, whose last two feed the head. Each part has 10 parameters for an input channel."""

    def build_cost(params, width=32):
        return LayerCost(params=params, gflops=params / 100, width=width, growth=((10, 0.1, 0, 0),))

    def build_layer(kind, source, options):
        return Layer(kind=kind, size=build_cost(1000), options=options, sources=(source,), inputs=32)

    pruning_options = {
        "d0": build_cost(800),
        "w75": build_cost(700, 24),
        "w50": build_cost(500, 16),
        "w50_d0": build_cost(300, 16),
    }
    branches = {"box50": build_cost(700), "cls50": build_cost(800), "box50_cls50": build_cost(500)}
    stem = Layer(kind="Conv", size=build_cost(100), inputs=0)
    head = Layer(kind="Detect", size=build_cost(2000))
    return Space(
        layers=[stem, *(build_layer("C3", source, pruning_options) for source in range(stage_count)), head],
        heads={
            "p3": build_layer("Level", stage_count - 1, branches),
            "p4": build_layer("Level", stage_count, branches),
        },
        levels={"p3": [stage_count, "p4"]},
        imgsz=64,
    )


class PruningPool(ClusterPool):
    """For `build_pruning_space`. Latency follows FLOPs, and plans lose 0.1 points more on held-out images."""

    def __init__(self, stage_count=3, **options):
        costs = {site: 0.3 * site for site in range(1, stage_count + 1)} | {"p3": 2, "p4": 0, "levels": 0.05}
        super().__init__(costs, **options)
        self.space = build_pruning_space(stage_count)

    def compute_result(self, job):
        if isinstance(job, MeasureLatency):
            return create_latency_result(self.space.compute_cost(Plan())[1] / self.space.compute_cost(job.plan)[1])
        result = super().compute_result(job)
        if isinstance(job, EvaluateFile) and job.split == "holdout" and job.plan:
            return result.model_copy(update={"map50_95": result.map50_95 - 0.001})
        return result


def simulate_run(run_directory, pool=None, classes=CLASSES, holds_out=False, **settings):
    """Write or resume a run with these search `settings`. It is left interrupted if `pool` has `crash_after`."""
    with contextlib.suppress(SimulatedCrash):
        simulation.simulate_run(run_directory, pool or ClusterPool(), **settings)
    manifest = json.loads((run_directory / "run.json").read_text())
    if manifest["config"]["task"] == "search":
        manifest |= {"blueprint": {"classes": classes}, "holds_out": holds_out}
        (run_directory / "run.json").write_text(json.dumps(manifest))
    return run_directory


def simulate_pruning_run(run_directory, pool=None, **settings):
    """`simulate_run` in a pruning space. With no `settings`, it is a multi-objective ladder search."""
    pool = pool or PruningPool()
    return simulate_run(
        run_directory, pool, search_space=pool.space, space="full", **({"strategy": "ladder"} | settings)
    )


def wait_for_view(page):
    """Wait until the current view has loaded its data and drawn its plots."""
    expect(page.locator("main > *").first).to_be_visible()
    expect(page.locator(".loading, plot-view:not([data-state=drawn])")).to_have_count(0)


def open_view(page, view):
    """Navigate to `#/VIEW` without reloading the page, and wait for it."""
    page.evaluate("view => { location.hash = `#/${view}`; dispatchEvent(new Event('hashchange')); }", view)
    wait_for_view(page)


def get_traces(page, label):
    """Return the Plotly traces of the plot whose accessible name contains `label`."""
    plot = page.get_by_role("img", name=label)
    expect(plot).to_have_attribute("data-state", "drawn")
    return plot.evaluate("plot => plot.firstChild.data")


def get_layout(page, label):
    """Return the Plotly layout of the drawn plot whose accessible name contains `label`."""
    return page.get_by_role("img", name=label).evaluate("plot => plot.firstChild.layout")


def find_card(page, title):
    return page.locator("section.card", has=page.get_by_role("heading", name=title, exact=True, level=2))


def download_file(page, label):
    with page.expect_download() as download_info:
        page.get_by_role("button", name=f"Download {label}").first.click()
    return download_info.value
