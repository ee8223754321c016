"""Time the dashboard's first plot of 10,000 trials against optuna-dashboard's, and time polls and a long run list.

    pip install optuna-dashboard
    python benchmarks/dashboard_speed.py

The trials are synthetic. Each server has its own process, and each visit a browser context with an empty cache.
optuna-dashboard uses its fastest storage, which is in memory. Keep the machine otherwise idle.
"""

import argparse
import multiprocessing
import random
import shutil
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import httpx
import optuna
import pandas
from common import TESTS_DIRECTORY, create_parser
from playwright.sync_api import Browser

sys.path.append(str(TESTS_DIRECTORY))
from browsing import TOKEN, ClusterPool, create_signed_in_context, launch_chromium, serve_runs, simulate_run

from ghostgraft.orchestrator.objectives.scoring import rank_by_score
from ghostgraft.orchestrator.search.protocols import Candidate
from ghostgraft.orchestrator.storage.records import RoundRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.cluster.node import find_free_port

SITES = range(1, 17)
DROP_BY_SITE = {site: site / 40 for site in SITES}  # points of mAP
PLANS_PER_ROUND = 8
PROMOTIONS_PER_ROUND = 2
ROWS_PER_FILE = 256
WORKER_COUNT = 8
POLL_COUNT = 50
LARGE_RUN_NAME = "large"
MIN_DRAWN_COUNT = 100  # points in a plot, or rows in a list, from which it counts as drawn

IS_PLOT_DRAWN = f"""[...document.querySelectorAll('.js-plotly-plot')].some(
    plot => plot.data?.some(trace => trace.x?.length >= {MIN_DRAWN_COUNT}))"""

# Resolves to the milliseconds from the start of navigation to the end of the first frame in which the condition holds.
TIMER_SCRIPT = """window.loadMilliseconds = new Promise(resolve => {
    const checkFrame = () => (%s) ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(checkFrame);
    requestAnimationFrame(checkFrame);
})"""


def write_large_run(run_directory: Path, trial_count: int) -> None:
    """Write a run shaped like Optuna's: rounds of eight plans, of which two get a second rung."""
    simulate_run(run_directory, ClusterPool(DROP_BY_SITE, crash_after=20), strategy="optuna", trials=trial_count)
    run = open_run(run_directory)
    rng = random.Random(0)
    trials = [run.baseline]
    rounds = []

    def create_trial_record(candidate: Candidate, rung: int) -> TrialRecord:
        size = run.manifest.space.size(candidate.plan)
        drop = sum(DROP_BY_SITE[site] for site in candidate.plan.sites) / (100 + 100 * rung)
        accuracy = 0.5 - drop + rng.gauss(0, 0.003)
        fields = {
            "name": candidate.format_job_name(rung),
            "trial_id": candidate.trial_id,
            "plan": str(candidate.plan),
            "round": candidate.round,
            "rung": rung,
            "map50": accuracy,
            "map50_95": accuracy,
            "score": 0.94 * accuracy - 6e-5 * size.params,
            "started": 1.8e9 + 60 + len(trials),
            "seconds": 6.0,
            "worker": f"node:{len(trials) % WORKER_COUNT}",
        }
        return run.baseline.model_copy(update=fields | vars(size))

    for round_number in range(1, trial_count // PLANS_PER_ROUND + 1):
        masks = rng.sample(range(1, 2 ** len(SITES)), PLANS_PER_ROUND)
        plans = [Plan.from_choices({site: "ghost" for site in SITES if mask >> (site - 1) & 1}) for mask in masks]
        for rung in (0, 1):
            for plan in plans:
                trials.append(create_trial_record(Candidate(plan, round_number), rung))
            ranking = rank_by_score(trials[-len(plans) :])
            plans = [Plan.parse(trial.plan) for trial in ranking[:PROMOTIONS_PER_ROUND]]
        winner = ranking[0]
        rounds.append(RoundRecord(round=round_number, trial_id=winner.trial_id, plan=winner.plan, score=winner.score))
    for table_name, records in {"trials": trials, "rounds": rounds}.items():
        for start in range(0, len(records), ROWS_PER_FILE):
            part = pandas.DataFrame(map(vars, records[start : start + ROWS_PER_FILE]))
            part.to_parquet(run_directory / table_name / f"part-{start // ROWS_PER_FILE:06}.parquet")


def write_small_runs(runs_directory: Path, run_count: int) -> None:
    """Write copies of a greedy search over sixteen sites. Their rows differ, so no cache can share them."""
    original = simulate_run(runs_directory / "run-0", ClusterPool(dict.fromkeys(SITES, 0.01)))
    for index in range(1, run_count):
        copy = shutil.copytree(original, runs_directory / f"run-{index}", ignore=shutil.ignore_patterns("weights"))
        for part_path in copy.glob("*/part-*"):
            pandas.read_parquet(part_path).assign(worker=f"node:{index}").to_parquet(part_path)


def serve_ghostgraft(runs_directory: Path, port: int) -> None:
    with serve_runs(runs_directory, port):
        threading.Event().wait()


def serve_optuna(runs_directory: Path, port: int) -> None:
    """Serve the large run's trials. A plan is sixteen parameters, and one that was not promoted is `PRUNED`."""
    from optuna_dashboard import run_server

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = optuna.storages.InMemoryStorage()
    study = optuna.create_study(storage=storage, direction="maximize")
    distributions = {str(site): optuna.distributions.CategoricalDistribution(["keep", "ghost"]) for site in SITES}
    last_records = {record.trial_id: record for record in open_run(runs_directory / LARGE_RUN_NAME).trials.rows[1:]}
    for record in last_records.values():
        params = dict.fromkeys(distributions, "keep") | {str(site): option for site, option in Plan.parse(record.plan)}
        state = optuna.trial.TrialState.COMPLETE if record.rung else optuna.trial.TrialState.PRUNED
        trial = optuna.trial.create_trial(state=state, value=record.score, params=params, distributions=distributions)
        study.add_trial(trial)
    with (runs_directory / ".requests").open("w") as request_log, redirect_stderr(request_log):
        run_server(storage, "127.0.0.1", port)


@contextmanager
def start_server(serve: Callable[[Path, int], None], runs_directory: Path) -> Iterator[str]:
    """Call `serve(runs_directory, port)` in a new process, and yield its URL once it responds."""
    port = find_free_port()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(runs_directory, port))
    process.start()
    try:
        url = f"http://127.0.0.1:{port}/"
        httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=60).get(url)
        yield url
    finally:
        process.kill()


def measure_page_load(browser: Browser, url: str, path: str, condition: str) -> float:
    """Return the seconds from navigating to `url + path` until the JavaScript expression `condition` is true."""
    with create_signed_in_context(browser, url) as context:
        page = context.new_page()
        page.add_init_script(TIMER_SCRIPT % condition)
        page.goto(url + path, wait_until="commit")
        return page.evaluate("window.loadMilliseconds") / 1000


def measure_visits(browser: Browser, url: str, path: str, condition: str, repeat_count: int) -> tuple[float, float]:
    """Return the load time of the server's first visit, and the median of `repeat_count` later ones."""
    first, *later = (measure_page_load(browser, url, path, condition) for _ in range(1 + repeat_count))
    return first, statistics.median(later)


def measure_idle_poll(url: str, path: str) -> str:
    """Return the median time and the response size of a poll that finds nothing new, formatted."""
    with httpx.Client(base_url=url, headers={"authorization": f"Bearer {TOKEN}"}) as client:
        cursor = client.get(path).json()["cursor"]
        responses = [client.get(path, params={"cursor": cursor}) for _ in range(POLL_COUNT)]
    assert {response.status_code for response in responses} == {204}
    header_bytes = sum(len(name + b": " + value + b"\r\n") for name, value in responses[0].headers.raw)
    response_bytes = len(b"HTTP/1.1 204 No Content\r\n\r\n") + header_bytes
    seconds = statistics.median(response.elapsed.total_seconds() for response in responses)
    return f"{1000 * seconds:.1f} ms, {response_bytes} bytes"


def report_first_plot(browser: Browser, runs_directory: Path, arguments: argparse.Namespace) -> None:
    run_directory = runs_directory / LARGE_RUN_NAME
    write_large_run(run_directory, arguments.trials)
    # The lock makes the server report the run as running.
    with RunDirectory(run_directory).lock_for_writing(), start_server(serve_ghostgraft, runs_directory) as url:
        first, later = measure_visits(browser, url, f"#/runs/{LARGE_RUN_NAME}", IS_PLOT_DRAWN, arguments.repeats)
        print(f"First plot: {first:.2f} s on the server's first visit, {later:.2f} s later")
        print(f"Idle poll of the running run: {measure_idle_poll(url, f'api/runs/{LARGE_RUN_NAME}/detail')}")
    if not arguments.optuna:
        return
    with start_server(serve_optuna, runs_directory) as url:
        optuna_first, optuna_later = measure_visits(
            browser, url, "dashboard/studies/0", IS_PLOT_DRAWN, arguments.repeats
        )
    print(
        f"optuna-dashboard's first plot: {optuna_first:.2f} s ({optuna_first / first:.1f}x) on the server's first "
        f"visit, {optuna_later:.2f} s ({optuna_later / later:.1f}x) later"
    )


def report_run_list(browser: Browser, runs_directory: Path, arguments: argparse.Namespace) -> None:
    write_small_runs(runs_directory, arguments.runs)
    is_list_drawn = f"document.querySelectorAll('tbody tr').length >= {min(arguments.runs, MIN_DRAWN_COUNT)}"
    with start_server(serve_ghostgraft, runs_directory) as url:
        first, later = measure_visits(browser, url, "", is_list_drawn, arguments.repeats)
        print(f"List of {arguments.runs} runs: {first:.2f} s on the server's first visit, {later:.2f} s later")
        print(f"Idle poll of the list: {measure_idle_poll(url, 'api/overview')}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--optuna", action=argparse.BooleanOptionalAction, default=True, help="Compare with optuna-dashboard."
    )
    arguments = parser.parse_args()
    if arguments.trials < 2 * MIN_DRAWN_COUNT:
        parser.error(f"--trials must be at least {2 * MIN_DRAWN_COUNT}, so that a plot has {MIN_DRAWN_COUNT} points")
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        browser.new_page().set_content("Warm-up: a browser's first page is slow, whatever its content.")
        report_first_plot(browser, Path(directory, "one"), arguments)
        report_run_list(browser, Path(directory, "many"), arguments)


if __name__ == "__main__":
    main()
