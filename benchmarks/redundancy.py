"""Compare how many layers each data set leaves redundant. Prints a table of docs/papers.md.

    python benchmarks/redundancy.py RUN...

Each RUN is a finished search of the same model with `--space ghost`.
"""

import statistics
from pathlib import Path

from common import create_parser, print_table

from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.storage.run import SearchRun, open_run
from ghostgraft.search_spaces.plan import Plan

LAST_EARLY_SITE = 5
REPORTED_SITE_COUNTS = (6, 12, 15)


def build_column(run: SearchRun) -> dict[str, str]:
    """Return the run's cell for each row title. Drops are relative to the baseline's validation mAP50-95."""
    baseline, *trials = run.trials.rows
    drops = {(trial.plan, trial.rung): 1 - trial.map50_95 / baseline.map50_95 for trial in trials if not trial.error}
    drop_by_site = {site: drops[f"{site}={option}", 0] for site, option in run.manifest.space.choices}
    early_drops = [drop for site, drop in drop_by_site.items() if site <= LAST_EARLY_SITE]
    later_drops = [drop for site, drop in drop_by_site.items() if site > LAST_EARLY_SITE]
    winners = [Plan.parse(record.plan) for record in run.rounds.rows]
    sites_in_order = list(dict.fromkeys(site for plan in winners for site in plan.sites))
    column = {
        "Baseline mAP50-95": f"{baseline.map50_95:.3f}",
        "First six sites chosen": ", ".join(map(str, sites_in_order[:6])),
        f"Mean drop from one of sites 1 to {LAST_EARLY_SITE}": f"{statistics.fmean(early_drops):.1%}",
        "Mean drop from one later site": f"{statistics.fmean(later_drops):.1%}",
    }
    for site_count in REPORTED_SITE_COUNTS:
        cell = ""
        if site_count <= len(winners):
            cell = f"{drops[str(winners[site_count - 1]), run.manifest.schedule.last_rung]:.1%}"
        column[f"Drop with {site_count} sites"] = cell
    column["Sites in the delivered plan"] = str(len(Plan.parse(get_best_trial(run).plan)))
    return column


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    run_directories = parser.parse_args().runs
    columns = [build_column(open_run(directory)) for directory in run_directories]
    print_table(["", *run_directories], ([title, *(column[title] for column in columns)] for title in columns[0]))


if __name__ == "__main__":
    main()
