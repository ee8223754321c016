"""Plot the results of alternatives.py, with a panel for each directory.

python benchmarks/alternatives_plot.py alternatives.png BCCD=DIRECTORY NEU-DET=DIRECTORY
"""

import json
from pathlib import Path
from typing import Any

from common import create_parser
from matplotlib import pyplot

MARKERS = "xo^sDvP*"


def draw_panel(panel: pyplot.Axes, scores: list[dict[str, Any]]) -> None:
    """Draw each model's accuracy against its speed-up, with both intervals. The first score is the teacher's."""
    panel.axhspan(-1, 100, color="0.94", label="Within 1 point")
    for score, marker in zip(scores, MARKERS, strict=False):
        difference = 100 * (score["map50_95"] - scores[0]["map50_95"])
        interval = [100 * bound for bound in score["interval"]]
        [line] = panel.plot([score["speedup"]] * 2, interval, linewidth=1)
        color = line.get_color()
        panel.plot([score["speedup_low"], score["speedup_high"]], [difference] * 2, linewidth=1, color=color)
        panel.plot(score["speedup"], difference, marker, color=color, markersize=8, label=score["name"])
    bounds = [100 * bound for score in scores for bound in score["interval"]]
    panel.set(xlabel="Speed-up in ONNX Runtime", ylim=(min(bounds) - 0.5, max(bounds) + 0.5))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("results", nargs="+", metavar="TITLE=DIRECTORY")
    arguments = parser.parse_args()
    panel_count = len(arguments.results)
    figure, [panels] = pyplot.subplots(1, panel_count, figsize=(10, 4.6), layout="constrained", squeeze=False)
    for panel, result in zip(panels, arguments.results, strict=True):
        title, directory = result.split("=", 1)
        draw_panel(panel, json.loads(Path(directory, "score.json").read_text()))
        panel.set_title(title)
    panels[0].set_ylabel("Test mAP50-95, points from the teacher")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(arguments.output, dpi=90)


if __name__ == "__main__":
    main()
